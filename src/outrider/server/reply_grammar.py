"""The grammar of a chat reply: any reasoning, left free, and then an answer or tool calls."""

from outrider.engine.engine import Engine
from outrider.sampling.grammar import lark_json, lark_text
from outrider.server.protocol import ChatBody, Function, Json, Tool
from outrider.server.reply_parser import Expectation
from outrider.server.tool_formats import END_THINK, MARKER, THINK, ToolFormat


class ReplyGrammar:
    def __init__(self, engine: Engine) -> None:
        added = engine.tokenizer.library.added_tokens_decoder if engine.tokenizer else {}
        # A token that llguidance takes for special matches no text, and has to be named by its id.
        self._marker_ids = {
            added_token.content: token
            for token, added_token in added.items()
            if engine.grammars and engine.grammars.tokenizer.is_special_token(token)
        }

    def write(self, body: ChatBody, expected: Expectation, answer: str | None) -> str | None:
        """In Lark, as `answer` is. None if the model is free to write what it likes."""
        forced = forced_functions(body)
        if not (forced or answer):
            return None
        rules, endings = [], []
        if not forced:
            rules.append(f"answer: %lark {{\n{answer}\n}}")
            endings.append("answer")
        if expected.tool_format:
            functions = forced or [tool.function for tool in body.offered_tools]
            several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
            rules += self._call_rules(expected.tool_format, functions, several)
            endings.append("calls")
        if expected.thinking != "no":
            rules += self._thought_rules()
        opening = {"no": "", "maybe": f"({self._literal(THINK)} thought)?", "already": "thought"}
        return "\n".join([f"start: {opening[expected.thinking]} ({' | '.join(endings)})", *rules])

    def _thought_rules(self) -> list[str]:
        anything, end = "(?s:.*)", END_THINK.replace("/", r"\/")
        if END_THINK in self._marker_ids:  # a thought must not spell the marker out as text
            return [
                rf"thought: THOUGHT {self._literal(END_THINK)} /\n{{0,2}}/",
                f"THOUGHT: /{anything}/ & ~/{anything}{end}{anything}/",
            ]
        return [r"thought: through_end /\n{0,2}/", f"through_end[lazy]: /{anything}{end}/"]

    def _call_rules(self, form: ToolFormat, functions: list[Function], several: bool) -> list[str]:
        literal = self._literal
        more = f"({literal(form.between_calls)} call)*" if several else ""
        rules = [
            f"calls: {literal(form.before_calls)} call {more} {literal(form.after_calls)}",
            "call: " + " | ".join(f"call_{index}" for index in range(len(functions))),
        ]
        for index, function in enumerate(functions):
            start, end = form.start_of_call(function.name), form.tail + form.closer
            rules.append(f"call_{index}: {literal(start)} arguments_{index} {literal(end)}")
            rules.append(f"arguments_{index}: {lark_json(_arguments_schema(function))}")
        return rules

    def _literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._marker_ids[piece]}]>" if piece in self._marker_ids else lark_text(piece)
            for piece in filter(None, MARKER.split(text))
        )


def forced_functions(body: ChatBody) -> list[Function]:
    """The functions of which the reply must call one. Empty if it need not call any."""
    functions = [tool.function for tool in body.offered_tools]
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        if not (named := [function for function in functions if function.name == name]):
            raise ValueError(f"tool_choice: no function in tools is named {name!r}")
        return named
    if body.tool_choice == "required" and not functions:
        raise ValueError("tool_choice: 'required' needs at least one function in tools")
    return functions if body.tool_choice == "required" else []


def _arguments_schema(function: Function) -> Json:
    """JSON Schema lets in properties that it does not list, but a function has no use for them."""
    schema = function.parameters or {"properties": {}}
    is_composed = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    lists_all = "properties" in schema and not is_composed
    return ({"additionalProperties": False} if lists_all else {}) | schema | {"type": "object"}
