"""What a store holds of a prompt, and which pieces to move to or from it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, takewhile

import msgspec

from outrider.core.batch import Capacity
from outrider.core.spans import CacheGroup, Piece, Run
from outrider.kv_transfer.entries import entry_key, pointer_key
from outrider.kv_transfer.store import Store

# An entry holds one layer's rows for up to this many tokens. With an entry for each block, the
# calls to the store would take longer than the bytes.
RUN_TOKENS = 512
POINTERS_AT_ONCE = 256
ENTRY_OVERHEAD = 4096  # its header, and its rounding to a file system's block

_decode_run = msgspec.msgpack.Decoder(Run).decode


@dataclass
class Found:
    runs: list[Run] = field(default_factory=list)  # the one that holds each leading block
    stops: set[int] = field(default_factory=set)  # after so many blocks, a request can resume

    def cut(self, blocks: int) -> "Found":
        return Found(self.runs[:blocks], {stop for stop in self.stops if stop <= blocks})


@dataclass
class Catalog:
    """The entries of one model: the target, or its drafter. A part is one rank's shard of a
    layer, and a run or a snapshot is there when every part of it is."""

    number: int  # by which pieces name it
    model: bytes
    capacity: Capacity
    parts: dict[CacheGroup, list[str]]  # of the groups that it has
    lookahead: int = 0  # tokens after a block that its rows depend on

    def find(self, store: Store, keys: list[bytes]) -> Found:
        """A job for the store."""
        runs = list(self._follow_pointers(store, keys))
        runs = list(takewhile(self._complete(store, "paged", runs).__contains__, runs))
        stops = set(range(1, len(runs) + 1))
        if "window" in self.parts:
            complete = self._complete(store, "window", runs)
            stops = self.capacity.window_stops(run in complete for run in runs)
        if "state" in self.parts:
            snapshots = {Run(stop - 1, stop, keys[stop - 1]) for stop in stops}
            for parts in (slice(1), slice(1, None)):  # the first rules out nearly all
                snapshots = self._complete(store, "state", snapshots, parts)
            stops = {run.stop for run in snapshots}
        return Found(runs, stops)

    def loads(
        self, found: Found, group: CacheGroup, table: list[int], start: int, stop: int
    ) -> Iterator[Piece]:
        for run, same in groupby(found.runs[start:stop]):
            end = start + len(list(same))
            yield Piece(self.number, group, run, start, table[start:end])
            start = end

    def saves(self, keys: list[bytes], table: list[int], start: int, stop: int) -> Iterator[Piece]:
        most = max(1, RUN_TOKENS // self.capacity.block_size)
        for first in range(start, stop, most):
            end = min(first + most, stop)
            run = Run(first, end, keys[end - 1])
            yield Piece(self.number, "paged", run, first, table[first:end], keys[first:end])

    def snapshot(self, keys: list[bytes], stop: int, slot: int) -> Piece:
        return Piece(self.number, "state", Run(stop - 1, stop, keys[stop - 1]), stop - 1, [slot])

    def overhead(self, *groups: CacheGroup) -> int:
        """Of one run or snapshot."""
        return ENTRY_OVERHEAD * sum(len(self.parts.get(group, ())) for group in groups)

    @property
    def overhead_per_token(self) -> float:
        """Of pointers, and of runs."""
        per_run = self.overhead("paged", "window")
        return ENTRY_OVERHEAD / self.capacity.block_size + per_run / self.shortest_run

    @property
    def shortest_run(self) -> int:
        """In tokens, short of a prompt's end. Long runs are the quickest to load, but window
        blocks have to be saved before they are freed."""
        return min(RUN_TOKENS // 2, self.capacity.window or RUN_TOKENS)

    def _complete(
        self, store: Store, group: CacheGroup, runs: Iterable[Run], parts: slice = slice(None)
    ) -> set[Run]:
        names = self.parts.get(group, [])[parts]
        entries = {run: [entry_key(self.model, n, group, run) for n in names] for run in runs}
        keys = [key for own in entries.values() for key in own]
        is_there = dict(zip(keys, store.connector.has(keys) if keys else [], strict=True))
        return {run for run, own in entries.items() if all(is_there[key] for key in own)}

    def _follow_pointers(self, store: Store, keys: list[bytes]) -> Iterator[Run]:
        for first in range(0, len(keys), POINTERS_AT_ONCE):
            some = keys[first : first + POINTERS_AT_ONCE]
            for pointer in store.read([pointer_key(self.model, key) for key in some]):
                if pointer is None:
                    return
                yield _decode_run(pointer)
