"""Predicts that the text will go on as it did when it last ended this way."""

from collections.abc import Iterator

from outrider.core.request import Request
from outrider.speculation.drafter import Drafter, Kind, Offer
from outrider.speculation.method import DraftMethod

# Longer matches hold more often, up to about this length.
LONGEST_MATCH = 16

# By match length, in classes of 1, 2, 3 to 4, 5 to 8, and more.
_PRIORS = (0.2, 0.35, 0.5, 0.7, 0.85)
KINDS = [Kind(("ngram", size), _PRIORS[size]) for size in map(int.bit_length, range(LONGEST_MATCH))]


class NgramIndex:
    """Where each n-gram of a request last ended. It grows with the text, and is never rebuilt."""

    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        self._ends: dict[int, int] = {}  # by hash; a collision only fails the comparison later
        self._indexed = 0
        self._distance = 0

    def match(self, request: Request) -> tuple[int, int]:
        """How far back the best match of the request's ending is, and how long; or zeros."""
        tokens, end = request.tokens, len(request.tokens)
        for earlier in range(self._indexed, request.length):
            self._ends.update(dict.fromkeys(self._hashes(tokens, earlier), earlier))
        self._indexed = request.length
        # The passage last copied from goes first and wins ties: an edit keeps to its source.
        distances = [self._distance] if 0 < self._distance < end else []
        distances += [end - self._ends[h] for h in self._hashes(tokens, end) if h in self._ends]
        best = (0, self._sizes.start - 1)
        for distance in dict.fromkeys(distances):
            if (length := self._match_length(tokens, distance)) > best[1]:
                best = (distance, length)
        if best[0] == 0:
            return 0, 0
        self._distance = best[0]
        return best

    def _hashes(self, tokens: list[int], end: int) -> Iterator[int]:
        rolling = 0
        for size in range(1, min(self._sizes[-1], end) + 1):
            rolling = hash((rolling, tokens[end - size]))
            if size >= self._sizes.start:
                yield rolling

    def _match_length(self, tokens: list[int], distance: int) -> int:
        most = min(max(LONGEST_MATCH, self._sizes[-1]), len(tokens) - distance)
        length = 0
        while length < most and tokens[-1 - length] == tokens[-1 - length - distance]:
            length += 1
        return length


class NgramDrafter(Drafter):
    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        self._indices: dict[Request, NgramIndex] = {}

    def offer(self, request: Request, limit: int) -> Offer:
        if request not in self._indices:
            self._indices[request] = NgramIndex(self._sizes)
        distance, length = self._indices[request].match(request)
        if distance == 0:
            return Offer([])
        # A match near the end runs on into the drafts themselves: the text is repeating.
        drafts = [request.tokens[step % distance - distance] for step in range(limit)]
        kinds = [KINDS[min(length + step, LONGEST_MATCH) - 1] for step in range(limit)]
        return Offer(kinds, drafts)

    def propose(self, orders: dict[Request, int]) -> dict[Request, list[int]]:
        return {each: self.offer(each, count).ready for each, count in orders.items()}

    def forget(self, request: Request) -> None:
        self._indices.pop(request, None)


class Ngram(DraftMethod, frozen=True, tag="ngram"):
    """It needs nothing of its own, as an `NgramDrafter` stands by for every method."""
