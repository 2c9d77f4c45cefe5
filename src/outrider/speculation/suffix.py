"""Drafts from the replies that the engine has written before."""

from outrider.core.passages import Passage, ending
from outrider.core.request import Request
from outrider.speculation.method import DraftMethod

SIZES = (48, 8, 3)  # longest first. The first reaches through a template to the question.
MOST_TOKENS = 1 << 17  # about 60 MB
LONGEST_REPLY = 1 << 13  # of which the start is kept; indexing holds up a step

Index = dict[tuple[bytes, int], tuple[Passage, int]]  # by salt and ending


class Replies:
    """When the newer half is full, the older one is dropped."""

    def __init__(self) -> None:
        self._newer: Index = {}
        self._older: Index = {}
        self._tokens = 0

    def add(self, request: Request) -> None:
        first = max(0, request.prompt_length - SIZES[0])
        passage = Passage(
            tokens := request.tokens[first : min(request.length, first + LONGEST_REPLY)]
        )
        if self._tokens > MOST_TOKENS // 2:
            self._newer, self._older, self._tokens = {}, self._newer, 0
        self._tokens += len(tokens)
        for end in range(request.prompt_length - first + 1, len(tokens)):
            for size in SIZES:
                self._newer[request.salt, ending(tokens, end, size)] = passage, end

    def find(self, request: Request) -> tuple[Passage, int] | None:
        """The latest reply under the same salt with the longest ending of this one, and where."""
        for size in SIZES:
            key = request.salt, ending(request.tokens, len(request.tokens), size)
            if found := self._newer.get(key) or self._older.get(key):
                return found
        return None


class Suffix(DraftMethod, frozen=True, tag="suffix"):
    """It needs nothing of its own, as the `NgramDrafter` is given the replies."""
