"""How often drafts have been right lately, by kind: for each request, and over all of them."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count, repeat

from outrider.core.request import Request
from outrider.speculation.drafter import Kind

# How many outcomes are remembered. A text changes its manner faster than a workload does.
SEQUENCE_MEMORY, OVERALL_MEMORY = 16, 64
# What a prior counts for, in outcomes: the kind's own overall, and the overall one in a request.
PRIOR_WEIGHT = 4
# A drafter's confidence is checked against its record, in classes with these bounds.
BOUNDS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
CONFIDENCE_MEMORY = 256


@dataclass(slots=True)
class Tally:
    hits: float = 0.0
    trials: float = 0.0

    def add(self, hit: bool, memory: int) -> None:
        kept = 1 - 1 / memory
        self.hits, self.trials = self.hits * kept + hit, self.trials * kept + 1

    def rate(self, prior: float) -> float:
        return (self.hits + PRIOR_WEIGHT * prior) / (self.trials + PRIOR_WEIGHT)


class Odds:
    """One drafter's record. Drafts are judged by the text, whether or not they were sent."""

    def __init__(self) -> None:
        self._overall: dict[Kind, Tally] = defaultdict(Tally)
        self._own: dict[Request, dict[Kind, Tally]] = defaultdict(lambda: defaultdict(Tally))
        self._by_confidence = [Tally() for _ in range(len(BOUNDS) + 1)]
        self._open: dict[Request, deque[tuple[int, int, Kind, float | None]]] = defaultdict(deque)

    def rates(self, request: Request, kinds: list[Kind]) -> list[float]:
        """For each draft, the chance that it holds if all before it do."""
        own = self._own[request]
        rate = {kind: own[kind].rate(self._overall[kind].rate(kind.prior)) for kind in set(kinds)}
        return [rate[kind] for kind in kinds]

    def calibrated(self, confidences: list[float]) -> list[float]:
        """The same, for drafts that have been made."""
        return [self._by_confidence[bisect(BOUNDS, each)].rate(each) for each in confidences]

    def note(
        self,
        request: Request,
        drafts: list[int],
        kinds: list[Kind],
        confidences: Sequence[float] = (),
    ) -> None:
        """Records drafts that continue the request's tokens, in place of earlier ones there."""
        unjudged, start = self._open[request], len(request.tokens)
        while unjudged and unjudged[-1][0] >= start:
            unjudged.pop()
        unjudged.extend(zip(count(start), drafts, kinds, chain(confidences, repeat(None))))

    def judge(self, request: Request) -> None:
        unjudged = self._open[request]
        while unjudged and unjudged[0][0] < request.length:
            position, draft, kind, confidence = unjudged.popleft()
            hit = draft == request.tokens[position]
            self._overall[kind].add(hit, OVERALL_MEMORY)
            self._own[request][kind].add(hit, SEQUENCE_MEMORY)
            if confidence is not None:
                self._by_confidence[bisect(BOUNDS, confidence)].add(hit, CONFIDENCE_MEMORY)
            if not hit:
                unjudged.clear()  # the rest continue a text that was not written

    def forget(self, request: Request) -> None:
        self.judge(request)
        del self._open[request]
        self._own.pop(request, None)
