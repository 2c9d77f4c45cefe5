"""Predicts that the text will go on as it did when it last ended this way: in the request itself,
in its prediction, or in an earlier reply."""

from collections.abc import Iterator
from typing import NamedTuple

from outrider.core.passages import Passage
from outrider.core.request import Request
from outrider.speculation.drafter import Drafter, Kind, Offer
from outrider.speculation.method import DraftMethod
from outrider.speculation.suffix import Replies

# Longer matches hold more often, up to about this length.
LONGEST_MATCH = 16

# By match length, in classes of 1, 2, 3 to 4, 5 to 8, and more.
_PRIORS = (0.2, 0.35, 0.5, 0.7, 0.85)
KINDS = {
    source: [
        Kind((source, size), _PRIORS[size]) for size in map(int.bit_length, range(LONGEST_MATCH))
    ]
    for source in ("ngram", "reply", "prediction")
}


class Cursor(NamedTuple):
    """A place in a passage, as its distance from the end of a request's tokens."""

    passage: Passage
    offset: int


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
    """The longest match wins."""

    def __init__(self, sizes: range, replies: Replies | None = None) -> None:
        self._sizes, self._replies = sizes, replies
        self._indices: dict[Request, NgramIndex] = {}
        self._cursors: dict[tuple[Request, str], Cursor] = {}

    def offer(self, request: Request, limit: int) -> Offer:
        if request not in self._indices:
            self._indices[request] = NgramIndex(self._sizes)
        distance, length = self._indices[request].match(request)
        # A match near the end runs on into the drafts themselves: the text is repeating.
        drafts = [
            request.tokens[step % distance - distance] for step in range(limit if distance else 0)
        ]
        best = "ngram"
        for source in ("reply",) * bool(self._replies) + ("prediction",) * bool(request.prediction):
            own, following = self._follow(request, source, limit)
            if following and own >= max(length, 1):
                best, length, drafts = source, own, following
        kinds = [KINDS[best][min(length + step, LONGEST_MATCH) - 1] for step in range(len(drafts))]
        return Offer(kinds, drafts)

    def propose(self, orders: dict[Request, int]) -> dict[Request, list[int]]:
        offers = {each: self.offer(each, count) for each, count in orders.items()}
        for request, offer in offers.items():
            if offer.ready and offer.kinds[0] in KINDS["prediction"]:
                request.predicted += enumerate(offer.ready, len(request.tokens))
        return {request: offer.ready for request, offer in offers.items()}

    def _follow(self, request: Request, source: str, limit: int) -> tuple[int, list[int]]:
        """The length of its match, and what comes next. It keeps its place while that holds."""
        tokens, end = request.tokens, len(request.tokens)
        cursor, length = self._cursors.get((request, source)), 0
        if source == "prediction" and request.prediction:
            cursor = cursor or Cursor(request.prediction, -request.prompt_length)
        if cursor:
            length = cursor.passage.match_length(tokens, at := end + cursor.offset, LONGEST_MATCH)
            if source == "prediction" and length == at > 0:
                length = LONGEST_MATCH  # right from its start
        found = self._look_up(request, source, cursor) if length < LONGEST_MATCH else None
        if found and (own := found[0].match_length(tokens, found[1], LONGEST_MATCH)) > length:
            cursor, length = Cursor(found[0], found[1] - end), own
        if cursor is None:
            return 0, []
        self._cursors[request, source] = cursor
        return length, cursor.passage.tokens[end + cursor.offset : end + cursor.offset + limit]

    def _look_up(
        self, request: Request, source: str, cursor: Cursor | None
    ) -> tuple[Passage, int] | None:
        if source == "reply" or cursor is None:
            return self._replies.find(request) if self._replies else None
        # What the reply has added since its last match, the prediction lacks.
        near = len(request.tokens) + cursor.offset - 2 * LONGEST_MATCH
        at = cursor.passage.find(request.tokens, near)
        return None if at is None else (cursor.passage, at)

    def forget(self, request: Request) -> None:
        self._indices.pop(request, None)
        for source in KINDS:
            self._cursors.pop((request, source), None)
        if self._replies and request.finish_reason in ("stop", "length"):
            self._replies.add(request)


class Ngram(DraftMethod, frozen=True, tag="ngram"):
    """It needs nothing of its own, as an `NgramDrafter` stands by for every method."""
