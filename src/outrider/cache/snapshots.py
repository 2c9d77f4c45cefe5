"""Copies of a request's state at block boundaries. A model with state can resume only from one."""

from collections import Counter, OrderedDict

# Besides its last block boundary, a prompt can be resumed from every multiple of about this.
SNAPSHOT_INTERVAL = 2048


class SnapshotPool:
    """A snapshot sits in a spare slot. It counts as taken as soon as a span is told to
    take it, since any step that restores it passes each stage later."""

    def __init__(self, places: range) -> None:
        self._places = places
        self._place_of: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._pins: Counter[int] = Counter()

    def __contains__(self, key: bytes) -> bool:
        return key in self._place_of

    def pin(self, key: bytes) -> int:
        self._place_of.move_to_end(key)
        self._pins[self._place_of[key]] += 1
        return self._place_of[key]

    def unpin(self, place: int) -> None:
        self._pins[place] -= 1

    def claim(self, key: bytes) -> int | None:
        """A place for a new snapshot; None if there is one for this key already, or no room."""
        if key in self._place_of:
            return None
        if unused := set(self._places).difference(self._place_of.values(), +self._pins):
            self._place_of[key] = min(unused)
        elif oldest := next((k for k, at in self._place_of.items() if not self._pins[at]), None):
            self._place_of[key] = self._place_of.pop(oldest)
        return self._place_of.get(key)

    def clear(self) -> None:
        self._place_of.clear()
