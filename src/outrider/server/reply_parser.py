"""Splits a reply, as it is written, into reasoning, content and tool calls."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from outrider.server.scanner import Reading, Scanner
from outrider.server.tool_formats import END_THINK, THINK, ToolFormat

# A call whose arguments have not begun by now is read whole instead of being streamed.
LONGEST_HEADER = 256

Kind = Literal["reasoning", "content", "call", "arguments"]
Thinking = Literal["no", "maybe", "already"]


class Part(NamedTuple):
    """A piece of a reply. A "call" has the function's name as text, and "arguments" follow it."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Expectation:
    """What a reply may hold."""

    thinking: Thinking = "no"  # "already" if the prompt has opened the thought
    tool_format: ToolFormat | None = None
    tool_names: Collection[str] = ()
    parallel_calls: bool = True


class ReplyParser:
    def __init__(self, expected: Expectation) -> None:
        self.num_calls = 0
        self._expected = expected
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._content = partial(self._emit, "content")
        self._reading = self._reply()

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._scanner.text += text
        self._scanner.ended = is_last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _reply(self) -> Reading[None]:
        scanner, thinking, form = self._scanner, self._expected.thinking, self._expected.tool_format
        if thinking != "no" and ((yield from scanner.skip(THINK)) or thinking == "already"):
            yield from scanner.skip_newlines()
            yield from scanner.until([END_THINK], partial(self._emit, "reasoning"))
            yield from scanner.skip_newlines()
        if form and form.opener:
            yield from self._marked_calls(form)
        elif form:
            yield from self._leading_calls(form)
        yield from scanner.until([], self._content)

    def _marked_calls(self, form: ToolFormat) -> Reading[None]:
        markers = [each for each in (form.before_calls, form.opener, form.after_calls) if each]
        while marker := (yield from self._scanner.until(markers, self._content)):
            if marker == form.opener and (yield from self._call(form)):
                yield from self._scanner.skip(form.closer)
                yield from self._scanner.skip_newlines()

    def _leading_calls(self, form: ToolFormat) -> Reading[None]:
        yield from self._scanner.skip(form.optional_prefix)
        while (yield from self._scanner.peek("{")) and (yield from self._call(form)):
            yield from self._scanner.skip(form.between_calls.strip())
            yield from self._scanner.skip_newlines()

    def _call(self, form: ToolFormat) -> Reading[bool]:
        """Reads what follows an opener. If that is not a call, it goes back to being content."""
        scanner = self._scanner
        header = yield from scanner.match(form.header_pattern, LONGEST_HEADER)
        if header and self._is_tool(name := header[header.lastindex or 0], form):
            scanner.take(header.end())
            wanted = self._start_call(name)
            yield from scanner.json_object(partial(self._emit, "arguments") if wanted else _drop)
            if form.is_json:
                yield from scanner.json_object(_drop, depth=1)
            else:
                yield from scanner.skip(form.tail.strip())
            return True
        pieces: list[str] = []
        if form.is_json and (yield from scanner.peek("{")):
            yield from scanner.json_object(pieces.append)
        if (call := _whole_call("".join(pieces))) and self._is_tool(call[0], form):
            if self._start_call(call[0]):
                self._emit("arguments", call[1])
            return True
        self._content(form.opener + "".join(pieces))
        return False

    def _is_tool(self, name: str, form: ToolFormat) -> bool:
        """Without a marker, only the name tells a call from an answer in JSON."""
        return bool(form.opener) or name in self._expected.tool_names

    def _start_call(self, name: str) -> bool:
        if self.num_calls and not self._expected.parallel_calls:
            return False
        self.num_calls += 1
        self._parts.append(Part("call", name))
        return True

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))


def _drop(text: str) -> None:
    pass


def _whole_call(text: str) -> tuple[str, str] | None:
    """The name and arguments of a call that has its keys in another order, or no arguments."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
    if not isinstance(name, str):
        return None
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    # An escape may stand for half a surrogate pair, which UTF-8 cannot carry.
    return name.encode(errors="replace").decode(), written.encode(errors="replace").decode()
