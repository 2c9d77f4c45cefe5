"""The grammar of a reply: any thought, left free, and then an answer or calls."""

from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.formats.base import Function, ToolFormat
from outrider.engine.chat.parser import Expectation
from outrider.engine.chat.rules import ANYTHING, Rules
from outrider.engine.chat.values import Json
from outrider.sampling.grammar import lark_text, to_lark
from outrider.sampling.schemas import enforced, relaxed


def is_constrained(chat: Conversation) -> bool:
    is_strict = any(each.get("strict") for each in chat.functions)
    return bool(chat.answer_form or chat.must_call or is_strict or chat.callable_tools)


def reply_grammar(chat: Conversation, expected: Expectation, markers: dict[str, int]) -> str:
    rules = Rules(markers)
    thinking, form, endings = expected.thinking, expected.tool_format, []
    opening, closing = (thinking.before_answer, thinking.after_answer) if thinking else ("", "")
    if chat.answer_form and not chat.must_call:
        answer = rules.rule(f"%lark {{\n{to_lark(chat.answer_form)}\n}}")
        endings.append(f"{rules.literal(opening)} {answer} {rules.literal(closing)}")
    if form:
        calls = form.rule(_functions(chat), rules, chat.parallel_calls)
        if chat.must_call or chat.answer_form or opening or not form.is_marked:
            endings.append(f"{rules.literal(form.lead)} {calls}")
        if not (chat.must_call or chat.answer_form):
            endings += _free_text(form, calls, opening, closing, rules)
    thought = ""
    if thinking and expected.thought != "is over":
        gap = rules.literal(thinking.after) or r"/\n{0,2}/"
        thought = f"{rules.through(thinking.end)} {gap}"
        if expected.thought == "may begin":
            thought = f"({rules.literal(thinking.start)} {thought})?"
    return rules.grammar(f"{thought} ({' | '.join(endings)})")


def _free_text(form: ToolFormat, calls: str, opening: str, closing: str, rules: Rules) -> list[str]:
    """Any text, in which whatever begins as a call has to be a valid one."""
    if not form.is_marked:
        start = lark_text(form.before or '{"name"')
        return [rules.terminal(rf"{ANYTHING} & ~(/\s*/ {start} {ANYTHING})")]
    if opening:
        return [f"{rules.literal(opening)} {rules.terminal(ANYTHING)}"]
    marker = form.lead.split()[0]  # so that it cannot go astray after that
    rest = form.lead.lstrip().removeprefix(marker)
    text = rules.through(closing) if closing else rules.text_without(marker)
    return [text, f"{rules.through(marker)} {rules.literal(rest)} {calls}"]


def _functions(chat: Conversation) -> list[Function]:
    names = chat.callable_tools
    if missing := {*(names or ())} - {each["name"] for each in chat.functions}:
        raise ValueError(f"tool_choice: no function in tools is named {min(missing)!r}")
    return [
        Function(each["name"], _parameters(each))
        for each in chat.functions
        if not names or each["name"] in names
    ]


def _parameters(function: Json) -> Json:
    schema = (function.get("parameters") or {"properties": {}}) | {"type": "object"}
    if schema.get("properties") == {}:
        schema = {"additionalProperties": False} | schema
    try:
        return enforced(schema) if function.get("strict") else relaxed(schema)
    except ValueError as error:
        raise ValueError(f"tools: the parameters of {function['name']!r}: {error}") from None
