"""What every drafter provides. A drafter can change the speed of decoding, never its text."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.core.sequence import Sequence


class Kind(NamedTuple):
    """Drafts of one kind are right about equally often, at first believed to be `prior`."""

    name: Hashable
    prior: float


@dataclass(slots=True)
class Offer:
    """What a drafter could draft next for one sequence."""

    kinds: list[Kind]  # one for each draft
    ready: list[int] = field(default_factory=list)  # those that it already knows
    setup_seconds: float = 0.0  # to be spent before the first draft


class Drafter(ABC):
    """Drafts continue `sequence.tokens`, which may itself end in drafts still in flight."""

    @abstractmethod
    def offer(self, sequence: Sequence, limit: int) -> Offer:
        """Asked at every step, so it must be next to free."""

    @abstractmethod
    def propose(self, orders: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to as many drafts as each order says, which is no more than were offered."""

    def round_seconds(self, sequences: int) -> float:
        """The time it takes to draft one more token for this many sequences."""
        return 0.0

    @abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """The sequence has lost its slot and its blocks."""

    # The rest concerns only a drafter on the last stage, which works one step behind its orders.

    def pass_over(self, sequence: Sequence) -> None:
        """Its offer was not taken."""

    def drafts_wanted(self, sequence: Sequence) -> int:
        """How many drafts the span now leaving should bring back."""
        return 0

    def receive(self, sequence: Sequence, drafts: list[int]) -> None:
        """These continue the sequence's accepted tokens."""

    def observe_rounds(self, rounds: list[tuple[int, float]]) -> None:
        """The width and the time of each round that a step spent drafting."""
