"""Multi-head latent attention (MLA), with the indexer that makes it sparse in DeepSeek-V3.2."""

from dataclasses import dataclass

from torch import Tensor

from outrider.cache.paged import PagedRows
from outrider.core.batch import Batch, Intermediates
from outrider.layers.pooled_keys import PooledKeys
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm, Stacked
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, HeadPart, Rotation, Softmax
from outrider.quant.stored import Stored, dense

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
    epsilon: float = INNER_EPSILON
    rotates: bool = True  # if not, the `rotary` dimensions are just shared among the heads
    gated: bool = False  # a sigmoid of another projection multiplies what the heads give


@dataclass
class IndexShape:
    heads: int
    size: int
    count: int
    reuses: bool  # takes the selection of the last layer that made one
    interleaved: bool = True  # its RoPE
    pool: int = 0  # if its keys each stand for this many tokens: `count` is still in tokens

    def is_own(self, scope: Scope) -> bool:
        """Whether the layer needs an indexer. Declares where its selection comes from."""
        scope.carried[SELECTED] = self.count + max(0, self.pool - 1) if self.reuses else 0
        if self.reuses:
            scope.spare_prefixes.append((scope / "indexer").prefix)
        return not self.reuses


class TokenIndexer:
    """Every rank has all of it and of its keys, and so selects the same tokens."""

    def __init__(self, scope: Scope, rope: Rope, shape: IndexShape, outer: LatentShape) -> None:
        self._rope, self._shape = rope, shape
        self._queries = scope.linear(outer.query_rank or outer.width, wq_b=shape.heads * shape.size)
        self._key = scope.linear(outer.width, wk=shape.size)
        self._key_norm = scope.norm("k_norm", shape.size, INNER_EPSILON)
        self._key_bias = scope.table("k_norm.bias", shape.size)
        self._weights = scope.linear(outer.width, "exact", weights_proj=shape.heads)
        self._keys = scope.cache(PagedRows(shape.size))

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        key = HeadPart(self._key(ops, x), norm=self._key_norm.norm, bias=self._key_bias.values)
        self._keys.store(ops, ops.join_heads(batch, 1, self._rotated(key)), batch)

    def select(self, ops: Ops, x: Tensor, query_source: Tensor, batch: Batch) -> Tensor:
        queries = self._rotated(HeadPart(self._queries(ops, query_source)))
        rotated, weights = ops.join_heads(batch, self._shape.heads, queries), self._weights(ops, x)
        return ops.select_top(rotated, weights, self._keys.storage, self._shape.count, batch)

    def _rotated(self, part: HeadPart) -> HeadPart:
        return part._replace(rotation=Rotation(self._rope.table, 0, self._shape.interleaved))


class PooledIndexer:
    """GLM-5.3's. It scores groups of tokens, by a gated mean of their keys, and has no RoPE."""

    def __init__(self, scope: Scope, rope: Rope, shape: IndexShape, outer: LatentShape) -> None:
        self._shape, size = shape, shape.size
        self._queries = scope.linear(outer.query_rank or outer.width, wq_b=shape.heads * size)
        self._key_and_gate = scope.linear(outer.width, wk=size, index_kpool_compress_gate=size)
        self._key_norm = scope.norm("k_norm", size, INNER_EPSILON)
        self._key_bias = scope.table("k_norm.bias", size)
        self._position_bias = scope.table("index_kpool_compress_ape", shape.pool, size)
        self._weights = scope.linear(outer.width, "exact", weights_proj=shape.heads)
        self._keys = PooledKeys(scope, size, shape.pool)

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        both, size = self._key_and_gate(ops, x), self._shape.size
        key = HeadPart(both, slice(size), self._key_norm.norm, self._key_bias.values)
        states = ops.join_heads(batch, 1, key, HeadPart(both, slice(size, None)))
        self._keys.store(ops, states, batch, self._position_bias.values)

    def select(self, ops: Ops, x: Tensor, query_source: Tensor, batch: Batch) -> Tensor:
        queries, weights = self._queries(ops, query_source), self._weights(ops, x)
        return self._keys.select(ops, queries, weights, self._shape.count, batch)


