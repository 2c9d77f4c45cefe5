"""The Responses API's kinds of tool, each offered to the model as a function."""

import functools
import json
import logging
from typing import Literal, NamedTuple

from msgspec import Struct

from outrider.engine.chat.values import whole_characters
from outrider.server.protocol import Allowed, Function, Json, Tool, ToolChoice, parse
from outrider.server.settings import MAX_TOOLS

logger = logging.getLogger("outrider")

FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    """What the client calls a function."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text, and not JSON


class Namespace(Struct):
    name: str
    tools: list[Json]
    description: str | None = None


class Grammar(Struct):
    syntax: str = ""
    definition: str | None = None


class Custom(Struct):
    format: Grammar | None = None


class Named(Struct):
    name: str
    namespace: str | None = None
    type: Literal["function", "custom"] = "function"


class Choice(Struct):
    mode: Literal["auto", "required"]
    tools: list[Named]


class OfferedTools:
    def __init__(self, given: list[Json]) -> None:
        self.tools: list[Tool] = []
        self.usable: list[Json] = []
        self._origins: dict[str, Origin] = {}
        for index, tool in enumerate(given):
            path, kind = f"tools[{index}]", tool.get("type")
            if kind == "namespace":
                group = parse(tool, Namespace, path)
                for number, member in enumerate(group.tools):
                    self._add(member, f"{path}.tools[{number}]", group, is_first=number == 0)
            elif kind in ("function", "custom"):
                self._add(tool, path)
            elif kind in ("shell", "local_shell", "apply_patch"):  # without which no work gets done
                raise ValueError(f"{path}.type: offer {kind!r} as a function or a custom tool")
            else:  # agents offer web search unasked, and work without it
                _warn_of(f"{kind!s:.40}")
                continue
            self.usable.append(tool)

    def origin(self, name: str) -> Origin:
        """A model may leave the namespace out."""
        short = [each for each in self._origins.values() if each.name == name]
        return self._origins.get(name) or (short[0] if len(short) == 1 else Origin(name))

    def _add(
        self, tool: Json, path: str, group: Namespace | None = None, is_first: bool = False
    ) -> None:
        function, is_custom = parse(tool, Function, path), tool.get("type") == "custom"
        origin = Origin(function.name, group.name if group else None, is_custom)
        texts = [group.description if group and is_first else None, function.description]
        if is_custom:
            function.parameters, form = FREE_TEXT, parse(tool, Custom, path).format
            if form and form.definition:
                texts.append(
                    f"The input has to follow this {form.syntax} grammar:\n{form.definition}"
                )
        function.name = function_name(origin.name, origin.namespace)
        function.description = "\n\n".join(filter(None, texts)) or function.description
        if (
            self._origins.setdefault(function.name, origin) != origin
            or len(self.tools) == MAX_TOOLS
        ):
            raise ValueError(f"{path}: its name is taken, or there are over {MAX_TOOLS} tools")
        self.tools.append(Tool(function))


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def tool_choice(given: Json) -> ToolChoice:
    def function(named: Named) -> Function:
        return Function(function_name(named.name, named.namespace))

    if given.get("type") != "allowed_tools":
        return ToolChoice(function=function(parse(given, Named, "tool_choice")))
    choice = parse(given, Choice, "tool_choice")
    return ToolChoice(allowed_tools=Allowed(choice.mode, [Tool(function(x)) for x in choice.tools]))


def free_text(arguments: str) -> str:
    """What a model gave a custom tool, under whatever key."""
    try:
        [text] = json.loads(arguments).values()
    except (ValueError, AttributeError, RecursionError):
        return arguments
    return whole_characters(text) if isinstance(text, str) else arguments


@functools.lru_cache(64)
def _warn_of(kind: str) -> None:
    logger.warning(
        "A client offers the tool %r, which this server cannot run; the model is not shown it", kind
    )
