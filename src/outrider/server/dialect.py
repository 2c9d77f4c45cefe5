"""How the served model converses: its template, and its way of thinking and calling tools."""

import inspect
import json
import re
from contextlib import suppress
from typing import Any, Literal

import msgspec

from outrider.engine.tokenizer import Tokenizer
from outrider.server.protocol import (
    ChatBody,
    Function,
    FunctionCall,
    Json,
    Message,
    Tool,
    ToolCall,
    plain_text,
)
from outrider.server.reply_parser import Expectation, Thinking
from outrider.server.settings import ServerSettings
from outrider.server.tool_formats import END_THINK, MARKER, THINK, TOOL_FORMATS, format_of_template

# Earlier calls go to the template with their arguments as objects or as text, or bypass it by being
# written into the content of their turn.
CallStyle = Literal["objects", "text", "written"]


class Dialect:
    def __init__(self, tokenizer: Tokenizer, settings: ServerSettings) -> None:
        self._tokenizer = tokenizer
        library = tokenizer.library
        self.template = settings.chat_template or library.chat_template
        templates = self.template.values() if isinstance(self.template, dict) else [self.template]
        source = "".join(filter(None, templates))
        self._own_template = settings.chat_template
        self._lists_tools = bool(re.search(r"\btools\b", source))
        self._format = TOOL_FORMATS[settings.tool_call_parser or format_of_template(source)]
        chosen = settings.reasoning_parser
        self._thinks = chosen != "none" if chosen else THINK in source or END_THINK in source
        parameters = inspect.signature(library.apply_chat_template).parameters
        self._reserved_variables = {"self", "messages", *parameters}
        self._call_styles: list[CallStyle] = [
            style for style in ("objects", "text") if self._shows_calls(style)
        ]
        if settings.chat_template:
            self._try_template()

    def render(self, body: ChatBody) -> str:
        if not self.template:
            raise ValueError(
                "messages: the model has no chat template; use /v1/completions, or start the "
                "server with --chat-template"
            )
        if reserved := self._reserved_variables & body.chat_template_kwargs.keys():
            raise ValueError(f"chat_template_kwargs: {min(reserved)!r} is not a template variable")
        tools = [_without_nulls(tool) for tool in body.offered_tools]
        if (opens_turn := body.add_generation_prompt) is None:
            opens_turn = not body.continue_final_message
        variables = {
            "chat_template": self._own_template,
            "tools": tools if tools and self._lists_tools else None,
            "add_generation_prompt": opens_turn,
            "continue_final_message": body.continue_final_message,
            **({"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}),
            **body.chat_template_kwargs,
        }
        for style in self._call_styles:
            with suppress(ValueError):  # Llama's template refuses two calls in one turn
                return self._tokenizer.render_chat(self._messages(body, tools, style), **variables)
        return self._tokenizer.render_chat(self._messages(body, tools, "written"), **variables)

    def expectation(self, body: ChatBody, prompt: str) -> Expectation:
        ending = prompt.rstrip()
        thinking: Thinking = "maybe"
        if not self._thinks or ending.endswith(END_THINK):
            thinking = "no"
        elif ending.endswith(THINK):
            thinking = "already"
        names = {tool.function.name for tool in body.offered_tools}
        tool_format = self._format if names else None
        return Expectation(thinking, tool_format, names, body.parallel_tool_calls)

    def needs_special_tokens(self, expected: Expectation) -> bool:
        """Whether skipping special tokens would hide a marker that the parser looks for."""
        markers = [THINK, END_THINK] if expected.thinking != "no" else []
        if expected.tool_format:
            markers += MARKER.findall(expected.tool_format.write([("", "")]))
        return not self._tokenizer.special_tokens.isdisjoint(markers)

    def _try_template(self) -> None:
        try:
            self.render(ChatBody(messages=[Message("user", "Hello")]))
        except ValueError as error:
            raise ValueError(f"--chat-template: it fails on one user message ({error})") from None

    def _shows_calls(self, style: CallStyle) -> bool:
        """Whether the template renders a past call. Some drop it, or mangle its arguments."""
        call = ToolCall(FunctionCall("trial_function", '{"key": "trial_value"}'), "trial0001")
        turns = [
            Message("user", "Hello"),
            Message("assistant", tool_calls=[call]),
            Message("tool", "Done", tool_call_id=call.id),
        ]
        messages = [self._message(turn, style) for turn in turns]
        # A model with several templates picks the one for tools only if it is given some.
        other = Function("other", "Other.", {"type": "object", "properties": {}})
        tool = _without_nulls(Tool(other))
        try:
            prompt = self._tokenizer.render_chat(
                messages, chat_template=self._own_template, tools=[tool]
            )
        except ValueError:
            return False
        mangled = r"\"trial_value\"" in prompt or "{'key'" in prompt
        return "trial_function" in prompt and "trial_value" in prompt and not mangled

    def _messages(self, body: ChatBody, tools: list[Json], style: CallStyle) -> list[Json]:
        messages = [self._message(each, style) for each in body.messages]
        if tools and not self._lists_tools:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            pieces = (messages[0]["content"], self._describe(tools))
            messages[0]["content"] = "\n\n".join(filter(None, pieces))
        return messages

    def _message(self, message: Message, style: CallStyle) -> Json:
        if message.content is None and message.role != "assistant":
            raise ValueError(f"messages: a {message.role} message needs content")
        # Templates test for keys, so an absent value must leave no key behind.
        known = {"name": message.name, "tool_call_id": message.tool_call_id}
        thought = message.reasoning or message.reasoning_content
        known |= {"reasoning": thought, "reasoning_content": thought}
        plain: Json = {key: value for key, value in known.items() if value}
        plain["role"] = "system" if message.role == "developer" else message.role
        plain["content"] = plain_text(message.content)
        calls = message.tool_calls or []
        if calls and style != "written":
            plain["tool_calls"] = [_for_template(call, style) for call in calls]
        elif calls:
            written = [(call.function.name, _as_text(call.function.arguments)) for call in calls]
            plain["content"] += self._format.write(written)
        return plain

    def _describe(self, tools: list[Json]) -> str:
        """The tools as text for the system message, when the template does not list them."""
        listing = "\n".join(_as_text(tool["function"]) for tool in tools)
        example = self._format.write([("function_name", '{"argument": "value"}')])
        return f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"


def _without_nulls(tool: Tool) -> Json:
    fields = msgspec.structs.asdict(tool.function)
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def _for_template(call: ToolCall, style: CallStyle) -> Json:
    convert = _as_object if style == "objects" else _as_text
    function = {"name": call.function.name, "arguments": convert(call.function.arguments)}
    return {"id": call.id or "", "type": "function", "function": function}


def _as_text(arguments: str | Json | None) -> str:
    arguments = arguments or {}
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _as_object(arguments: str | Json | None) -> Any:
    """Arguments that are not valid JSON, as in a call that was cut short, stay text."""
    try:
        return json.loads(_as_text(arguments))
    except (ValueError, RecursionError):
        return arguments
