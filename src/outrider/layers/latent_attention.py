"""Multi-head latent attention (MLA), with the indexer that makes it sparse in DeepSeek-V3.2."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from outrider.cache.kinds import PagedRows
from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.share import WHOLE, Heads, Share, scaled
from outrider.layers.weights import Blocks
from outrider.ops.base import Norm
from outrider.ops.sparse import HeadPart, Rotation, SparseBackend
from outrider.quant.quantized import Quantized, dense

SELECTED = "selected entries"
# Of the norms inside attention, whatever the config's rms_norm_eps.
INNER_EPSILON = 1e-6


@dataclass
class LatentShape:
    width: int
    heads: int
    query_rank: int | None
    latent: int
    plain: int  # a head's dimensions without RoPE
    rotary: int
    value: int
    bias: bool
    interleaved: bool


@dataclass
class IndexShape:
    heads: int
    size: int
    count: int
    reuses: bool  # takes the selection of the last layer that made one


class Inputs(NamedTuple):
    x: Tensor
    query_source: Tensor


class TokenIndexer:
    """Every tensor rank has all of it, and so selects the same tokens."""

    share = WHOLE

    def __init__(
        self, scope: Scope, rope: Rope, shape: IndexShape, outer: LatentShape, interleaved: bool
    ) -> None:
        self._rope, self._shape, self._interleaved = rope, shape, interleaved
        self._queries = scope.linear(outer.query_rank or outer.width, wq_b=shape.heads * shape.size)
        self._key = scope.linear(outer.width, wk=shape.size)
        self._key_norm = scope.norm("k_norm", shape.size, INNER_EPSILON)
        self._key_bias = scope.table("k_norm.bias", shape.size)
        self._weights = scope.linear(outer.width, "exact", weights_proj=shape.heads)
        self._keys = scope.cache(PagedRows(shape.size, indexes=True))

    def store(self, ops: SparseBackend, x: Tensor, batch: Batch) -> None:
        projected = self.share.all_rows(ops, ops.linear(x, self._key.matrix))
        key = HeadPart(projected, norm=self._key_norm.norm, bias=self._key_bias.values)
        ops.store_rows(ops.join_heads(batch, 1, self._rotated(key)), self._keys.storage, batch)

    def select(self, ops: SparseBackend, inputs: Inputs, batch: Batch) -> Tensor:
        queries = HeadPart(ops.linear(inputs.query_source, self._queries.matrix))
        rotated = ops.join_heads(batch, self._shape.heads, self._rotated(queries))
        weights = self.share.all_rows(ops, ops.linear(inputs.x, self._weights.matrix))
        return ops.select_top(rotated, weights, self._keys.storage, self._shape.count, batch)

    def _rotated(self, part: HeadPart) -> HeadPart:
        return part._replace(rotation=Rotation(self._rope.table, 0, self._interleaved))


class LatentAttention:
    """The cache holds one latent and one rotary key for each token. The matrices that would expand
    them are always absorbed into the query and the output, so a prompt and a decode step do the
    same arithmetic."""

    _share = WHOLE

    def __init__(
        self,
        scope: Scope,
        rope: Rope,
        shape: LatentShape,
        inputs: int,
        index: IndexShape | None = None,
        index_interleaved: bool = False,
    ) -> None:
        self._rope, self._shape = rope, shape
        queries = shape.heads * (shape.plain + shape.rotary)
        self._query_down = None
        if rank := shape.query_rank:
            down = scope.linear(inputs, q_a_proj=rank, bias=shape.bias)
            self._query_down = down, scope.norm("q_a_layernorm", rank, INNER_EPSILON)
            self._queries = scope.linear(rank, q_b_proj=queries)
        else:
            self._queries = scope.linear(inputs, q_proj=queries)
        row = shape.latent + shape.rotary
        self._row = scope.linear(inputs, kv_a_proj_with_mqa=row, bias=shape.bias)
        self._latent_norm = scope.norm("kv_a_layernorm", shape.latent, INNER_EPSILON)
        expansion = scope.matrix(
            shape.latent, {"kv_b_proj": shape.heads * (shape.plain + shape.value)}
        )
        self._expansion = scope.add(Blocks(expansion, self._by_head))
        self._output = scope.linear(shape.heads * shape.value, o_proj=shape.width, bias=shape.bias)
        self._cache = scope.cache(PagedRows(row))
        self._scale = rope.score_gain / (shape.plain + shape.rotary) ** 0.5

        self._is_sparse, self._indexer = index is not None, None
        if index:
            scope.carried[SELECTED] = index.count if index.reuses else 0
            if index.reuses:
                scope.spare_prefixes.append((scope / "indexer").prefix)
            else:
                self._indexer = TokenIndexer(
                    scope / "indexer", rope, index, shape, index_interleaved
                )
        self.heads = Heads(shape.heads)
        scope.divisible.append(self)

    def divide(self, share: Share) -> None:
        """All heads read the same cache, so every rank has the whole of it."""
        shape, (heads, _) = self._shape, share.of_heads(self.heads)
        self._share, self._shape = share, replace(shape, heads=len(heads))
        share.keep_rows(self._queries, scaled(heads, shape.plain + shape.rotary))
        share.keep_rows(self._expansion.whole, scaled(heads, shape.plain + shape.value))
        share.keep_columns(self._output, scaled(heads, shape.value))
        if self._indexer:
            self._indexer.share = share

    def _by_head(self, weight: Tensor | Quantized) -> list[list[Tensor]]:
        heads = dense(weight).unflatten(0, (self._shape.heads, -1))
        keys, values = heads.split([self._shape.plain, self._shape.value], dim=1)
        return [list(keys.mT.contiguous()), list(values)]

    def store(self, ops: SparseBackend, x: Tensor, norm: Norm | None, batch: Batch) -> Tensor:
        """Writes the caches. Returns what `mix` needs."""
        x = ops.join((x, norm)) if norm else x
        row, latent = self._share.all_rows(ops, ops.linear(x, self._row.matrix)), self._shape.latent
        parts = (
            HeadPart(row, slice(latent), self._latent_norm.norm),
            HeadPart(row, slice(latent, None), rotation=self._rotation()),
        )
        ops.store_rows(ops.join_heads(batch, 1, *parts), self._cache.storage, batch)
        if self._indexer:
            self._indexer.store(ops, x, batch)
        return x

    def mix(
        self, ops: SparseBackend, x: Tensor, residual: Tensor, batch: Batch, carried: Intermediates
    ) -> Tensor:
        source = x
        if self._query_down:
            down, norm = self._query_down
            source = ops.join((ops.linear(x, down.matrix), norm.norm))
        source = self._share.all_rows(ops, source)
        if self._indexer:
            carried[SELECTED] = self._indexer.select(ops, Inputs(x, source), batch)
        mixed = ops.attend_rows(
            self._absorbed_queries(ops, source, batch),
            batch,
            self._scale,
            self._shape.latent,
            entries=self._cache.storage,
            selected=carried[SELECTED] if self._is_sparse else None,
        )
        values = ops.routed_linear(mixed, self._expansion.stacks[1])
        return self._share.project(ops, values, self._output, residual)

    def _absorbed_queries(self, ops: SparseBackend, source: Tensor, batch: Batch) -> Tensor:
        heads, plain, gains = self._shape.heads, self._shape.plain, self._rope.position_gains
        queries = ops.linear(source, self._queries.matrix)
        unrotated = ops.join_heads(batch, heads, HeadPart(queries, slice(plain)))
        return ops.join_heads(
            batch,
            heads,
            HeadPart(ops.routed_linear(unrotated, self._expansion.stacks[0]), gains=gains),
            HeadPart(queries, slice(plain, None), rotation=self._rotation(), gains=gains),
        )

    def _rotation(self) -> Rotation:
        return Rotation(self._rope.table, 0, self._shape.interleaved)
