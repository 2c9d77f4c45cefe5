"""Splits a reply, as it is written, into reasoning, content and tool calls."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from outrider.engine.chat.formats.base import ToolFormat, pattern_of
from outrider.engine.chat.formats.json_calls import LIKE_A_CALL, JsonCalls
from outrider.engine.chat.formats.thoughts import Thinking
from outrider.engine.chat.scanner import GAP, Match, Reading, Scanner, Sink, drop
from outrider.engine.chat.values import Json, Schema
from outrider.outputs import FinishReason

Kind = Literal["reasoning", "content", "call", "arguments"]

# Some models, such as Qwen2.5-Coder, write a call without its markers: on its own, or in a fence.
BARE = JsonCalls(between=",")
FENCED = JsonCalls(after="```")
_FENCE = r"```[a-z_]{0,12}"


class Part(NamedTuple):
    """A piece of a reply. A "call" has the function's name as text, and "arguments" follow it."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Expectation:
    """What a reply may hold."""

    thinking: Thinking | None = None
    thought: Literal["may begin", "is open", "is over"] = "may begin"  # where the prompt ends
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Json] = field(default_factory=dict)  # each one's parameters
    parallel_calls: bool = True
    answer_is_json: bool = False  # so that JSON without a marker is no call


class ReplyParser:
    def __init__(self, expected: Expectation) -> None:
        self.num_calls = 0
        self.scanner = Scanner()
        self._expected = expected
        self._parts: list[Part] = []
        self._only_offered = False
        self._reading = self._reply()

    def feed(self, text: str, finish_reason: FinishReason | None = None) -> list[Part]:
        self.scanner.text += text
        self.scanner.ended = finish_reason is not None
        self.scanner.was_cut = finish_reason not in (None, "stop")
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def begin(self, name: str) -> Sink | None:
        if self._only_offered and name not in self._expected.tools:
            return None
        if self.num_calls and not self._expected.parallel_calls:
            return drop
        self.num_calls += 1
        self._parts.append(Part("call", name))
        return partial(self._emit, "arguments")

    def schema(self, name: str) -> Schema:
        return Schema(*[self._expected.tools.get(name)] * 2)

    def _reply(self) -> Reading[None]:
        scanner, thinking = self.scanner, self._expected.thinking
        is_closed = True
        if thinking and self._expected.thought != "is over":
            opened = yield from scanner.skip(GAP + thinking.opening)
            if opened or self._expected.thought == "is open":
                is_closed = yield from self._thought(thinking)
            else:  # some models say that they have none
                yield from scanner.skip(GAP + pattern_of(thinking.end))
        yield from self._answer([] if is_closed or not thinking else [thinking.end])

    def _thought(self, thinking: Thinking) -> Reading[bool]:
        """False if a call has ended it, and not its own marker."""
        form, sink = self._expected.tool_format, partial(self._emit, "reasoning")
        call = form.opening if form and form.is_marked else "(?!)"
        yield from self.scanner.skip_any("\n")
        pattern = f"{GAP}(?:(?P<end>{pattern_of(thinking.end)})|{call})"
        while (found := (yield from self.scanner.until(pattern, sink))) and not found["end"]:
            if form and (yield from self._calls(form, found, sink, only_offered=True)):
                return False
        yield from self.scanner.skip_any("\n")
        return True

    def _answer(self, markup: list[str]) -> Reading[None]:
        scanner, content = self.scanner, partial(self._emit, "content")
        form, thinking = self._expected.tool_format, self._expected.thinking
        markup += [*(thinking.markup if thinking else ()), *(form.hidden if form else ())]
        cues = {"markup": "|".join(map(pattern_of, markup))}
        cues["thought"] = thinking.opening if thinking and thinking.recurs else ""
        cues["call"] = form.opening if form and form.is_marked else ""
        if form:
            yield from self._leading_calls(form, content)
        if isinstance(form, JsonCalls) and not self._expected.answer_is_json:
            cues["fenced"] = f"{_FENCE}{GAP}(?={LIKE_A_CALL})"
            cues["bare"] = rf"\n(?={LIKE_A_CALL})"
        options = "|".join(f"(?P<{name}>{pattern})" for name, pattern in cues.items() if pattern)
        while found := (
            yield from scanner.until(f"{GAP}(?:{options})" if options else "(?!)", content)
        ):
            cue = next(name for name, pattern in cues.items() if pattern and found[name])
            if cue == "thought" and thinking:
                yield from self._thought(thinking)
            elif cue == "call" and form:
                yield from self._calls(form, found, content, only_offered=False)
            elif cue != "markup":
                yield from self._calls(FENCED if cue == "fenced" else BARE, found, content, True)

    def _leading_calls(self, form: ToolFormat, content: Sink) -> Reading[None]:
        if form.is_marked and self._expected.answer_is_json:
            return
        form = BARE if form.is_marked else form
        hidden = "|".join(map(pattern_of, form.hidden))
        if found := (yield from self.scanner.skip(f"{GAP}(?:{hidden})?{GAP}{form.opening}")):
            yield from self._calls(form, found, content, only_offered=True)

    def _calls(
        self, form: ToolFormat, head: Match, text: Sink, only_offered: bool
    ) -> Reading[bool]:
        self._only_offered = only_offered
        return (yield from form.read(head, self, text))

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))


def as_message(parts: Iterable[Part], earlier_calls: int = 0, streamed: bool = False) -> Json:
    """OpenAI's message or delta, with only the fields that the parts fill."""
    texts: dict[str, list[str]] = {}
    calls: dict[int, Json] = {}
    index, arguments = earlier_calls - 1, dict[int, list[str]]()
    for kind, text in parts:
        if kind == "call":
            index += 1
            calls[index] = {"id": new_id("call_"), "type": "function", "function": {"name": text}}
        elif kind == "arguments":
            calls.setdefault(index, {"function": {}})
            arguments.setdefault(index, []).append(text)
        else:
            texts.setdefault(kind, []).append(text)
    message: Json = {kind: "".join(pieces) for kind, pieces in texts.items()}
    if "reasoning" in message:  # clients disagree on its name
        message["reasoning_content"] = message["reasoning"]
    for index, call in calls.items():
        call["function"]["arguments"] = "".join(arguments.get(index, ()))
        message.setdefault("tool_calls", []).append(call | {"index": index} if streamed else call)
    return message


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
