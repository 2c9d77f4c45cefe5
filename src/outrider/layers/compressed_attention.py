"""DeepSeek-V4's attention: a sliding window, plus entries that each sum up several tokens.

One row is both key and value for all heads. At ratio 128 a query sees every entry; at ratio 4, an
indexer picks some.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.cache.paged import PagedRows
from outrider.cache.ring import Ring
from outrider.core.batch import Batch, Intermediates
from outrider.layers.latent_attention import SELECTED, IndexShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import Split, Stacked
from outrider.ops.interface import Ops
from outrider.ops.threads import torch_on_one_thread
from outrider.ops.types import HeadPart, Rotation, Softmax
from outrider.quant.stored import Stored

INDEXED_RATIO = 4


@dataclass
class CompressedShape:
    width: int
    heads: int
    size: int
    query_rank: int
    groups: int
    output_rank: int
    window: int
    epsilon: float
    in_blocks: bool = False  # a span sees all of itself, and a whole window before that


def _on_last_dimensions(rope: Rope, size: int, inverse: bool = False) -> Rotation:
    return Rotation(rope.table, size - rope.table.shape[1], inverse=inverse)


class Compressor:
    """Its ring keeps each token's raw state. A running sum could not be rolled back."""

    def __init__(
        self, scope: Scope, rope: Rope, shape: CompressedShape, entries: PagedRows
    ) -> None:
        size, ratio = entries.width, entries.tokens_per_row
        overlap = 2 if ratio == INDEXED_RATIO else 1
        self._rope, half = rope, overlap * size
        self._project = scope.linear(shape.width, "sensitive", wkv=half, wgate=half)
        self._position_bias = scope.table("ape", ratio, half)
        self._norm = scope.norm("norm", size, shape.epsilon)
        self._states = scope.cache(Ring(2 * half, overlap * ratio, torch.float32))
        self.entries = scope.cache(entries)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        rotation = _on_last_dimensions(self._rope, self.entries.width)
        recipe = (self._position_bias.values, self._norm.norm, rotation)
        for turn in self._states.feed(ops, self._project(ops, x), batch):
            ops.compress(self._states.storage, *recipe, self.entries.storage, turn.batch)


class EntryIndexer:
    """Every rank has all of it and of its keys, and so selects the same entries."""

    def __init__(self, scope: Scope, rope: Rope, shape: IndexShape, outer: CompressedShape) -> None:
        self._rope, self._shape = rope, shape
        self._queries = scope.linear(outer.query_rank, wq_b=shape.heads * shape.size)
        self._weights = scope.linear(outer.width, "exact", weights_proj=shape.heads)
        keys = PagedRows(shape.size, INDEXED_RATIO)
        self._compress = Compressor(scope / "compressor", rope, outer, keys)

    def __call__(self, ops: Ops, x: Tensor, query_source: Tensor, batch: Batch) -> Tensor:
        shape, keys = self._shape, self._compress.entries.storage
        self._compress(ops, x, batch)
        rotation = _on_last_dimensions(self._rope, shape.size)
        queries = HeadPart(self._queries(ops, query_source), rotation=rotation)
        rotated = ops.join_heads(batch, shape.heads, queries)
        return ops.select_top(rotated, self._weights(ops, x), keys, shape.count, batch)


class CompressedAttention:
    """Tensor ranks divide the groups of the output projection, and each has the whole caches."""

    def __init__(
        self, scope: Scope, rope: Rope, shape: CompressedShape, ratio: int, index: IndexShape
    ) -> None:
        heads, groups = scope.split_heads(shape.heads, shape.groups)
        self._rope, self._shape, self._ratio, self._heads = rope, shape, ratio, len(heads.own)
        width, size, epsilon = shape.width, shape.size, shape.epsilon
        self._query_down = scope.linear(width, wq_a=shape.query_rank)
        self._query_norm = scope.norm("q_norm", shape.query_rank, epsilon)
        self._queries = scope.linear(shape.query_rank, wq_b=heads.times(size))
        self._head_norm = scope.norm(None, size, epsilon)
        self._row = scope.linear(width, wkv=size)
        self._row_norm = scope.norm("kv_norm", size, epsilon)
        self._sinks = scope.table("attn_sink", heads)
        per_group, narrow = shape.heads // shape.groups, groups.times(shape.output_rank)
        first = heads.own.start % per_group
        in_group = Split(per_group, range(first, first + min(self._heads, per_group)))
        grouped = scope.matrix(in_group.times(size), {"wo_a": narrow})
        self._output_down = scope.add(Stacked(grouped, self._by_group))
        self._output = scope.linear(narrow, wo_b=width)
        self._window = scope.cache(Ring(size, shape.window))
        self._compress = self._select = None
        if ratio:
            entries = PagedRows(size, ratio, scope.peers)
            self._compress = Compressor(scope / "compressor", rope, shape, entries)
        if ratio == INDEXED_RATIO and index.is_own(scope):
            self._select = EntryIndexer(scope / "indexer", rope, index, shape)

    def _by_group(self, weight: Stored) -> list[list[Stored]]:
        rank = self._shape.output_rank
        return [[weight[first : first + rank] for first in range(0, weight.shape[0], rank)]]

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Writes the window, which is all that a draft layer caches, and attends to nothing."""
        for _ in self._window.feed(ops, self._window_rows(ops, x, batch), batch):
            pass

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        if self._compress:
            self._compress(ops, x, batch)
        source = self._query_norm(ops, self._query_down(ops, x))
        if self._select:
            carried[SELECTED] = self._select(ops, x, source, batch)
        part = HeadPart(self._queries(ops, source), norm=self._head_norm.norm)
        queries = ops.join_heads(batch, self._heads, self._rotated(part))
        selected = carried[SELECTED] if self._ratio == INDEXED_RATIO else None
        mixed = [
            self._attend(ops, queries[own], turn, None if selected is None else selected[own])
            for turn, _, own in self._window.feed(ops, self._window_rows(ops, x, batch), batch)
            if own
        ]
        with torch_on_one_thread():
            part = HeadPart(torch.cat(mixed) if len(mixed) > 1 else mixed[0])
        # The values were rotated with the keys. Turning back leaves only their distances.
        relative = ops.join_heads(batch, self._heads, self._rotated(part, inverse=True))
        return self._output(ops, ops.routed_linear(relative, self._output_down.stacks[0]))

    def _attend(self, ops: Ops, queries: Tensor, batch: Batch, selected: Tensor | None) -> Tensor:
        size, recent = self._shape.size, self._window.storage
        block, window = self._shape.in_blocks, self._shape.window
        softmax = Softmax(
            size**-0.5, window + block, self._sinks.values, whole_span=block, anchored=block
        )
        if self._compress is None:
            return ops.attend_rows(queries, batch, softmax, size, recent).values
        return self._compress.entries.attend(ops, queries, batch, softmax, size, selected, recent)

    def _window_rows(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        row = HeadPart(self._row(ops, x), norm=self._row_norm.norm)
        return ops.join_heads(batch, 1, self._rotated(row))

    def _rotated(self, part: HeadPart, inverse: bool = False) -> HeadPart:
        return part._replace(rotation=_on_last_dimensions(self._rope, self._shape.size, inverse))
