"""DeepSeek-V4's attention: a sliding window, plus entries that each sum up several tokens.

One row is both key and value for all heads. At ratio 128 a query sees every entry; at ratio 4, an
indexer picks some.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from outrider.cache.kinds import PagedRows, Ring
from outrider.core.batch import Batch, Intermediates
from outrider.layers.latent_attention import SELECTED, IndexShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.share import WHOLE, Heads, Share, scaled
from outrider.layers.weights import Blocks
from outrider.ops.sparse import HeadPart, Rotation, SparseBackend
from outrider.quant.quantized import Quantized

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


def _on_last_dimensions(rope: Rope, size: int, inverse: bool = False) -> Rotation:
    return Rotation(rope.table, size - rope.table.shape[1], inverse=inverse)


class Compressor:
    """Its ring keeps each token's raw state. A running sum could not be rolled back."""

    def __init__(
        self, scope: Scope, rope: Rope, shape: CompressedShape, size: int, ratio: int
    ) -> None:
        overlap = 2 if ratio == INDEXED_RATIO else 1
        self._rope, half = rope, overlap * size
        self._project = scope.linear(shape.width, "sensitive", wkv=half, wgate=half)
        self._position_bias = scope.table("ape", ratio, half)
        self._norm = scope.norm("norm", size, shape.epsilon)
        self._states = scope.cache(Ring(2 * half, overlap * ratio, torch.float32))
        self.entries = scope.cache(PagedRows(size, ratio))

    def __call__(self, ops: SparseBackend, x: Tensor, batch: Batch, share: Share) -> None:
        states, rotation = self._states.storage, _on_last_dimensions(self._rope, self.entries.width)
        ops.store_rows(share.all_rows(ops, ops.linear(x, self._project.matrix)), states, batch)
        recipe = (self._position_bias.values, self._norm.norm, rotation)
        ops.compress(states, *recipe, self.entries.storage, batch)
        ops.keep_rows(states, batch)


class EntryIndexer:
    def __init__(self, scope: Scope, rope: Rope, shape: IndexShape, outer: CompressedShape) -> None:
        self._rope, self._shape = rope, shape
        self._queries = scope.linear(outer.query_rank, wq_b=shape.heads * shape.size)
        self._weights = scope.linear(outer.width, "exact", weights_proj=shape.heads)
        self._compress = Compressor(scope / "compressor", rope, outer, shape.size, INDEXED_RATIO)
        self._compress.entries.indexes = True

    def __call__(
        self, ops: SparseBackend, x: Tensor, query_source: Tensor, batch: Batch, share: Share
    ) -> Tensor:
        shape, keys = self._shape, self._compress.entries.storage
        self._compress(ops, x, batch, share)
        rotation = _on_last_dimensions(self._rope, shape.size)
        queries = HeadPart(ops.linear(query_source, self._queries.matrix), rotation=rotation)
        weights = share.all_rows(ops, ops.linear(x, self._weights.matrix))
        return ops.select_top(
            ops.join_heads(batch, shape.heads, queries), weights, keys, shape.count, batch
        )


