"""How the served model converses: its template, and its way of thinking and calling tools."""

import inspect
import json
import re
from typing import Any

import msgspec

from outrider.engine.engine import Engine
from outrider.sampling.grammar import lark_json, lark_text
from outrider.server.protocol import ChatBody, Function, Json, Message, Tool, plain_text
from outrider.server.reply_parser import Expectation, Thinking
from outrider.server.settings import ServerSettings
from outrider.server.tool_formats import END_THINK, THINK, TOOL_FORMATS, format_of_template

MARKER = re.compile(r"(<[^<>]+>)")
NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Dialect:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self._tokenizer = engine.require_tokenizer("chat")
        library = self._tokenizer.library
        self.template = settings.chat_template or library.chat_template
        source = (
            "".join(self.template.values())
            if isinstance(self.template, dict)
            else self.template or ""
        )
        self._own_template = settings.chat_template
        self._lists_tools = bool(re.search(r"\btools\b", source))
        self._writes_calls = "tool_calls" in source
        self._format = TOOL_FORMATS[settings.tool_call_parser or format_of_template(source)]
        chosen = settings.reasoning_parser
        self._thinks = chosen != "none" if chosen else THINK in source or END_THINK in source
        self._reserved_variables = {
            "messages",
            *inspect.signature(library.apply_chat_template).parameters,
        }
        # In a grammar, a token that llguidance takes for special has to be named by its id.
        self._marker_ids = {
            text: token
            for text, token in library.get_added_vocab().items()
            if engine.grammars and engine.grammars.tokenizer.is_special_token(token)
        }

    def render(self, body: ChatBody) -> str:
        if not self.template:
            raise ValueError(
                "messages: the model has no chat template; use /v1/completions, or start the "
                "server with --chat-template"
            )
        if reserved := self._reserved_variables & body.chat_template_kwargs.keys():
            raise ValueError(f"chat_template_kwargs: {min(reserved)!r} is not a template variable")
        tools = [_without_nulls(tool) for tool in _offered(body)]
        opens_turn = body.add_generation_prompt
        variables = {
            "chat_template": self._own_template,
            "tools": tools if tools and self._lists_tools else None,
            "add_generation_prompt": not body.continue_final_message
            if opens_turn is None
            else opens_turn,
            "continue_final_message": body.continue_final_message,
            **({"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}),
            **body.chat_template_kwargs,
        }
        try:
            return self._tokenizer.render_chat(self._messages(body, tools, True), **variables)
        except ValueError:  # most templates want arguments as objects, but DeepSeek's as text
            return self._tokenizer.render_chat(self._messages(body, tools, False), **variables)

    def expectation(self, body: ChatBody, prompt: str) -> Expectation:
        ending = prompt.rstrip()
        thinking: Thinking = "maybe"
        if not self._thinks or ending.endswith(END_THINK):
            thinking = "no"
        elif ending.endswith(THINK):
            thinking = "already"
        names = {tool.function.name for tool in _offered(body)}
        return Expectation(
            thinking, self._format if names else None, names, body.parallel_tool_calls
        )

    def needs_special_tokens(self, expected: Expectation) -> bool:
        """Whether skipping special tokens would hide a marker that the parser looks for."""
        markers = [THINK, END_THINK] if expected.thinking != "no" else []
        if expected.tool_format:
            markers += MARKER.findall(expected.tool_format.write([("", "")]))
        return not self._tokenizer.special_tokens.isdisjoint(markers)

    def grammar(self, body: ChatBody, thinking: Thinking, answer: str | None) -> str | None:
        """Any reasoning, left free, and then the `answer` or the calls that the body asks for."""
        forced = forced_functions(body)
        if not (forced or answer):
            return None
        rules, endings = [], []
        if answer and not forced:
            rules.append(f"answer: %lark {{\n{answer}\n}}")
            endings.append("answer")
        if functions := forced or [tool.function for tool in _offered(body)]:
            several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
            rules += self._call_rules(functions, several)
            endings.append("calls")
        opening = {"no": "", "maybe": f"({self._literal(THINK)} thought)?", "already": "thought"}
        rules += self._thought_rules() if thinking != "no" else []
        return "\n".join([f"start: {opening[thinking]} ({' | '.join(endings)})", *rules])

    def _thought_rules(self) -> list[str]:
        anything, end = "(?s:.*)", END_THINK.replace("/", r"\/")
        if END_THINK in self._marker_ids:
            return [
                rf"thought: THOUGHT {self._literal(END_THINK)} /\n{{0,2}}/",
                f"THOUGHT: /{anything}/ & ~/{anything}{end}{anything}/",
            ]
        return [r"thought: through_end /\n{0,2}/", f"through_end[lazy]: /{anything}{end}/"]

    def _call_rules(self, functions: list[Function], several: bool) -> list[str]:
        form, literal = self._format, self._literal
        more = f"({literal(form.between_calls)} call)*" if several else ""
        rules = [
            f"calls: {literal(form.before_calls)} call {more} {literal(form.after_calls)}",
            "call: " + " | ".join(f"call_{index}" for index in range(len(functions))),
        ]
        for index, function in enumerate(functions):
            start, end = form.start_of_call(function.name), form.tail + form.closer
            schema = (function.parameters or NO_ARGUMENTS) | {"type": "object"}
            rules.append(f"call_{index}: {literal(start)} arguments_{index} {literal(end)}")
            rules.append(f"arguments_{index}: {lark_json(schema)}")
        return rules

    def _literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._marker_ids[piece]}]>" if piece in self._marker_ids else lark_text(piece)
            for piece in filter(None, MARKER.split(text))
        )

    def _messages(self, body: ChatBody, tools: list[Json], decode_arguments: bool) -> list[Json]:
        messages = [self._message(each, decode_arguments) for each in body.messages]
        if tools and not self._lists_tools:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            pieces = (messages[0]["content"], self._describe(tools))
            messages[0]["content"] = "\n\n".join(filter(None, pieces))
        return messages

    def _message(self, message: Message, decode_arguments: bool) -> Json:
        if message.content is None and message.role != "assistant":
            raise ValueError(f"messages: a {message.role} message needs content")
        # Templates test for keys, so an absent value must leave no key behind.
        known = {"name": message.name, "tool_call_id": message.tool_call_id}
        known |= dict.fromkeys(
            ("reasoning", "reasoning_content"), message.reasoning or message.reasoning_content
        )
        plain: Json = {key: value for key, value in known.items() if value}
        plain["role"] = "system" if message.role == "developer" else message.role
        plain["content"] = plain_text(message.content)
        calls = message.tool_calls or []
        if calls and self._writes_calls:
            convert = _as_object if decode_arguments else _as_text
            plain["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {
                        "name": call.function.name,
                        "arguments": convert(call.function.arguments),
                    },
                }
                for call in calls
            ]
        elif calls:
            written = [(call.function.name, _as_text(call.function.arguments)) for call in calls]
            plain["content"] += self._format.write(written)
        return plain

    def _describe(self, tools: list[Json]) -> str:
        """For a template that would drop them."""
        listing = "\n".join(_as_text(tool["function"]) for tool in tools)
        example = self._format.write([("function_name", '{"argument": "value"}')])
        return f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"


def forced_functions(body: ChatBody) -> list[Function]:
    """Those of which the reply has to call one."""
    functions = [tool.function for tool in body.tools or ()]
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        if not (named := [function for function in functions if function.name == name]):
            raise ValueError(f"tool_choice: no function in tools is named {name!r}")
        return named
    if body.tool_choice == "required" and not functions:
        raise ValueError("tool_choice: 'required' needs at least one function in tools")
    return functions if body.tool_choice == "required" else []


def _offered(body: ChatBody) -> list[Tool]:
    return [] if body.tool_choice == "none" else body.tools or []


def _without_nulls(tool: Tool) -> Json:
    fields = msgspec.structs.asdict(tool.function)
    return {"type": tool.type, "function": {k: v for k, v in fields.items() if v is not None}}


def _as_text(arguments: str | Json) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _as_object(arguments: str | Json) -> Any:
    """A call that was cut short comes back in the history too, and stays text."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
