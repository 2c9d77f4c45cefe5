"""The scheduler's side of a drafter that lives on the last stage."""

import logging
from collections import deque

from outrider.core.sequence import Sequence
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
        self._orders: dict[Sequence, int] = {}
        self._at_hand: dict[Sequence, tuple[int, list[int]]] = {}  # with their position
        self._costs = CostCurve()
        self._first_drafts: deque[bool] = deque(maxlen=COLLAPSE_WINDOW)
        self._has_warned = False

    def offer(self, sequence: Sequence, limit: int) -> Offer:
        if sequence.num_drafts:  # it has yet to see the hidden states of these
            return Offer([])
        kinds = [KINDS[min(depth, len(KINDS) - 1)] for depth in range(limit)]
        return Offer(kinds, self._drafts(sequence)[:limit])

    def propose(self, orders: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        self._orders |= orders
        return {sequence: self._drafts(sequence)[:count] for sequence, count in orders.items()}

    def round_seconds(self, sequences: int) -> float:
        return self._costs.seconds(sequences)

    def pass_over(self, sequence: Sequence) -> None:
        # Gradually: the drafter that won this step may have nothing for the next.
        self._orders[sequence] = max(0, self.drafts_wanted(sequence) - 1)

    def drafts_wanted(self, sequence: Sequence) -> int:
        # A bad head is soon left idle, but not before there is enough evidence to warn of it.
        return max(
            self._orders.get(sequence, self._first_order), len(self._first_drafts) < COLLAPSE_WINDOW
        )

    def receive(self, sequence: Sequence, drafts: list[int]) -> None:
        position, earlier = self._at_hand.get(sequence, (0, []))
        if earlier and position < sequence.length:
            self._watch(earlier[0] == sequence.tokens[position])
        self._at_hand[sequence] = (sequence.length, drafts)

    def observe_rounds(self, rounds: list[tuple[int, float]]) -> None:
        for width, seconds in rounds:
            self._costs.observe(width, seconds)

    def forget(self, sequence: Sequence) -> None:
        self._orders.pop(sequence, None)
        self._at_hand.pop(sequence, None)

    def _drafts(self, sequence: Sequence) -> list[int]:
        position, drafts = self._at_hand.get(sequence, (0, []))
        return drafts if position == len(sequence.tokens) else []

    def _watch(self, hit: bool) -> None:
        """A wrong head changes no text, so this is the only sign that there is of one."""
        self._first_drafts.append(hit)
        hits, full = sum(self._first_drafts), len(self._first_drafts) == COLLAPSE_WINDOW
        if full and hits < COLLAPSE_RATE * COLLAPSE_WINDOW and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "acceptance has collapsed: %d of the head's last %d first drafts were right. "
                "Check that it was trained for this very model, and which layers it taps",
                hits,
                COLLAPSE_WINDOW,
            )
