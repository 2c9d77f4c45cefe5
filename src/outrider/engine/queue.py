"""The requests that wait for a slot, and whose turn it is."""

from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import count

from outrider.core.request import Request

LOOK_AHEAD = 16  # groups


class Queue:
    """The best priority goes first, then the group with the fewest running, and then the oldest."""

    def __init__(self) -> None:
        self._groups: dict[object, deque[Request]] = {}
        self._places: dict[object, tuple[int, int]] = {}  # priority, and then arrival
        self._order: list[object] = []
        self._arrivals, self._length = count(1), 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        return (request for group in self._order for request in self._groups[group])

    def add(self, request: Request, at_front: bool = False) -> None:
        if (group := request.group) not in self._groups:
            self._groups[group] = deque()
            self._places[group] = request.priority, next(self._arrivals) * (-1 if at_front else 1)
            insort(self._order, group, key=self._places.__getitem__)
        self._groups[group].insert(0 if at_front else len(self._groups[group]), request)
        self._length += 1

    def remove(self, request: Request) -> None:
        self._groups[group := request.group].remove(request)
        self._length -= 1
        if not self._groups[group]:
            del self._order[
                bisect_left(self._order, self._places[group], key=self._places.__getitem__)
            ]
            del self._groups[group], self._places[group]

    def candidates(self, running: Iterable[Request]) -> list[Request]:
        """The next request of each of the first few groups, in their turn."""
        if not self._order:
            return []
        shares = Counter(each.group for each in running)
        heads = [self._groups[group][0] for group in self._order[: LOOK_AHEAD + len(shares)]]
        return sorted(heads, key=lambda each: (each.priority, shares[each.group]))[:LOOK_AHEAD]
