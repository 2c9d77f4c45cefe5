"""What a caller asks of a chat model, whichever way it came."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from outrider.engine.chat.values import Json
from outrider.sampling_params import StructuredOutputsParams


@dataclass
class Conversation:
    """Messages and tools are in the shape of OpenAI's chat completions."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    must_call: bool = False
    callable_tools: list[str] | None = None  # if not all that the model is shown
    parallel_calls: bool = True
    thinks: bool | None = None  # unset: as the template has it
    effort: str | None = None
    answer_form: StructuredOutputsParams | None = None
    template: str | None = None
    variables: Json = field(default_factory=dict)  # for the template

    @classmethod
    def of(
        cls, messages: Any, tools: Any = None, template: str | None = None, variables: Any = None
    ) -> "Conversation":
        """From a Python program, where a tool may be a function."""
        if isinstance(messages, str | Mapping) or not messages:
            raise ValueError("messages: expected a list of at least one message")
        own = dict(variables or {})
        tools, template = own.pop("tools", tools), own.pop("chat_template", template)
        return cls(
            [*map(_plain, messages)], [*map(_tool, tools or ())], template=template, variables=own
        )

    @property
    def functions(self) -> list[Json]:
        return [tool.get("function", tool) for tool in self.tools]


def _tool(tool: Any) -> Json:
    if callable(tool):
        from transformers.utils.chat_template_utils import get_json_schema  # slow

        return get_json_schema(tool)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f"tools: each has to be a function with a name (given {tool!r:.80})")
    return dict(tool)


def _plain(message: Any) -> Json:
    message = message.model_dump(exclude_none=True) if hasattr(message, "model_dump") else message
    match message:
        case {"role": str(), "content": str()}:
            plain = dict(message)
        case {"role": str(), "content": [*parts]} if all(map(_is_text_part, parts)):
            plain = {**message, "content": "\n".join(part["text"] for part in parts)}
        case {"role": "assistant"} if message.get("content") is None:
            plain = {**message, "content": ""}
        case {"content": [*parts]} if kinds := [
            x.get("type") for x in parts if isinstance(x, Mapping) and not _is_text_part(x)
        ]:
            raise ValueError(
                f"messages: only text is supported, not a part of the type {kinds[0]!r}"
            )
        case _:
            raise ValueError(
                f"messages: each needs a 'role' and a text 'content' (given {message!r:.80})"
            )
    calls = plain.get("tool_calls") or []
    for call in calls if isinstance(calls, list | tuple) else [None]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise ValueError(
                f"messages: each of tool_calls needs a function's name (given {call!r:.80})"
            )
    return plain


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
