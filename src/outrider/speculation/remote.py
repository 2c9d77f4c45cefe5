"""The scheduler's side of a drafter that lives on the last stage."""

import logging
from collections import deque

from outrider.core.request import Request
from outrider.speculation.costs import CostCurve
from outrider.speculation.drafter import Drafter, Kind, Offer

logger = logging.getLogger("outrider")

# A head is less sure the further it is from the target's own hidden states.
KINDS = [Kind(("head", depth), prior) for depth, prior in enumerate((0.6, 0.5, 0.5))]

# A sound head gets well over a third of its first drafts right.
COLLAPSE_WINDOW, COLLAPSE_RATE = 48, 0.08


class RemoteDrafter(Drafter):
    """Drafts come back with the result of the step that made them. So an order is met from the
    drafts at hand, and sets how many the step now leaving is to make."""

    def __init__(self, first_order: int) -> None:
        self._first_order = first_order
        self._orders: dict[Request, int] = {}
        self._at_hand: dict[Request, tuple[int, list[int]]] = {}  # with their position
        self._costs = CostCurve()
        self._first_drafts: deque[bool] = deque(maxlen=COLLAPSE_WINDOW)
        self._has_warned = False

    def offer(self, request: Request, limit: int) -> Offer:
        if request.num_drafts:  # it has yet to see the hidden states of these
            return Offer([])
        kinds = [KINDS[min(depth, len(KINDS) - 1)] for depth in range(limit)]
        return Offer(kinds, self._drafts(request)[:limit])

    def propose(self, orders: dict[Request, int]) -> dict[Request, list[int]]:
        self._orders |= orders
        return {request: self._drafts(request)[:count] for request, count in orders.items()}

    def round_seconds(self, requests: int) -> float:
        return self._costs.seconds(requests)

    def pass_over(self, request: Request) -> None:
        # Gradually: the drafter that won this step may have nothing for the next.
        self._orders[request] = max(0, self.drafts_wanted(request) - 1)

    def drafts_wanted(self, request: Request) -> int:
        # A bad head is soon left idle, but not before there is enough evidence to warn of it.
        return max(
            self._orders.get(request, self._first_order), len(self._first_drafts) < COLLAPSE_WINDOW
        )

    def receive(self, request: Request, drafts: list[int]) -> None:
        position, earlier = self._at_hand.get(request, (0, []))
        if earlier and position < request.length:
            self._watch(earlier[0] == request.tokens[position])
        self._at_hand[request] = (request.length, drafts)

    def observe_rounds(self, rounds: list[tuple[int, float]]) -> None:
        for width, seconds in rounds:
            self._costs.observe(width, seconds)

    def forget(self, request: Request) -> None:
        self._orders.pop(request, None)
        self._at_hand.pop(request, None)

    def _drafts(self, request: Request) -> list[int]:
        position, drafts = self._at_hand.get(request, (0, []))
        return drafts if position == len(request.tokens) else []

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