class LatentAttention:
    """The cache holds one latent and one rotary key for each token. The matrices that would expand
    them are always absorbed into the query and the output, so a prompt and a decode step do the
    same arithmetic. All heads read the same cache, so every tensor rank has the whole of it."""

    def __init__(
        self, scope: Scope, rope: Rope, shape: LatentShape, inputs: int, index: IndexShape | None
    ) -> None:
        heads, _ = scope.split_heads(shape.heads)
        self._rope, self._shape, self._heads = rope, shape, len(heads.own)
        queries = heads.times(shape.plain + shape.rotary)
        self._query_down = None
        if rank := shape.query_rank:
            down = scope.linear(inputs, q_a_proj=rank, bias=shape.bias)
            self._query_down = down, scope.norm("q_a_layernorm", rank, shape.epsilon)
            self._queries = scope.linear(rank, q_b_proj=queries)
        else:
            self._queries = scope.linear(inputs, q_proj=queries)
        row = shape.latent + shape.rotary
        self._row = scope.linear(inputs, kv_a_proj_with_mqa=row, bias=shape.bias)
        self._latent_norm = scope.norm("kv_a_layernorm", shape.latent, shape.epsilon)
        expanded = heads.times(shape.plain + shape.value)
        expansion = scope.matrix(shape.latent, {"kv_b_proj": expanded})
        self._expansion = scope.add(Stacked(expansion, self._by_head))
        self._output = scope.linear(heads.times(shape.value), o_proj=shape.width, bias=shape.bias)
        sigmoid, self._gate = Activation("sigmoid", gated=False), None
        if shape.gated:
            self._gate = scope.linear(inputs, g_proj=heads.times(shape.value), activation=sigmoid)
        self._cache = scope.cache(PagedRows(row, peers=scope.peers))
        self._softmax = Softmax(rope.score_gain / (shape.plain + shape.rotary) ** 0.5)
        self._is_sparse = index is not None
        self._indexer: TokenIndexer | PooledIndexer | None = None
        if index and index.is_own(scope):
            kind = PooledIndexer if index.pool else TokenIndexer
            self._indexer = kind(scope / "indexer", rope, index, shape)

    def _by_head(self, weight: Stored) -> list[list[Tensor]]:
        heads = dense(weight).unflatten(0, (self._heads, -1))
        keys, values = heads.split([self._shape.plain, self._shape.value], dim=1)
        return [list(keys.mT.contiguous()), list(values)]

    def store(self, ops: Ops, x: Tensor, norm: RMSNorm | None, batch: Batch) -> Tensor:
        """Writes the caches. Returns the normed input."""
        x = norm(ops, x) if norm else x
        row, latent = self._row(ops, x), self._shape.latent
        parts = [HeadPart(row, slice(latent), self._latent_norm.norm)]
        if self._shape.rotary:
            parts.append(HeadPart(row, slice(latent, None), rotation=self._rotation()))
        self._cache.store(ops, ops.join_heads(batch, 1, *parts), batch)
        if self._indexer:
            self._indexer.store(ops, x, batch)
        return x

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
        carried: Intermediates,
    ) -> Tensor:
        source = x = self.store(ops, x, norm, batch)
        if self._query_down:
            down, norm = self._query_down
            source = norm(ops, down(ops, x))
        if self._indexer:
            carried[SELECTED] = self._indexer.select(ops, x, source, batch)
        queries = self._absorbed_queries(ops, source, batch)
        selected = carried[SELECTED] if self._is_sparse else None
        mixed = self._cache.attend(ops, queries, batch, self._softmax, self._shape.latent, selected)
        values = ops.routed_linear(mixed, self._expansion.stacks[1])
        if self._gate:
            values = ops.multiply(values, self._gate(ops, x))
        return self._output(ops, values, residual=residual)

    def _absorbed_queries(self, ops: Ops, source: Tensor, batch: Batch) -> Tensor:
        plain, gains = self._shape.plain, self._rope.position_gains
        queries = self._queries(ops, source)
        if not self._shape.rotary:
            return ops.routed_linear(queries, self._expansion.stacks[0])
        unrotated = ops.join_heads(batch, self._heads, HeadPart(queries, slice(plain)))
        return ops.join_heads(
            batch,
            self._heads,
            HeadPart(ops.routed_linear(unrotated, self._expansion.stacks[0]), gains=gains),
            HeadPart(queries, slice(plain, None), rotation=self._rotation(), gains=gains),
        )

    def _rotation(self) -> Rotation | None:
        return (
            Rotation(self._rope.table, 0, self._shape.interleaved) if self._shape.rotates else None
        )
