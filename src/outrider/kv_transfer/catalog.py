"""What a store holds of a prompt, and which pieces to move to or from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, takewhile

import msgspec

from outrider.core.spans import Pages, Run
from outrider.kv_transfer.entries import pages_key, pointer_key, rings_key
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
    snapshots: set[int] = field(default_factory=set)  # of rings, by the blocks before them

    def cut(self, blocks: int) -> "Found":
        return Found(self.runs[:blocks], {count for count in self.snapshots if count <= blocks})


@dataclass
class Catalog:
    """The entries of one model: the target, or its drafter. A part is one rank's share of a
    layer, and a run or a snapshot is there when every part of it is."""

    number: int  # by which pieces name it
    model: bytes
    block_size: int
    paged_parts: list[str]
    ring_parts: list[str]
    lookahead: int = 0  # tokens after a block that its rows depend on

    def find(self, store: Store, keys: list[bytes]) -> Found:
        """A job for the store."""
        runs = list(self._follow_pointers(store, keys))
        distinct = list(dict.fromkeys(runs))
        entries = [
            [pages_key(self.model, part, run.first, run.key) for part in self.paged_parts]
            for run in distinct
        ]
        complete = dict(zip(distinct, _have_all(store, entries)))
        found = Found(list(takewhile(complete.__getitem__, runs)))
        if self.ring_parts:
            counts = list(range(1, len(found.runs) + 1))
            for parts in (self.ring_parts[:1], self.ring_parts[1:]):  # one rules out nearly all
                entries = [[rings_key(self.model, p, keys[n - 1]) for p in parts] for n in counts]
                counts = [n for n, is_there in zip(counts, _have_all(store, entries)) if is_there]
            found.snapshots = set(counts)
        return found

    def loads(self, found: Found, table: list[int], start: int, stop: int) -> Iterator[Pages]:
        for run, same in groupby(found.runs[start:stop]):
            end = start + len(list(same))
            yield Pages(self.number, run, start, table[start:end])
            start = end

    def saves(self, keys: list[bytes], table: list[int], start: int, stop: int) -> Iterator[Pages]:
        most = max(1, RUN_TOKENS // self.block_size)
        for first in range(start, stop, most):
            end = min(first + most, stop)
            run = Run(first, end, keys[end - 1])
            yield Pages(self.number, run, first, table[first:end], keys[first:end])

    @property
    def overhead_per_run(self) -> int:
        return ENTRY_OVERHEAD * len(self.paged_parts)

    @property
    def overhead_per_token(self) -> float:
        """Of pointers, and of runs, which are half full at worst."""
        return ENTRY_OVERHEAD / self.block_size + self.overhead_per_run / (RUN_TOKENS / 2)

    def _follow_pointers(self, store: Store, keys: list[bytes]) -> Iterator[Run]:
        for first in range(0, len(keys), POINTERS_AT_ONCE):
            some = keys[first : first + POINTERS_AT_ONCE]
            for pointer in store.read([pointer_key(self.model, key) for key in some]):
                if pointer is None:
                    return
                yield _decode_run(pointer)


def _have_all(store: Store, groups: list[list[str]]) -> list[bool]:
    keys = [key for group in groups for key in group]
    is_there = dict(zip(keys, store.connector.has(keys) if keys else [], strict=True))
    return [all(is_there[key] for key in group) for group in groups]
