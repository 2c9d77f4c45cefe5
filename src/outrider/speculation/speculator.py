"""Decides who drafts and how much."""

from abc import ABC, abstractmethod

from outrider.sequence import Sequence
from outrider.speculation.drafter import Drafter


class Speculator(ABC):
    """All that the scheduler knows of speculation."""

    drafter: Drafter  # the one that the user asked for
    yields_to_prompts = True  # its guesses take only the rows that prompt chunks leave

    @abstractmethod
    def guess(self, limits: dict[Sequence, int], rows: int) -> dict[Sequence, list[int]]:
        """Guesses, within each limit, to add to a step that already has `rows` rows.

        With no rows, the step would run ahead: the sequences' last tokens are already in flight.
        """

    def observe(self, rows: int, seconds: float) -> None:
        """A step of this size took this long."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...


class FixedSpeculator(Speculator):
    """Always takes all that the drafter has."""

    yields_to_prompts = False

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter

    def guess(self, limits: dict[Sequence, int], rows: int) -> dict[Sequence, list[int]]:
        offered = {each: len(self.drafter.offer(each, n).kinds) for each, n in limits.items()}
        return self.drafter.propose({each: count for each, count in offered.items() if count})

    def forget(self, sequence: Sequence) -> None:
        self.drafter.forget(sequence)
