"""Finding out a template's ways by giving it small conversations, which no reading of it could."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from outrider.engine.chat.formats import THINKING, TOOL_FORMATS, deepseek_marker
from outrider.engine.chat.formats.base import ToolFormat
from outrider.engine.chat.formats.thoughts import Thinking
from outrider.engine.chat.history import Habits, calls_of, fitted
from outrider.engine.chat.parser import Expectation, ReplyParser, as_message
from outrider.engine.chat.values import Json, to_json

Render = Callable[[list[Json], Json], str]

NAME, ARGUMENTS = "trial_function", {"key": "trial_value"}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
# A model with several templates picks the one for tools only if it is given some.
TOOL = {
    "type": "function",
    "function": {"name": "offered_function", "description": "A trial.", "parameters": PARAMETERS},
}
# For templates that tell the model of a format, but leave earlier calls to the caller
SIGNS = {"<|tool_call|>": "granite", "<function_calls>": "olmo3", "<TOOLCALL>": "nemotron_json"}
SIGNS |= {"<function=": "qwen3_coder", "<tool_call>": "hermes", "[func_name1(": "pythonic"}
SIGNS |= {deepseek_marker("tool sep"): "deepseek_v3"}
SIGNS |= {"<|start_header_id|>": "llama3_json", "<|header_start|>": "llama3_json"}


class Found(NamedTuple):
    name: str
    form: ToolFormat


class Trials:
    def __init__(self, render: Render, source: str) -> None:
        self._render, self._source = render, source

    def habits(self) -> Habits:
        if not self._shows("user"):
            return Habits()  # it needs variables of its own, so nothing can be learnt
        styles: list[Literal["objects", "text"]] = ["objects", "text"]
        style = next((x for x in styles if self._shows_call(Habits(arguments=x))), None)
        known = Habits(arguments=style)
        turn = "call" if style else "assistant"
        return replace(
            known,
            system=self._shows("system user"),
            later_system=self._shows("system system user assistant system user"),
            same_role_twice=self._shows("user user assistant assistant user"),
            tools="offered_function" in self._try(_turns("user"), known),
            several_calls=self._shows("user calls tool tool", known),
            text_before_calls=bool(
                re.search(f"(?s)word1.*{NAME}", self._try(_turns("user aside tool"), known))
            ),
            results=self._shows(f"user {turn} tool assistant user", known),
            user_after_result=self._shows(f"user {turn} tool user", known),
        )

    def tool_format(self, habits: Habits, asked: str | None) -> Found | None:
        """The one that writes what the template does, or else one that reads it."""
        names = [asked] if asked else list(TOOL_FORMATS)
        options = [Found(name, form) for name in names for form in TOOL_FORMATS[name]]
        turns = _turns("user calls tool tool" if habits.several_calls else "user call tool")
        if habits.arguments and (text := self._try(turns, habits).partition("word0")[2]):
            calls = calls_of(turns[1])
            exact = [each for each in options if each.form.write(calls) in text]
            if readers := exact or [each for each in options if _reads(each.form, text)]:
                return max(readers, key=lambda each: len(each.form.write(calls)) * bool(exact))
        if asked:
            return options[0]
        told = next((name for sign, name in SIGNS.items() if sign in self._source), None)
        if told and (not habits.arguments or told in ("llama3_json", "pythonic")):
            return Found(told, TOOL_FORMATS[told][0])
        return None

    def thinking(self) -> tuple[str, Thinking] | None:
        turns = _turns("user assistant")
        turns[1]["reasoning_content"] = "Hm."
        text = self._source + self._try(turns, Habits())
        for name, each in THINKING.items():
            if each.start.strip() in text or (each.end in text and not each.recurs):
                return name, each
        return None

    def _shows(self, roles: str, habits: Habits = Habits()) -> bool:  # noqa: B008 (it is frozen)
        turns = _turns(roles)
        words = [each["content"] for each in turns if each["content"]]
        text = self._try(turns, habits)
        has_calls = habits.arguments is None or text.count("trial_value") >= sum(
            len(each.get("tool_calls", ())) for each in turns
        )
        return has_calls and bool(re.search("(?s)" + ".*".join(words), text))

    def _shows_call(self, habits: Habits) -> bool:
        text = self._try(_turns("user call tool"), habits)
        mangled = r"\"trial_value\"" in text or "{'key'" in text
        return NAME in text and "trial_value" in text and not mangled

    def _try(self, turns: list[Json], habits: Habits) -> str:
        if habits.arguments == "text":
            turns = fitted(turns, Habits(arguments="text"), TOOL_FORMATS["hermes"][0])
        try:
            return self._render(
                turns, {"tools": [TOOL], "add_generation_prompt": turns[-1]["role"] != "assistant"}
            )
        except ValueError:
            return ""


def _turns(roles: str) -> list[Json]:
    """A "call" and "calls" have no text, and an "aside" has a thought, text and a call."""
    turns, ids = [], iter(("trial0001", "trial0002"))
    for index, role in enumerate(roles.split()):
        turn: Json = {"role": role, "content": f"word{index}"}
        if role == "tool":
            turn |= {"name": NAME, "tool_call_id": next(ids)}
        elif role in ("call", "calls", "aside"):
            call = {"type": "function", "function": {"name": NAME, "arguments": ARGUMENTS}}
            calls = [{"id": f"trial000{n + 1}"} | call for n in range(1 + (role == "calls"))]
            turn |= {"role": "assistant", "tool_calls": calls}
            turn |= {"reasoning_content": "Hm."} if role == "aside" else {"content": ""}
        turns.append(turn)
    return turns


def _reads(form: ToolFormat, text: str) -> bool:
    """With no tools offered, so that only a call with the format's own markers counts."""
    parts = ReplyParser(Expectation(tool_format=form)).feed(text, "stop")
    found = [each["function"] for each in as_message(parts).get("tool_calls", ())]
    return {"name": NAME, "arguments": to_json(ARGUMENTS)} in found
