"""Holds a request back until the last stage has compiled its grammar, so that no step waits."""

from itertools import count

from outrider.core.request import Request
from outrider.sampling.grammar import COMPILED_GRAMMARS_KEPT

# So that the stage still has each when its request gets a slot
MOST_AHEAD = COMPILED_GRAMMARS_KEPT // 2


class GrammarGate:
    def __init__(self) -> None:
        self._held: dict[str, list[Request]] = {}  # by grammar, oldest first
        self._tickets: dict[str, int] = {}  # of those that have been sent
        self._numbers = count(1)
        self._ready: dict[str, list[Request]] = {}  # with the requests that were let through

    def __len__(self) -> int:
        return sum(map(len, list(self._held.values())))

    @property
    def requests(self) -> list[Request]:
        return [request for held in self._held.values() for request in held]

    def holds(self, request: Request) -> bool:
        if (grammar := request.grammar) is None or grammar in self._ready:
            return False
        self._held.setdefault(grammar, []).append(request)
        return True

    def remove(self, request: Request) -> bool:
        if request not in (held := self._held.get(grammar := request.grammar or "", [])):
            return False
        held.remove(request)
        if not held:
            del self._held[grammar]
            self._tickets.pop(grammar, None)
        return True

    def next_order(self) -> tuple[int, str] | None:
        """One at a time, so that nothing is compiled for clients that have left meanwhile."""
        if self._tickets or not self._held:
            return None
        for grammar, passed in list(self._ready.items()):
            if len(self._ready) >= MOST_AHEAD and all(
                x.admitted_at or x.finish_reason for x in passed
            ):
                del self._ready[grammar]
        if len(self._ready) >= MOST_AHEAD:
            return None
        grammar = min(self._held, key=len)
        return self._tickets.setdefault(grammar, next(self._numbers)), grammar

    def release(self, prepared: int) -> list[Request]:
        for grammar, ticket in self._tickets.items():
            if ticket <= prepared:
                del self._tickets[grammar]
                self._ready[grammar] = self._held.pop(grammar)
                return self._ready[grammar]
        return []

    def send_again(self) -> None:
        self._tickets.clear()
