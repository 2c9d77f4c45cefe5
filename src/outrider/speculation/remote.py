"""The scheduler's side of a drafter that lives on the last stage."""

import logging
from collections import deque
from typing import NamedTuple

from outrider.core.request import Request
from outrider.speculation.costs import CostCurve
from outrider.speculation.drafter import Drafter, Kind, Offer

logger = logging.getLogger("outrider")

# A head is less sure the further it is from the target's own hidden states.
KINDS = [Kind(("head", depth), prior) for depth, prior in enumerate((0.6, 0.5, 0.5))]
# Ordered beyond the usual number, for the times when it is sure
EXTRA_DRAFTS = 2

# A sound head gets well over a third of its first drafts right.
COLLAPSE_WINDOW, COLLAPSE_RATE = 48, 0.08


class Drafted(NamedTuple):
    position: int
    tokens: list[int]
    confidences: list[float]


NOTHING = Drafted(0, [], [])


class RemoteDrafter(Drafter):
    """Drafts come back with the result of the step that made them. So a step is given the drafts
    at hand, and an order for those that it is to make."""

    runs_ahead = False

    def __init__(self, first_order: int, most: int) -> None:
        self._first_order, self._most, self._extra = first_order, most, 0
        self._orders: dict[Request, int] = {}
        self._at_hand: dict[Request, Drafted] = {}
        self._costs = CostCurve(), CostCurve()  # of a first round, and of a later one
        self._first_drafts: deque[bool] = deque(maxlen=COLLAPSE_WINDOW)
        self._has_warned = False

    def offer(self, request: Request, limit: int) -> Offer:
        if request.num_drafts:  # it has yet to see the hidden states of these
            return Offer([])
        kinds = [KINDS[min(depth, len(KINDS) - 1)] for depth in range(min(limit, self._most))]
        drafted = self._drafted(request)
        return Offer(kinds, drafted.tokens[:limit], confidences=drafted.confidences[:limit])

    def propose(self, orders: dict[Request, int]) -> dict[Request, list[int]]:
        return {request: self._drafted(request).tokens[:count] for request, count in orders.items()}

    def round_seconds(self, requests: int, depth: int = 0) -> float:
        first, later = self._costs
        return (later.seconds(requests) if depth else 0.0) or first.seconds(requests)

    def expect(self, request: Request, count: int) -> None:
        # It stops gradually: the drafter that won this step may have nothing for the next.
        self._orders[request] = count or max(0, self._orders.get(request, self._first_order) - 1)

    def drafts_wanted(self, request: Request) -> int:
        # A bad head is soon left idle, but not before there is enough evidence to warn of it.
        order = self._orders.get(request, self._first_order)
        is_on_trial = len(self._first_drafts) < COLLAPSE_WINDOW
        return min(order + self._extra if order else int(is_on_trial), self._most)

    def receive(self, request: Request, drafts: list[int], confidences: list[float]) -> None:
        earlier = self._at_hand.get(request, NOTHING)
        if earlier.tokens and earlier.position < request.length:
            self._watch(earlier.tokens[0] == request.tokens[earlier.position])
        self._at_hand[request] = Drafted(request.length, drafts, confidences)
        if confidences:
            self._extra = EXTRA_DRAFTS

    def observe_rounds(self, rounds: list[tuple[int, float]]) -> None:
        for depth, (width, seconds) in enumerate(rounds):
            self._costs[depth > 0].observe(width, seconds)

    def forget(self, request: Request) -> None:
        self._orders.pop(request, None)
        self._at_hand.pop(request, None)

    def _drafted(self, request: Request) -> Drafted:
        drafted = self._at_hand.get(request, NOTHING)
        return drafted if drafted.position == len(request.tokens) else NOTHING

    def _watch(self, hit: bool) -> None:
        """A wrong head changes no text, so this is the only sign that there is of one."""
        self._first_drafts.append(hit)
        hits, full = sum(self._first_drafts), len(self._first_drafts) == COLLAPSE_WINDOW
        if full and hits < COLLAPSE_RATE * COLLAPSE_WINDOW and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "acceptance has collapsed: %d of the head's last %d first drafts were right. "
                "Check that it was trained for this very model, and which layers it reads",
                hits,
                COLLAPSE_WINDOW,
            )