class CompressedAttention:
    _share = WHOLE

    def __init__(
        self, scope: Scope, rope: Rope, shape: CompressedShape, ratio: int, index: IndexShape
    ) -> None:
        self._rope, self._shape, self._ratio = rope, shape, ratio
        width, size, epsilon = shape.width, shape.size, shape.epsilon
        self._query_down = scope.linear(width, wq_a=shape.query_rank)
        self._query_norm = scope.norm("q_norm", shape.query_rank, epsilon)
        self._queries = scope.linear(shape.query_rank, wq_b=shape.heads * size)
        self._head_norm = scope.norm(None, size, epsilon)
        self._row = scope.linear(width, wkv=size)
        self._row_norm = scope.norm("kv_norm", size, epsilon)
        self._sinks = scope.table("attn_sink", shape.heads)
        ranks = shape.groups * shape.output_rank
        grouped = scope.matrix(shape.heads * size // shape.groups, {"wo_a": ranks})
        self._output_down = scope.add(Blocks(grouped, self._by_group))
        self._output = scope.linear(ranks, wo_b=width)
        self._window = scope.cache(Ring(size, shape.window))

        self._compress = (
            Compressor(scope / "compressor", rope, shape, size, ratio) if ratio else None
        )
        self._select = None
        if ratio == INDEXED_RATIO:
            scope.carried[SELECTED] = index.count if index.reuses else 0
            if index.reuses:
                scope.spare_prefixes.append((scope / "indexer").prefix)
            else:
                self._select = EntryIndexer(scope / "indexer", rope, index, shape)
        self.heads = Heads(shape.heads, shape.groups)
        scope.divisible.append(self)

    def divide(self, share: Share) -> None:
        """By the groups of the output projection. The caches and the indexer stay whole."""
        shape, (heads, groups) = self._shape, share.of_heads(self.heads)
        self._share, self._sinks.rows = share, heads
        self._shape = replace(shape, heads=len(heads), groups=len(groups))
        share.keep_rows(self._queries, scaled(heads, shape.size))
        share.keep_rows(self._output_down.whole, scaled(groups, shape.output_rank))
        share.keep_columns(self._output, scaled(groups, shape.output_rank))
        if share.size > shape.groups:
            first = heads.start % (shape.heads // shape.groups)
            within_group = range(first, first + len(heads))
            share.keep_columns(self._output_down.whole, scaled(within_group, shape.size))

    def _by_group(self, weight: Tensor | Quantized) -> list[list[Tensor | Quantized]]:
        rank = self._shape.output_rank
        return [[weight[group * rank : (group + 1) * rank] for group in range(self._shape.groups)]]

    def remember(self, ops: SparseBackend, x: Tensor, batch: Batch) -> None:
        """Writes the window, which is all that a draft layer caches, and attends to nothing."""
        self._store(ops, x, batch)
        ops.keep_rows(self._window.storage, batch)

    def __call__(
        self, ops: SparseBackend, x: Tensor, batch: Batch, carried: Intermediates
    ) -> Tensor:
        shape, window, share = self._shape, self._window.storage, self._share
        self._store(ops, x, batch)
        if self._compress:
            self._compress(ops, x, batch, share)
        source = ops.join((ops.linear(x, self._query_down.matrix), self._query_norm.norm))
        source = share.all_rows(ops, source)
        if self._select:
            carried[SELECTED] = self._select(ops, x, source, batch, share)
        queries = HeadPart(ops.linear(source, self._queries.matrix), norm=self._head_norm.norm)
        mixed = ops.attend_rows(
            ops.join_heads(batch, shape.heads, self._rotated(queries)),
            batch,
            shape.size**-0.5,
            shape.size,
            recent=window,
            window=shape.window,
            entries=self._compress.entries.storage if self._compress else None,
            selected=carried[SELECTED] if self._ratio == INDEXED_RATIO else None,
            sinks=self._sinks.values,
        )
        ops.keep_rows(window, batch)
        # The values were rotated with the keys. Turning back leaves only their distances.
        relative = ops.join_heads(batch, shape.heads, self._rotated(HeadPart(mixed), inverse=True))
        narrow = ops.routed_linear(relative, self._output_down.stacks[0])
        return share.project(ops, narrow, self._output, residual=None)

    def _store(self, ops: SparseBackend, x: Tensor, batch: Batch) -> None:
        projected = self._share.all_rows(ops, ops.linear(x, self._row.matrix))
        row = HeadPart(projected, norm=self._row_norm.norm)
        ops.store_rows(ops.join_heads(batch, 1, self._rotated(row)), self._window.storage, batch)

    def _rotated(self, part: HeadPart, inverse: bool = False) -> HeadPart:
        return part._replace(rotation=_on_last_dimensions(self._rope, self._shape.size, inverse))
