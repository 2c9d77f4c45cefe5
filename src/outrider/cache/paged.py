"""Caches in blocks.

With decode context parallelism, each rank keeps a shard of every block and attends to the rows
that it holds. The results are merged by their log-sum-exp.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from torch import Tensor

from outrider.cache.kinds import Cache, CacheFormat, Footprint
from outrider.core.batch import Batch, Capacity
from outrider.core.spans import CacheGroup
from outrider.distributed.parallel import NO_PEERS, Peers
from outrider.ops import regions
from outrider.ops.interface import Ops
from outrider.ops.regions import Bytes, Indices, Region
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.threads import torch_on_one_thread
from outrider.ops.types import Attended, Norm, RowStorage, Softmax


class Paged(Cache):
    group: ClassVar[CacheGroup] = "paged"

    def __init__(self, peers: Peers, tokens_per_row: int = 1) -> None:
        self._ranks, self.tokens_per_row, self.shard = peers.decode, tokens_per_row, WHOLE
        if self._ranks.size > 1:
            run = -(-peers.interleave // tokens_per_row)  # a row for several tokens is never split
            self.shard = Shard(self._ranks.rank, self._ranks.size, run)
            self.block_multiple = self._ranks.size * run * tokens_per_row

    def footprint(self, form: CacheFormat) -> Footprint:
        return Footprint(per_token=self.place_bytes(form) / form.block_size)

    def copy_slot(self, source: int, target: int) -> None:
        """Requests share blocks instead."""

    def read(self, places: Sequence[int], position: int) -> Bytes:
        return regions.read(self._locate(np.array(places, np.int64)))

    def write(self, places: Sequence[int], position: int, contents: Bytes) -> None:
        regions.write(self._locate(np.array(places, np.int64)), contents)

    def populate(self, places: Sequence[int]) -> None:
        for region in self._locate(np.array(places, np.int64)):
            region.populate()

    @abstractmethod
    def _locate(self, blocks: Indices) -> list[Region]: ...

    def _rows_per_block(self, block_size: int) -> int:
        return -(-block_size // self.tokens_per_row) // self.shard.size

    def _own_part(self, softmax: Softmax) -> Softmax:
        """Every rank has the sinks, and they must count once."""
        return softmax._replace(sinks=None) if self.shard.rank else softmax

    def _merged(self, ops: Ops, attended: Attended) -> Tensor:
        if attended.log_sum_exp is not None:
            ops.host(self._merge, attended.values, attended.log_sum_exp)
        return attended.values

    @torch_on_one_thread()
    def _merge(self, values: Tensor, log_sum_exp: Tensor) -> None:
        """Two collectives, so that the large tensor is summed and never gathered."""
        # Along any axis but the last, softmax rounds a row by where in the batch it stands.
        weights = self._ranks.all_gather(log_sum_exp).movedim(0, -1).softmax(-1)
        values.unflatten(1, (weights.shape[1], -1)).mul_(weights[..., self._ranks.rank, None])
        self._ranks.all_reduce(values)


class PagedKV(Paged):
    """A key and a value for each token and head, kept for as long as the request lives."""

    def __init__(self, heads: int, head_size: int, peers: Peers = NO_PEERS) -> None:
        super().__init__(peers)
        self.heads, self.head_size = heads, head_size

    def place_bytes(self, form: CacheFormat) -> int:
        head = form.row_bytes(self.head_size, group=self.head_size)
        return self._rows_per_block(form.block_size) * 2 * self.heads * head

    def allocate(self, ops: Ops, capacity: Capacity, form: CacheFormat) -> None:
        self._ops, self._rows = ops, self._rows_per_block(form.block_size)
        kv_slots = self._num_blocks(capacity) * self._rows
        self.storage = ops.allocate_kv(kv_slots, self.heads, self.head_size, form.dtype)

    def store(
        self, ops: Ops, qkv: Tensor, rotations: Tensor | None, batch: Batch, norms: Sequence[Norm]
    ) -> Tensor:
        """Returns the queries. `norms` are those of each query and key head, if there are any."""
        query_norm, key_norm = norms or (None, None)

        def run(rows: Tensor, part: Batch) -> Tensor:
            return ops.rotate_and_store(
                rows, rotations, self.storage, self._view(part), query_norm, key_norm, self.shard
            )

        if batch.gather_turns:
            # The op wants a query head for each key head, so that many travel too.
            for turn in batch.gather_turns(qkv[:, -3 * self.heads * self.head_size :]):
                if turn.own is None:
                    run(turn.rows, turn.batch)
        return run(qkv, batch)

    def attend(self, ops: Ops, queries: Tensor, batch: Batch, softmax: Softmax) -> Tensor:
        batch, softmax = self._view(batch), self._own_part(softmax)
        return self._merged(ops, ops.attend(queries, self.storage, batch, softmax, self.shard))

    def _locate(self, blocks: Indices) -> list[Region]:
        return self._ops.locate_blocks(self.storage, blocks, self._rows)

    def _num_blocks(self, capacity: Capacity) -> int:
        return capacity.blocks

    def _view(self, batch: Batch) -> Batch:
        return batch


class WindowKV(PagedKV):
    """Keys and values in blocks of their own, which are freed as they leave the window."""

    group = "window"

    def __init__(self, heads: int, head_size: int, window: int, peers: Peers = NO_PEERS) -> None:
        super().__init__(heads, head_size, peers)
        self.window = window

    def footprint(self, form: CacheFormat) -> Footprint:
        return Footprint(per_window_token=super().footprint(form).per_token)

    def _num_blocks(self, capacity: Capacity) -> int:
        return capacity.window_blocks

    def _view(self, batch: Batch) -> Batch:
        return batch.windowed


class PagedRows(Paged):
    """A row that all heads share for every `ratio` tokens, kept as long as the request lives."""

    def __init__(self, width: int, ratio: int = 1, peers: Peers = NO_PEERS) -> None:
        super().__init__(peers, ratio)
        self.width = width

    def place_bytes(self, form: CacheFormat) -> int:
        return self._rows_per_block(form.block_size) * form.row_bytes(self.width)

    def allocate(self, ops: Ops, capacity: Capacity, form: CacheFormat) -> None:
        self._rows = self._rows_per_block(form.block_size)
        count, ratio = capacity.blocks * self._rows, self.tokens_per_row
        self.storage = ops.allocate_rows(
            count, self.width, form.dtype, ratio=ratio, shard=self.shard
        )

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        for turn in batch.turns(x):
            ops.store_rows(turn.rows, self.storage, turn.batch)

    def attend(
        self,
        ops: Ops,
        queries: Tensor,
        batch: Batch,
        softmax: Softmax,
        value_width: int,
        selected: Tensor | None = None,
        recent: RowStorage | None = None,
    ) -> Tensor:
        """Every rank has the whole of a `recent` ring, so only the first attends to it."""
        softmax, recent = self._own_part(softmax), None if self.shard.rank else recent
        return self._merged(
            ops,
            ops.attend_rows(queries, batch, softmax, value_width, recent, self.storage, selected),
        )

    def _locate(self, blocks: Indices) -> list[Region]:
        return regions.whole_blocks(self.storage.tensors, blocks, self._rows)
