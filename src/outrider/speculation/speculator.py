"""Decides who drafts and how much."""

from abc import ABC, abstractmethod

from outrider.sequence import Sequence
from outrider.speculation.drafter import Drafter

Guesses = dict[Sequence, list[int]]


class Speculator(ABC):
    """All that the scheduler knows of speculation."""

    drafter: Drafter  # the one that the user asked for
    yields_to_prompts = True  # its guesses take only the rows that prompt chunks leave

    @abstractmethod
    def guess(self, limits: dict[Sequence, int], rows: int) -> Guesses:
        """Guesses, within each limit, to add to a step that already has `rows` rows."""

    @abstractmethod
    def guess_ahead(self, limits: dict[Sequence, int], oldest_rows: int, age: float) -> Guesses:
        """Guesses for a step of their own, since the sequences' last tokens are in flight already.
        The next result to come is of a step of `oldest_rows` rows that left `age` seconds ago."""

    def observe(self, rows: int, seconds: float, first_stage_seconds: float) -> None:
        """A step of this size took this long to come back."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...


class FixedSpeculator(Speculator):
    """Always takes all that the drafter has."""

    yields_to_prompts = False

    def __init__(self, drafter: Drafter, ahead: Drafter | None = None) -> None:
        """`ahead` stands in for a drafter that cannot guess beyond a step in flight."""
        self.drafter, self._ahead = drafter, ahead or drafter

    def guess(self, limits: dict[Sequence, int], rows: int) -> Guesses:
        return _take_all(self.drafter, limits)

    def guess_ahead(self, limits: dict[Sequence, int], oldest_rows: int, age: float) -> Guesses:
        return _take_all(self._ahead, limits)

    def forget(self, sequence: Sequence) -> None:
        for drafter in {self.drafter, self._ahead}:
            drafter.forget(sequence)


def _take_all(drafter: Drafter, limits: dict[Sequence, int]) -> Guesses:
    offered = {each: len(drafter.offer(each, limit).kinds) for each, limit in limits.items()}
    return drafter.propose({each: count for each, count in offered.items() if count})
