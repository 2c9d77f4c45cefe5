"""Decides who drafts and how much."""

from abc import ABC, abstractmethod

from outrider.core.request import Request
from outrider.speculation.drafter import Drafter

Drafts = dict[Request, list[int]]


class Speculator(ABC):
    drafter: Drafter  # the one that the user asked for
    yields_to_prompts = True  # its drafts take only the rows that prompt chunks leave

    @abstractmethod
    def draft(self, limits: dict[Request, int], rows: int) -> Drafts:
        """Drafts, within each limit, to add to a step that already has `rows` rows."""

    @abstractmethod
    def draft_ahead(self, limits: dict[Request, int], oldest_rows: int, age: float) -> Drafts:
        """Drafts for a step of their own, since the requests' last tokens are in flight already.
        The next result to come is of a step of `oldest_rows` rows that left `age` seconds ago."""

    def observe(self, rows: int, seconds: float, first_stage_seconds: float) -> None:
        """A step of this size took this long to come back."""

    @abstractmethod
    def forget(self, request: Request) -> None: ...


class FixedSpeculator(Speculator):
    """Always takes all that the drafter has."""

    yields_to_prompts = False

    def __init__(self, drafter: Drafter, ahead: Drafter | None = None) -> None:
        """`ahead` stands in for a drafter that cannot draft beyond a step in flight."""
        self.drafter, self._ahead = drafter, ahead or drafter

    def draft(self, limits: dict[Request, int], rows: int) -> Drafts:
        return _take_all(self.drafter, limits)

    def draft_ahead(self, limits: dict[Request, int], oldest_rows: int, age: float) -> Drafts:
        return _take_all(self._ahead, limits)

    def forget(self, request: Request) -> None:
        for drafter in {self.drafter, self._ahead}:
            drafter.forget(request)


def _take_all(drafter: Drafter, limits: dict[Request, int]) -> Drafts:
    offered = {each: len(drafter.offer(each, limit).kinds) for each, limit in limits.items()}
    return drafter.propose({each: count for each, count in offered.items() if count})
