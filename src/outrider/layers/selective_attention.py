"""Grouped-query attention over the tokens that an indexer picks."""

from torch import Tensor

from outrider.cache.paged import PagedRows
from outrider.core.batch import Batch, Intermediates
from outrider.layers.attention import AttentionShape
from outrider.layers.latent_attention import IndexShape
from outrider.layers.pooled_keys import PooledKeys
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm, Split, Table
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, HeadPart, Rotation, Softmax


def _rotation(rope: Rope) -> Rotation:
    return Rotation(rope.table, 0, interleaved=False)


class MeanIndexer:
    """Qwen's. It scores groups of tokens by the mean of their keys, once for all key heads."""

    def __init__(self, scope: Scope, rope: Rope, shape: IndexShape, outer: AttentionShape) -> None:
        self._rope, self._shape = rope, shape
        self._queries = scope.linear(outer.width, q_proj=shape.heads * shape.size)
        self._key = scope.linear(outer.width, k_proj=shape.size)
        self._query_norm = scope.norm("q_layernorm", shape.size, outer.epsilon)
        self._key_norm = scope.norm("k_layernorm", shape.size, outer.epsilon)
        self._ones = scope.add(Table(None, Split.of(shape.pool), (shape.size,)))
        self._keys = PooledKeys(scope, shape.size, shape.pool)
        self._kv_heads = len(outer.split_heads(scope)[1].own)

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        key = self._key(ops, x)
        states = ops.join((key, None), (ops.scale(key, 0), None))  # equal logits pool to the mean
        treatment = (self._ones.values, self._key_norm.norm, _rotation(self._rope))
        self._keys.store(ops, states, batch, *treatment)

    def select(self, ops: Ops, x: Tensor, batch: Batch) -> list[Tensor]:
        part = HeadPart(
            self._queries(ops, x), norm=self._query_norm.norm, rotation=_rotation(self._rope)
        )
        queries = ops.join_heads(batch, self._shape.heads, part)
        return [self._keys.select(ops, queries, None, self._shape.count, batch)] * self._kv_heads


class BlockIndexer:
    """MiniMax's. A key head takes the token's own block, and those with the best keys."""

    def __init__(self, scope: Scope, rope: Rope, shape: IndexShape, outer: AttentionShape) -> None:
        self._rope, self._shape, (_, heads) = rope, shape, outer.split_heads(scope)
        self._queries = scope.linear(outer.width, index_q_proj=heads.times(shape.size))
        self._key = scope.linear(outer.width, index_k_proj=shape.size)
        self._query_norm = scope.norm("index_q_norm", shape.size, outer.epsilon)
        self._key_norm = scope.norm("index_k_norm", shape.size, outer.epsilon)
        self._keys, self._heads = scope.cache(PagedRows(shape.size)), len(heads.own)

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        key = HeadPart(self._key(ops, x), norm=self._key_norm.norm, rotation=_rotation(self._rope))
        self._keys.store(ops, ops.join_heads(batch, 1, key), batch)

    def select(self, ops: Ops, x: Tensor, batch: Batch) -> list[Tensor]:
        plain = self._queries(ops, x)
        part = HeadPart(plain, norm=self._query_norm.norm, rotation=_rotation(self._rope))
        block, selections = self._shape.pool, []
        for head in range(self._heads):
            query = ops.join_heads(batch, 1, part._replace(columns=_nth(head, self._shape.size)))
            others = self._shape.count // block - 1
            blocks = ops.select_top(query, None, self._keys.storage, others, batch, block)
            selections.append(ops.ungroup(blocks, block, batch, own_apart=True))
        return selections


class SelectiveAttention:
    """Each key head caches rows of [value | key], and its queries have zeros for the value. So the
    kernel for latents, which takes any selection, serves here too."""

    def __init__(
        self, scope: Scope, rope: Rope, shape: AttentionShape, indexer: MeanIndexer | BlockIndexer
    ) -> None:
        heads, kv_heads = shape.split_heads(scope)
        self._rope, self._size, self._heads = rope, shape.head_size, len(heads.own)
        queries, keys = heads.times(shape.head_size), kv_heads.times(shape.head_size)
        width, bias, sigmoid = shape.width, shape.qkv_bias, Activation("sigmoid", gated=False)
        self._queries = scope.linear(width, q_proj=queries, bias=bias)
        self._gate = None
        if shape.gate:
            self._gate = scope.linear(width, gate_proj=queries, bias=bias, activation=sigmoid)
        self._kv = scope.linear(width, k_proj=keys, v_proj=keys, bias=bias)
        self._query_norm = scope.norm("q_norm", shape.head_size, shape.epsilon)
        self._key_norm = scope.norm("k_norm", shape.head_size, shape.epsilon)
        self._output = scope.linear(queries, o_proj=width, bias=shape.output_bias)
        self._caches = [
            scope.cache(PagedRows(2 * shape.head_size, peers=scope.peers)) for _ in kv_heads.own
        ]
        self._indexer = indexer

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
        carried: Intermediates,
    ) -> Tensor:
        x = self.store(ops, x, norm, batch)
        selections, plain = self._indexer.select(ops, x, batch), self._queries(ops, x)
        rotated = HeadPart(plain, norm=self._query_norm.norm, rotation=_rotation(self._rope))
        queries = ops.join_heads(batch, self._heads, HeadPart(ops.scale(plain, 0)), rotated)
        softmax, each, mixed = Softmax(self._size**-0.5), queries.shape[1] // len(self._caches), []
        for number, (cache, selected) in enumerate(zip(self._caches, selections)):
            own = ops.join_parts(HeadPart(queries, _nth(number, each)))
            mixed.append(HeadPart(cache.attend(ops, own, batch, softmax, self._size, selected)))
        values = ops.join_parts(*mixed)
        if self._gate:
            values = ops.multiply(values, self._gate(ops, x))
        return self._output(ops, values, residual=residual)

    def store(self, ops: Ops, x: Tensor, norm: RMSNorm | None, batch: Batch) -> Tensor:
        """Writes the caches. Returns the normed input."""
        x = norm(ops, x) if norm else x
        both, rotation = self._kv(ops, x), _rotation(self._rope)
        for number, cache in enumerate(self._caches):
            key = HeadPart(both, _nth(number, self._size), self._key_norm.norm, rotation=rotation)
            value = HeadPart(both, _nth(len(self._caches) + number, self._size))
            cache.store(ops, ops.join_heads(batch, 1, value, key), batch)
        self._indexer.store(ops, x, batch)
        return x


def _nth(number: int, size: int) -> slice:
    return slice(number * size, (number + 1) * size)
