"""Writing a grammar in llguidance's Lark, where a special token is not the same as its text."""

import re
from collections.abc import Mapping
from typing import Any

from outrider.sampling.grammar import lark_text
from outrider.sampling.schemas import lark_json

ANYTHING = "/(?s:.*)/"


class Rules:
    """Each method returns an expression. `markers` are the special tokens, with their ids."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        longest_first = sorted(markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join(
            [f"start: {start}", *(f"{name}{x}: {body}" for (x, body), name in self._names.items())]
        )

    def rule(self, body: str, attributes: str = "", name: str = "") -> str:
        return self._names.setdefault((attributes, body), name or f"rule_{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("", body), f"TERMINAL_{len(self._names)}")

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(lark_json(schema))

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._markers[piece]}]>" if piece in self._markers else lark_text(piece)
            for piece in filter(None, self._marker.split(text))
        )

    def repeated(self, item: str, between: str, several: bool = True) -> str:
        return f"{item} ({self.literal(between)} {item})*" if several else item

    def text_without(self, marker: str) -> str:
        return self.terminal(f"{ANYTHING} & ~({ANYTHING} {lark_text(marker)} {ANYTHING})")

    def through(self, end: str, text: str = "") -> str:
        """Text, of the form `text` if that is given, up to and including the first `end`."""
        plain = self._marker.split(end)[0]
        inner = self.text_without(end.strip())  # or it could spell a special token out
        if text:
            inner = self.terminal(f"{inner} & {text}")
        if plain == end:
            return self.rule(f"{inner} {lark_text(end)}", "[lazy]")
        if plain:
            inner = self.terminal(f"{inner} {lark_text(plain)}")
        return f"{inner} {self.literal(end.removeprefix(plain))}"
