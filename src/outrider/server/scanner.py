"""Reading text that is still being written.

Each method is a generator that pauses until there is enough text to decide. So a parser built from
them reads as if it had the whole text, and its result cannot depend on how that was cut up.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], None]


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has arrived and is not yet read
        self.ended = False

    def peek(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next, after any whitespace."""
        while True:
            ahead = self.text.lstrip()
            if self.ended or len(ahead) >= len(literal) or not literal.startswith(ahead):
                return ahead.startswith(literal)
            yield

    def skip(self, literal: str) -> Reading[bool]:
        if not (literal and (yield from self.peek(literal))):
            return False
        self.text = self.text.lstrip()[len(literal) :]
        return True

    def skip_newlines(self) -> Reading[None]:
        while not (rest := self.text.lstrip("\n")) and not self.ended:
            yield
        self.text = rest

    def match(self, pattern: re.Pattern[str], within: int) -> Reading[re.Match[str] | None]:
        """Consumes no text. More text must not change a match of `pattern`."""
        while not (found := pattern.match(self.text, 0, within)):
            if self.ended or len(self.text) >= within:
                break
            yield
        return found

    def until(self, markers: list[str], sink: Sink) -> Reading[str | None]:
        """Passes on the text before the first marker, less the whitespace that leads up to it.
        Returns the marker, or None at the end of the text."""
        while True:
            if found := [(at, m) for m in markers if (at := self.text.find(m)) >= 0]:
                at, marker = min(found)
                sink(self.take(at).rstrip())
                self.take(len(marker))
                return marker
            if self.ended:
                sink(self.take(len(self.text)))
                return None
            sink(self.take(self._settled(markers)))
            yield

    def json_object(self, sink: Sink, depth: int = 0) -> Reading[None]:
        """Passes on text until its braces balance, `depth` of them being open already."""
        in_string = escaped = False
        while True:
            for index, character in enumerate(self.text):
                if in_string:
                    in_string = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character == '"':
                    in_string = True
                elif character in "{}":
                    depth += 1 if character == "{" else -1
                    if depth == 0:
                        sink(self.take(index + 1))
                        return
            sink(self.take(len(self.text)))
            if self.ended:
                return
            yield

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def _settled(self, markers: list[str]) -> int:
        """How much of the text cannot turn out to be a marker, or the whitespace before one."""
        if not markers:
            return len(self.text)
        begun = [n for m in markers for n in range(len(m)) if self.text.endswith(m[:n])]
        return len(self.text[: len(self.text) - max(begun)].rstrip())
