"""What every drafter provides. A drafter can change the speed of decoding, never its text."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.core.request import Request


class Kind(NamedTuple):
    """Drafts of one kind are right about equally often. `prior` is that rate, until measured."""

    name: Hashable
    prior: float


@dataclass(slots=True)
class Offer:
    """What a drafter could propose next for one request."""

    kinds: list[Kind]  # one for each draft
    ready: list[int] = field(default_factory=list)  # those that it already knows
    setup_seconds: float = 0.0  # to be spent before the first draft
    confidences: list[float] = field(default_factory=list)  # its own odds for each that is ready


class Drafter(ABC):
    """Drafts continue `request.tokens`, which may itself end in drafts still in flight."""

    extends = False  # it can be asked for one draft at a time
    runs_ahead = True  # it can draft beyond a step in flight

    @abstractmethod
    def offer(self, request: Request, limit: int) -> Offer:
        """Asked at every step, so it must be next to free."""

    @abstractmethod
    def propose(self, orders: dict[Request, int]) -> dict[Request, list[int]]:
        """Up to as many drafts as each order says, which is no more than were offered."""

    def round_seconds(self, requests: int, depth: int = 0) -> float:
        """The time it takes to draft one more token for this many requests, after `depth`."""
        return 0.0

    def extend(self, requests: list[Request]) -> None:
        """If it `extends`: makes one more draft ready for each, and commits to none."""

    @abstractmethod
    def forget(self, request: Request) -> None:
        """The request has lost its slot and its blocks."""

    # The rest concerns only a drafter on the last stage, which works one step behind its orders.

    def expect(self, request: Request, count: int) -> None:
        """At its usual odds, this many of its drafts are worth making."""

    def drafts_wanted(self, request: Request) -> int:
        """How many drafts the span now leaving should bring back."""
        return 0

    def receive(self, request: Request, drafts: list[int], confidences: list[float]) -> None:
        """These continue the request's accepted tokens."""

    def observe_rounds(self, rounds: list[tuple[int, float]]) -> None:
        """The width and the time of each round that a step spent drafting."""
