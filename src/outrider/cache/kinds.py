"""What every kind of cache provides. Nothing outside this package asks which kind a cache is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import torch

from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity
from outrider.core.spans import CacheGroup
from outrider.ops.interface import Ops
from outrider.ops.regions import Bytes
from outrider.ops.types import SCALE_DTYPE, SCALE_GROUP

FAST_BLOCK = 16  # the CPU's kernels read keys in tiles of this many, and gather smaller blocks


class CacheFormat(NamedTuple):
    dtype: torch.dtype
    block_size: int
    ring_slack: int  # rows for the drafts that a request can have in flight
    alignment: int = 1  # rows are padded to a multiple of this

    @classmethod
    def of(cls, options: EngineOptions, auto: torch.dtype, alignment: int = 1) -> "CacheFormat":
        dtype = auto if options.kv_cache_dtype == "auto" else getattr(torch, options.kv_cache_dtype)
        speculation = options.speculation()
        # A span of drafts for each stage, and a head's own drafts beyond those.
        span = speculation.num_speculative_tokens + 1 if speculation else 0
        return cls(dtype, options.tokens_per_block, (options.num_stages + 1) * span, alignment)

    def row_bytes(
        self, width: int, dtype: torch.dtype | None = None, group: int = SCALE_GROUP
    ) -> int:
        """In int8, each `group` of columns has a scale."""
        dtype = dtype or self.dtype
        scales = -(-width // group) if dtype == torch.int8 else 0
        return (width + -width % self.alignment) * dtype.itemsize + scales * SCALE_DTYPE.itemsize


class Footprint(NamedTuple):
    """In bytes."""

    per_token: float = 0
    per_window_token: float = 0  # for as long as the token is in the sliding window
    per_slot: int = 0

    @classmethod
    def total(cls, footprints: Iterable["Footprint"]) -> "Footprint":
        return cls(*map(sum, zip(*footprints)))


class Cache(ABC):
    """What one layer remembers. It is declared with the layer, and allocated once all are sized.

    Its contents are in *places*: blocks, or slots for the group "state". What `read` gives of one
    place fits any other, given the same backend, format and shard.
    """

    group: ClassVar[CacheGroup]
    window = 0  # in the group "window": how many positions it needs
    tokens_per_row = 1
    block_multiple = 1  # the block size must be a multiple of this
    traffic = 0  # bytes that a decode step moves, whatever the context

    @abstractmethod
    def footprint(self, form: CacheFormat) -> Footprint: ...

    def scratch_bytes(self, form: CacheFormat) -> int:
        """For each token of the largest step."""
        return 0

    @abstractmethod
    def allocate(self, ops: Ops, capacity: Capacity, form: CacheFormat) -> None: ...

    @abstractmethod
    def copy_slot(self, source: int, target: int) -> None:
        """Takes or restores a snapshot of whatever it keeps outside blocks."""

    @abstractmethod
    def place_bytes(self, form: CacheFormat) -> int:
        """What `read` gives for one place."""

    @abstractmethod
    def read(self, places: Sequence[int], position: int) -> Bytes:
        """A row of bytes for each place. A slot's is what a span from `position` on needs."""

    @abstractmethod
    def write(self, places: Sequence[int], position: int, contents: Bytes) -> None: ...

    def populate(self, places: Sequence[int]) -> None:
        """A hint that they are about to be written for the first time."""


def choose_block_size(caches: Sequence[Cache], options: EngineOptions) -> int:
    """Unless one is given: the smallest that suits every cache, wastes no row, and is fast."""
    size, given = options.decode_context_parallel_size, options.block_size
    multiple = math.lcm(*(cache.block_multiple for cache in caches))
    if given is None:
        return math.lcm(multiple, FAST_BLOCK * size, *(cache.tokens_per_row for cache in caches))
    if given % multiple:
        raise ValueError(
            f"block_size {given} does not divide among decode_context_parallel_size {size} ranks "
            f"with cp_kv_cache_interleave_size {options.cp_kv_cache_interleave_size}; leave it "
            f"unset, or use {multiple}, {2 * multiple}, {3 * multiple} or another multiple of "
            f"{multiple}"
        )
    return given
