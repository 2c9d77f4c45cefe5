"""What a layer says that it must remember. Memory is sized from these alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from outrider.core.batch import Capacity
from outrider.ops import regions
from outrider.ops.base import SCALE_DTYPE, Backend, Cache
from outrider.ops.regions import Bytes, Indices, Region
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.sparse import SCALE_GROUP, Rows, SparseBackend


class Storage(NamedTuple):
    """How caches are kept."""

    dtype: torch.dtype
    block_size: int
    ring_slack: int  # rows for the drafts that a request can have in flight
    alignment: int = 1  # rows are padded to a multiple of this

    def row_bytes(
        self, width: int, dtype: torch.dtype | None = None, group: int = SCALE_GROUP
    ) -> int:
        """In int8, each `group` of columns has a scale."""
        dtype = dtype or self.dtype
        scales = -(-width // group) if dtype == torch.int8 else 0
        return (width + -width % self.alignment) * dtype.itemsize + scales * SCALE_DTYPE.itemsize


class Declaration:
    def bytes_per_token(self, storage: Storage) -> float:
        return 0

    def bytes_per_slot(self, storage: Storage) -> int:
        return 0


class Paged(Declaration, ABC):
    """A block's bytes fit any other block, given the same backend, dtype, block size and shard."""

    shard: Shard = WHOLE  # sizes and contents are this share's alone

    @abstractmethod
    def bytes_per_block(self, storage: Storage) -> int: ...

    def bytes_per_token(self, storage: Storage) -> float:
        return self.bytes_per_block(storage) / storage.block_size

    def read_blocks(self, blocks: Sequence[int]) -> Bytes:
        """A copy of each block, as a row of `bytes_per_block`."""
        return regions.read(self._locate(np.array(blocks, np.int64)))

    def write_blocks(self, blocks: Sequence[int], contents: Bytes) -> None:
        regions.write(self._locate(np.array(blocks, np.int64)), contents)

    def populate_blocks(self, blocks: Sequence[int]) -> None:
        for region in self._locate(np.array(blocks, np.int64)):
            region.populate()

    @abstractmethod
    def _locate(self, blocks: Indices) -> list[Region]: ...


@dataclass(eq=False)
class PagedCache(Paged):
    """A key and a value for each token and head, kept for as long as the request lives."""

    heads: int
    head_size: int
    storage: Cache = None

    def bytes_per_block(self, storage: Storage) -> int:
        head = storage.row_bytes(self.head_size, group=self.head_size)
        return storage.block_size // self.shard.size * 2 * self.heads * head

    def allocate(self, ops: Backend, capacity: Capacity, storage: Storage) -> None:
        self._ops, self._kv_slots = ops, capacity.block_size // self.shard.size
        kv_slots = capacity.blocks * self._kv_slots
        self.storage = ops.allocate_cache(kv_slots, self.heads, self.head_size, storage.dtype)

    def _locate(self, blocks: Indices) -> list[Region]:
        return self._ops.locate_blocks(self.storage, blocks, self._kv_slots)


@dataclass(eq=False)
class PagedRows(Paged):
    """A row that all heads share for every `ratio` tokens, kept as long as the request lives."""

    width: int
    ratio: int = 1
    indexes: bool = False  # an indexer's keys, all of which every rank must see

    def bytes_per_block(self, storage: Storage) -> int:
        return self._per_block(storage) * storage.row_bytes(self.width)

    def allocate(self, ops: SparseBackend, capacity: Capacity, storage: Storage) -> None:
        self._rows = self._per_block(storage)
        count = capacity.blocks * self._rows
        self.storage: Rows = ops.allocate_rows(
            count, storage.dtype, self.width, self.ratio, 0, 0, self.shard
        )

    def _locate(self, blocks: Indices) -> list[Region]:
        return regions.whole_blocks(self.storage.tensors, blocks, self._rows)

    def _per_block(self, storage: Storage) -> int:
        return -(-storage.block_size // self.ratio) // self.shard.size


@dataclass(eq=False)
class Ring(Declaration):
    """A row for each of a request's last `live` tokens. The slack keeps a rejected draft from
    overwriting a row that is still needed, so rolling back copies nothing."""

    width: int
    live: int
    dtype: torch.dtype | None = None

    def bytes_per_slot(self, storage: Storage) -> int:
        return (self.live + storage.ring_slack) * storage.row_bytes(self.width, self.dtype)

    def allocate(self, ops: SparseBackend, capacity: Capacity, storage: Storage) -> None:
        ring, dtype = self.live + storage.ring_slack, self.dtype or storage.dtype
        fresh = (capacity.slots + capacity.snapshots) * ring
        count = fresh + capacity.tokens
        self.storage: Rows = ops.allocate_rows(count, dtype, self.width, 1, ring, fresh)

    def live_bytes(self, storage: Storage) -> int:
        return self.live * storage.row_bytes(self.width, self.dtype)

    def read_live(self, slot: int, position: int) -> Bytes:
        """The `live_bytes` that a span from `position` on needs, whatever the slack: the rows
        before it, oldest first, after zeros where there are too few."""
        rows = regions.read(self._locate(slot, position))
        return np.pad(rows, ((self.live - len(rows), 0), (0, 0))).reshape(-1)

    def write_live(self, slot: int, position: int, contents: Bytes) -> None:
        rows = contents.reshape(self.live, -1)[max(0, self.live - position) :]
        regions.write(self._locate(slot, position), rows)

    def _locate(self, slot: int, position: int) -> list[Region]:
        ring = self.storage.ring
        rows = slot * ring + np.arange(max(0, position - self.live), position) % ring
        return [Region(tensor, (rows,)) for tensor in self.storage.tensors]


AnyCache = PagedCache | PagedRows | Ring
