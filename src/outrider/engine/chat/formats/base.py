"""What every tool format does: read a call from a stream, write one, and give its grammar."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from outrider.engine.chat.rules import Rules
from outrider.engine.chat.scanner import GAP, Match, Reading, Scanner, Sink, loosely
from outrider.engine.chat.values import Json, Schema, to_json

# What a format's texts have in the place of each call's own words
BLANKS = {
    "NAME": r"(?P<name>[\w.:/-]{1,128})",
    "KEY": r'(?P<key>[^<>"\n]{1,256})',
    "TYPE": r"(?P<type>[a-z]{1,8})",
    "IS_STRING": "(?P<type>true|false)",
    "INDEX": r"\d{1,9}",
    "ID": r"\w{0,32}",
    "WORDS": r"(?:[\w ]|<\|constrain\|>){0,48}",
}
BLANK = re.compile(rf"(?<![A-Z_])({'|'.join(BLANKS)})(?![A-Z_])")


class Call(NamedTuple):
    name: str
    arguments: Json
    id: str = ""


class Function(NamedTuple):
    name: str
    parameters: Json


class Calls(Protocol):
    """Where a format puts what it reads."""

    scanner: Scanner

    def begin(self, name: str) -> Sink | None:
        """Where the arguments' JSON goes. None if what names this is not to be taken for a call."""

    def schema(self, name: str) -> Schema: ...


def pattern_of(text: str) -> str:
    return BLANK.sub(lambda blank: BLANKS[blank[0]], loosely(text))


def filled(text: str, **words: object) -> str:
    return BLANK.sub(lambda blank: str(words[blank[0]]), text)


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """Calls are `before`, then `head`, arguments and `tail` for each, and then `after`."""

    before: str = ""
    head: str = ""
    tail: str = ""
    between: str | None = ""  # None if a turn has only one call
    after: str = ""
    other_heads: tuple[str, ...] = ()  # that models write too
    hidden: tuple[str, ...] = ()  # markup that means nothing
    ends: tuple[str, ...] = ()  # tokens that end a turn with calls
    aside: str = "TEXT"  # how text stands before calls
    ids: Literal["any", "short", "named"] = "any"  # what templates demand of earlier calls
    first_index: int = 0
    is_marked: bool = True  # if not, only a tool's name tells a call from an answer

    @property
    @abstractmethod
    def arguments_start(self) -> str:
        """A pattern for what follows a head."""

    @abstractmethod
    def read_call(self, head: Match, calls: Calls, text: Sink) -> Reading[bool]:
        """Reads the arguments. If it is no call after all, the head and all else that it has
        consumed go to `text`."""

    @abstractmethod
    def write_arguments(self, call: Call) -> str: ...

    @abstractmethod
    def arguments_rule(self, function: Function, rules: Rules) -> str: ...

    @cached_property
    def opening(self) -> str:
        """A pattern for all that comes before the first call's arguments."""
        before = f"(?:{pattern_of(self.before)}{GAP})?" if self.before else ""
        return before + self._any_head

    @cached_property
    def _any_head(self) -> str:
        heads = "|".join(map(pattern_of, (self.head, *self.other_heads)))
        return f"(?:{heads}){GAP}(?={self.arguments_start})"

    @property
    def lead(self) -> str:
        """The text with which all calls begin."""
        return self.before + BLANK.split(self.head)[0]

    @property
    def markup(self) -> str:
        """Has every marker that the reader looks for."""
        sample = self.write([Call("f", {"key": "value"})])
        return " ".join((sample, self.between or "", *self.other_heads, *self.hidden))

    def read(self, head: Match, calls: Calls, text: Sink) -> Reading[bool]:
        scanner, following = calls.scanner, f"{GAP}(?:{loosely(self.between or '')})?{GAP}"
        if not (yield from self.read_call(head, calls, text)):
            return False
        yield from _skip_each(scanner, self.tail)
        while head := (yield from scanner.skip(following + self._any_head)):
            if not (yield from self.read_call(head, calls, text)):
                return True
            yield from _skip_each(scanner, self.tail)
        yield from _skip_each(scanner, self.after)
        yield from scanner.skip_any()
        return True

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            filled(self.head, NAME=call.name, ID=call.id, INDEX=index)
            + self.write_arguments(call)
            + self.tail
            for index, call in enumerate(calls, self.first_index)
        )
        return self.before + (self.between or "").join(written) + self.after

    def rule(self, functions: Sequence[Function], rules: Rules, several: bool) -> str:
        """For what follows `lead`."""
        start = self.lead.removeprefix(self.before)
        options = (
            f"{self._head_rule(self.head.removeprefix(start), each.name, rules)} "
            f"{self.arguments_rule(each, rules)} {rules.literal(self.tail)}"
            for each in functions
        )
        call, can_repeat = rules.rule(" | ".join(options)), self.between is not None
        calls = rules.repeated(call, f"{self.between}{start}", several and can_repeat)
        return f"{calls} {rules.literal(self.after)}"

    def call_id(self, given: str, name: str, index: int) -> str:
        if self.ids == "named":
            return f"functions.{name}:{index}"
        if self.ids == "short" and not re.fullmatch("[a-zA-Z0-9]{9}", given):
            return hashlib.sha256(f"{index} {given}".encode(errors="replace")).hexdigest()[:9]
        return given

    def _head_rule(self, head: str, name: str, rules: Rules) -> str:
        free = {"INDEX": "/[0-9]{1,4}/", "ID": "/[a-zA-Z0-9]{9}/"}
        pieces = re.split("(?<![A-Z_])(INDEX|ID)(?![A-Z_])", head)
        return " ".join(free.get(x) or rules.literal(filled(x, NAME=name)) for x in pieces)


def _skip_each(scanner: Scanner, markup: str) -> Reading[None]:
    """Models leave out closing tags, and then only those are missing."""
    for piece in re.split(r"\s+|(?<=[\]`])(?=</|<\uff5c)", markup.strip()) if markup else ():
        yield from scanner.skip(GAP + loosely(piece))


class ObjectWriter:
    """Writes JSON as its members come."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._separator = sink, "{"

    def key(self, key: str) -> None:
        self._sink(f"{self._separator}{to_json(key)}: ")
        self._separator = ", "

    def close(self) -> None:
        self._sink("{}" if self._separator == "{" else "}")


def stream_string(sink: Sink, read: Callable[[Sink], Reading[Match]]) -> Reading[Match]:
    """A string that is cut off stays open, so that no client takes it for whole."""
    sink('"')
    if end := (yield from read(lambda text: sink(to_json(text)[1:-1]))):
        sink('"')
    return end
