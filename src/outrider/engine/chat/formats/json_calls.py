"""Formats whose arguments are JSON."""

import json
from dataclasses import dataclass
from functools import cached_property

from outrider.engine.chat.formats.base import Call, Calls, Function, ToolFormat, pattern_of
from outrider.engine.chat.rules import Rules
from outrider.engine.chat.scanner import GAP, Match, Reading, Sink, drop
from outrider.engine.chat.values import to_json, whole_characters

_NAME_FIRST = (
    rf'\{{{GAP}(?:"type"{GAP}:{GAP}"function"{GAP},{GAP})?"name"{GAP}:{GAP}"([^"\\]{{1,128}})"{GAP},'
    rf'{GAP}"(?:arguments|parameters)"{GAP}:{GAP}(?=\{{)'
)
LIKE_A_CALL = rf'\{{{GAP}"(?:name|type|arguments|parameters)"'


@dataclass(frozen=True, kw_only=True)
class NamedJson(ToolFormat):
    """The head has the name."""

    @property
    def arguments_start(self) -> str:
        return r"\{"

    def read_call(self, head: Match, calls: Calls, text: Sink) -> Reading[bool]:
        if arguments := calls.begin(head["name"]):
            yield from calls.scanner.bracketed(arguments)
        else:
            text(head[0])
        return bool(arguments)

    def write_arguments(self, call: Call) -> str:
        return to_json(call.arguments)

    def arguments_rule(self, function: Function, rules: Rules) -> str:
        return rules.json(function.parameters)


@dataclass(frozen=True, kw_only=True)
class JsonCalls(ToolFormat):
    """One object has the name and the arguments."""

    arguments_key: str = "arguments"

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_marked", bool(self.before or self.head))

    @property
    def arguments_start(self) -> str:
        return r"\{" if self.is_marked else LIKE_A_CALL

    def read_call(self, head: Match, calls: Calls, text: Sink) -> Reading[bool]:
        scanner, pieces = calls.scanner, list[str]()
        if named := (yield from scanner.skip(_NAME_FIRST)):
            if arguments := calls.begin(named[1]):
                yield from scanner.bracketed(arguments)
                yield from scanner.bracketed(drop, depth=1)
            else:
                text(head[0] + named[0])
            return bool(arguments)
        yield from scanner.bracketed(pieces.append)
        if (call := _whole_call("".join(pieces))) and (arguments := calls.begin(call[0])):
            arguments(call[1])
            return True
        text(head[0] + "".join(pieces))
        return False

    def write_arguments(self, call: Call) -> str:
        return to_json({"name": call.name, self.arguments_key: call.arguments})

    def arguments_rule(self, function: Function, rules: Rules) -> str:
        start = f'{{"name": {to_json(function.name)}, "{self.arguments_key}": '
        return f'{rules.literal(start)} {rules.json(function.parameters)} "}}"'


@dataclass(frozen=True, kw_only=True)
class JsonList(JsonCalls):
    between: str | None = ", "
    after: str = "]"

    def write_arguments(self, call: Call) -> str:
        own = {"id": call.id} if call.id and self.ids == "short" else {}
        return to_json({"name": call.name, "arguments": call.arguments} | own)

    @cached_property
    def opening(self) -> str:
        markers = (each.removesuffix("[") for each in (self.before, *self.other_heads))
        return rf"(?:{'|'.join(map(pattern_of, markers))}){GAP}\[?{GAP}(?=\{{)"


def _whole_call(text: str) -> tuple[str, str] | None:
    """The name and arguments of a call that has its keys in another order, or no arguments."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
    if not isinstance(name, str) or call.keys() - {"name", "arguments", "parameters", "type", "id"}:
        return None
    written = arguments if isinstance(arguments, str) else to_json(arguments)
    return whole_characters(name), whole_characters(written)
