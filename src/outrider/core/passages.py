"""Text that a reply may repeat, indexed by its n-grams."""

from bisect import bisect_left
from collections.abc import Sequence

PREDICTION_SIZES = (12, 4, 2, 1)  # longest first


class Passage:
    def __init__(self, tokens: list[int], sizes: Sequence[int] = ()) -> None:
        self.tokens, self._sizes = tokens, sizes
        self._ends: dict[int, list[int]] = {}
        for size in sizes:
            for end in range(size, len(tokens)):
                self._ends.setdefault(ending(tokens, end, size), []).append(end)

    def find(self, text: list[int], near: int) -> int | None:
        """Where it has the longest ending of `text`: the first such place from `near` on."""
        for size in self._sizes:
            if ends := self._ends.get(ending(text, len(text), size)):
                return ends[min(bisect_left(ends, near), len(ends) - 1)]
        return None

    def match_length(self, text: list[int], end: int, most: int) -> int:
        length, most = 0, min(most, end, len(text)) if end <= len(self.tokens) else 0
        while length < most and self.tokens[end - 1 - length] == text[-1 - length]:
            length += 1
        return length


def ending(tokens: list[int], end: int, size: int) -> int:
    """A hash of so many tokens before `end`. A collision only makes for a poor draft."""
    return hash(tuple(tokens[max(0, end - size) : end]))
