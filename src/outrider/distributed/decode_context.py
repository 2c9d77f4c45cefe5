"""Decode context parallelism: ranks run the same spans, and each keeps a share of every block.

Each attends to the rows that it holds, and the results are merged by their log-sum-exp. Rings and
an indexer's keys stay whole on every rank, so that all ranks select the same entries.
"""

import math
from typing import Any

from torch import Tensor

from outrider.cache.kinds import AnyCache, PagedCache, PagedRows
from outrider.core.batch import Batch
from outrider.distributed.group import Group
from outrider.ops.base import Cache, Norm, Partial
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.sparse import Rows
from outrider.ops.threads import torch_on_one_thread

FAST_BLOCK = 16  # the CPU's kernels read keys in tiles of this many, and gather smaller blocks


def shard_caches(caches: list[AnyCache], rank: int, size: int, interleave: int) -> None:
    for cache in _shardable(caches):
        cache.shard = Shard(rank, size, _run(cache, interleave)) if size > 1 else WHOLE


def choose_block_size(caches: list[AnyCache], size: int, interleave: int, given: int | None) -> int:
    """`given`, if it has the same number of rows for each of `size` ranks. Without one, the
    smallest that does, wastes no row, and is fast."""
    rounds = (size * _run(cache, interleave) * _ratio(cache) for cache in _shardable(caches))
    multiple = math.lcm(*rounds) if size > 1 else 1
    if given is None:
        return math.lcm(multiple, FAST_BLOCK * size, *map(_ratio, caches))
    if given % multiple:
        raise ValueError(
            f"block_size {given} does not divide among decode_context_parallel_size {size} ranks "
            f"with cp_kv_cache_interleave_size {interleave}; leave it unset, or use "
            f"{multiple}, {2 * multiple}, {3 * multiple} or another multiple of {multiple}"
        )
    return given


def _shardable(caches: list[AnyCache]) -> list[PagedCache | PagedRows]:
    return [
        cache
        for cache in caches
        if isinstance(cache, PagedCache) or (isinstance(cache, PagedRows) and not cache.indexes)
    ]


def _ratio(cache: AnyCache) -> int:
    return cache.ratio if isinstance(cache, PagedRows) else 1


def _run(cache: AnyCache, interleave: int) -> int:
    """Rows, for so many tokens. An entry that sums up several is never split."""
    return -(-interleave // _ratio(cache))


class DecodeContextOps:
    """A backend's ops, with attention over sharded caches completed across the group."""

    def __init__(self, ops: Any, group: Group, caches: list[AnyCache]) -> None:
        self._ops, self._group = ops, group
        self._caches = [cache for cache in caches if isinstance(cache, PagedCache)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: Cache,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        arguments = (qkv, rotations, cache, batch, query_norm, key_norm)
        return self._ops.rotate_and_store(*arguments, self._shard_of(cache))

    def attend(
        self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        if (shard := self._shard_of(cache)) == WHOLE:
            return self._ops.attend(queries, cache, batch, scale, window)
        return self._completed(self._ops.attend_shard(queries, cache, batch, scale, window, shard))

    def attend_rows(
        self,
        queries: Tensor,
        batch: Batch,
        scale: float,
        value_width: int,
        *,
        recent: Rows | None = None,
        window: int = 0,
        entries: Rows | None = None,
        selected: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        arguments = (queries, batch, scale, value_width)
        if entries is None or entries.shard == WHOLE:
            return self._ops.attend_rows(
                *arguments,
                recent=recent,
                window=window,
                entries=entries,
                selected=selected,
                sinks=sinks,
            )
        if entries.shard.rank:  # every rank has these, and they must count once
            recent = sinks = None
        seen = (recent, window, entries, selected, sinks)
        return self._completed(self._ops.attend_rows_shard(*arguments, *seen))

    def _shard_of(self, storage: Cache) -> Shard:
        return next((cache.shard for cache in self._caches if cache.storage is storage), WHOLE)

    def _completed(self, partial: Partial) -> Tensor:
        self._ops.host(self._merge, *partial)
        return partial.mixed

    @torch_on_one_thread()
    def _merge(self, mixed: Tensor, log_mass: Tensor) -> None:
        """Two collectives, so that the large tensor is summed and never gathered."""
        # Along any axis but the last, softmax rounds a row by where in the batch it stands.
        share = self._group.all_gather(log_mass).movedim(0, -1).softmax(-1)[..., self._group.rank]
        mixed.unflatten(1, (share.shape[1], -1)).mul_(share[..., None])
        self._group.all_reduce(mixed)
