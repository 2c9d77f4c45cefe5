"""Copies of a request's state at block boundaries. A model with state can resume only from one."""

from collections import Counter, OrderedDict
from typing import Literal, NamedTuple

# Where a snapshot was taken: where a prompt ends or parts from another, in a reply, or at an
# interval along a prompt.
# A chat template may end a prompt with up to this many tokens, such as the opening of a thought,
# that it leaves out when the turn has become history.
DROPPED_TOKENS = 8

Reason = Literal["prompt", "reply", "interval"]
# Losing a prompt's costs the most, so the others push out no more than these shares of a pool.
SHARES: dict[Reason, float] = {"prompt": 1, "reply": 1 / 2, "interval": 1 / 4}


class Snapshot(NamedTuple):
    place: int
    reason: Reason


class SnapshotPool:
    """A snapshot sits in a spare slot. It may be published as soon as a span is told to take it,
    since any step that restores it passes each stage later."""

    def __init__(self, places: range) -> None:
        self._places = places
        self._published: OrderedDict[bytes, Snapshot] = OrderedDict()  # least recently used first
        self._reserved: dict[int, Reason] = {}
        self._pins: Counter[int] = Counter()

    def __contains__(self, key: bytes) -> bool:
        return key in self._published

    def pin(self, key: bytes) -> int:
        self._published.move_to_end(key)
        self._pins[place := self._published[key].place] += 1
        return place

    def unpin(self, place: int) -> None:
        self._pins[place] -= 1

    def claim(self, key: bytes, reason: Reason) -> int | None:
        """A place for a new snapshot; None if there is one for this key already, or no room."""
        if known := self._published.get(key):
            self._published[key] = max(known, known._replace(reason=reason), key=_worth)
            self._published.move_to_end(key)
        elif (place := self.reserve(reason)) is not None:
            self.publish(place, key)
            return place
        return None

    def reserve(self, reason: Reason) -> int | None:
        """A place, to be published or released."""
        taken = (each.place for each in self._published.values())
        unused = set(self._places).difference(taken, self._reserved, +self._pins)
        if (place := min(unused) if unused else self._evict(reason)) is not None:
            self._reserved[place] = reason
        return place

    def publish(self, place: int, key: bytes) -> None:
        self._published.setdefault(key, Snapshot(place, self._reserved.pop(place)))

    def release(self, place: int) -> None:
        del self._reserved[place]

    def discard(self, key: bytes, reason: Reason) -> None:
        """Unless another request has since claimed it for a better reason."""
        if key in self._published and self._published[key].reason == reason:
            del self._published[key]

    def clear(self) -> None:
        self._published.clear()

    def _evict(self, reason: Reason) -> int | None:
        held = Counter([*(x.reason for x in self._published.values()), *self._reserved.values()])
        held[reason] += 1
        over = {each for each in held if held[each] > SHARES[each] * len(self._places)}
        idle = {key: x.reason for key, x in self._published.items() if not self._pins[x.place]}
        if reason in over and reason != "prompt":
            keys = [key for key in idle if idle[key] == reason]
        else:
            keys = [key for key in idle if idle[key] in over] or list(idle)
        return self._published.pop(keys[0]).place if keys else None


def _worth(snapshot: Snapshot) -> float:
    return SHARES[snapshot.reason]
