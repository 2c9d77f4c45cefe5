"""What a layer says that it must remember. Memory is sized from these alone."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from outrider.backends.base import Backend, Cache
from outrider.backends.sparse import Rows, SparseBackend
from outrider.batch import Capacity


class Storage(NamedTuple):
    """How caches are kept."""

    dtype: torch.dtype
    block_size: int
    ring_slack: int  # rows for the guesses that a request can have in flight
    alignment: int = 1  # rows are padded to a multiple of this

    def row_bytes(self, width: int, dtype: torch.dtype | None = None) -> int:
        return (width + -width % self.alignment) * (dtype or self.dtype).itemsize


class Declaration:
    def bytes_per_token(self, storage: Storage) -> float:
        return 0

    def bytes_per_seat(self, storage: Storage) -> int:
        return 0


@dataclass(eq=False)
class PagedCache(Declaration):
    """A key and a value for each token and head, kept for as long as the request lives."""

    heads: int
    head_size: int
    storage: Cache = None

    def bytes_per_token(self, storage: Storage) -> float:
        return 2 * self.heads * storage.row_bytes(self.head_size)

    def allocate(self, ops: Backend, capacity: Capacity, storage: Storage) -> None:
        slots = capacity.blocks * capacity.block_size
        self.storage = ops.allocate_cache(slots, self.heads, self.head_size, storage.dtype)


@dataclass(eq=False)
class PagedRows(Declaration):
    """A row that all heads share for every `ratio` tokens, kept as long as the request lives."""

    width: int
    ratio: int = 1

    def bytes_per_token(self, storage: Storage) -> float:
        return self._per_block(storage) * storage.row_bytes(self.width) / storage.block_size

    def allocate(self, ops: SparseBackend, capacity: Capacity, storage: Storage) -> None:
        count = capacity.blocks * self._per_block(storage)
        self.storage: Rows = ops.allocate_rows(count, storage.dtype, self.width, self.ratio, 0, 0)

    def _per_block(self, storage: Storage) -> int:
        return -(-storage.block_size // self.ratio)


@dataclass(eq=False)
class Ring(Declaration):
    """A row for each of a request's last `live` tokens. The slack keeps a rejected guess from
    overwriting a row that is still needed, so rolling back copies nothing."""

    width: int
    live: int
    dtype: torch.dtype | None = None

    def bytes_per_seat(self, storage: Storage) -> int:
        return (self.live + storage.ring_slack) * storage.row_bytes(self.width, self.dtype)

    def allocate(self, ops: SparseBackend, capacity: Capacity, storage: Storage) -> None:
        ring, dtype = self.live + storage.ring_slack, self.dtype or storage.dtype
        fresh = (capacity.seats + capacity.snapshots) * ring
        count = fresh + capacity.tokens
        self.storage: Rows = ops.allocate_rows(count, dtype, self.width, 1, ring, fresh)


AnyCache = PagedCache | PagedRows | Ring
