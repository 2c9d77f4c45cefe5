"""Reading text that is still being written.

Each method is a generator that pauses until there is enough text to decide. So a parser built from
them reads as if it had the whole text, and its result cannot depend on how that was cut up. For
that, more text must never lengthen a pattern's match.
"""

import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import regex  # which, unlike re, can tell that a text may yet become a match

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], None]
Match = Any

GAP = r"\s{0,32}"  # bounded, or a search through blank text would be quadratic
LONGEST_MATCH = 1024

_compiled = functools.lru_cache(512)(regex.compile)


def loosely(text: str) -> str:
    """A pattern for `text` with any whitespace, or none, inside it and around its tags."""
    return GAP.join(map(regex.escape, filter(None, regex.split(r"\s+|(?<=>)|(?=<)", text))))


def drop(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has arrived and is not yet read
        self.ended = False
        self.was_cut = False  # it ended before the model meant it to

    def skip(self, pattern: str) -> Reading[Match]:
        """Consumes `pattern` if it comes next."""
        while found := _compiled(pattern).match(self.text, partial=not self.ended):
            if not found.partial:
                self.take(found.end())
                break
            yield
        return found

    def skip_any(self, characters: str | None = None) -> Reading[None]:
        while not (rest := self.text.lstrip(characters)) and not self.ended:
            self.text = ""
            yield
        self.text = rest

    def until(self, pattern: str, sink: Sink, at_end: str = "(?!)") -> Reading[Match]:
        """Passes on the text before the first match, and consumes that. Returns None if the text
        ends first, and not with `at_end`."""
        while not self.ended:
            found = _compiled(pattern).search(self.text, partial=True)
            if found and not found.partial:
                # A search prefers any whole match to one that began sooner and may yet be whole.
                is_near_end = len(self.text) - found.start() < LONGEST_MATCH
                sooner = is_near_end and _compiled(f"(?:{pattern})(?!)").search(
                    self.text, partial=True
                )
                if not sooner or sooner.start() >= found.start():
                    break
                found = sooner
            sink(self.take(found.start() if found else len(self.text)))
            yield
        else:
            found = _compiled(rf"{pattern}|{at_end}{GAP}\Z").search(self.text)
        sink(self.take(found.start() if found else len(self.text)))
        self.take(len(found[0]) if found else 0)
        return found

    def bracketed(
        self, sink: Sink, pair: str = "{}", quotes: str = '"', depth: int = 0
    ) -> Reading[bool]:
        """Passes on text until its brackets balance, `depth` of them being open already."""
        quote, escaped = "", False
        while True:
            for index, character in enumerate(self.text):
                if quote:
                    quote = quote if escaped or character != quote else ""
                    escaped = not escaped and character == "\\"
                elif character in quotes:
                    quote = character
                elif character in pair:
                    depth += 1 if character == pair[0] else -1
                    if depth == 0:
                        sink(self.take(index + 1))
                        return True
            sink(self.take(len(self.text)))
            if self.ended:
                return False
            yield

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken
