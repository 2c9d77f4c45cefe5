"""Grouped-query attention."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from outrider.cache.paged import PagedKV, WindowKV
from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm, Split
from outrider.ops.interface import Ops
from outrider.ops.threads import torch_on_one_thread
from outrider.ops.types import Activation, HeadPart, Rotation, Softmax


@dataclass(frozen=True)
class AttentionShape:
    width: int
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each head", "all heads", "weightless"] | None = None
    epsilon: float = 0
    rotates: bool = True
    window: int | None = None
    chunked: bool = False  # see Softmax, as for the next four
    whole_span: bool = False
    anchored: bool = False
    sinks: bool = False
    soft_cap: float | None = None
    score_scale: float | None = None  # in place of 1 / sqrt(head_size)
    output_scale: float = 1.0
    # A sigmoid of another projection multiplies what the heads give.
    gate: Literal["each channel", "each head"] | None = None
    value_size: int | None = None  # if it is less than head_size
    value_norm: bool = False  # of each head, with no weight
    keys_as_values: bool = False  # before either is normed or rotated

    def split_heads(self, scope: Scope) -> tuple[Split, Split]:
        return scope.split_heads(self.heads, self.kv_heads)

    def head_norms(self, scope: Scope, **widths: Split) -> list[RMSNorm]:
        return [
            scope.norm(
                None if self.qk_norm == "weightless" else name,
                width if self.qk_norm == "all heads" else self.head_size,
                self.epsilon,
            )
            for name, width in widths.items()
            if self.qk_norm
        ]


class Reader:
    """The half of attention that follows the cache."""

    def __init__(self, scope: Scope, shape: AttentionShape, inputs: int, cache: PagedKV) -> None:
        heads, _ = shape.split_heads(scope)
        self._shape, self._cache, self._heads = shape, cache, len(heads.own)
        values = heads.times(shape.value_size or shape.head_size)
        self._sinks = scope.table("sinks", heads) if shape.sinks else None
        sigmoid, self._gate = Activation("sigmoid", gated=False), None
        if shape.gate == "each channel":
            self._gate = scope.linear(
                inputs, gate_proj=values, bias=shape.qkv_bias, activation=sigmoid
            )
        elif shape.gate:
            self._gate = scope.linear(inputs, "sensitive", g_proj=heads, activation=sigmoid)
        self._output = scope.linear(
            values, o_proj=shape.width, bias=shape.output_bias, scale=shape.output_scale
        )

    def __call__(
        self,
        ops: Ops,
        queries: Tensor,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        shape, sinks = self._shape, self._sinks.values if self._sinks else None
        scale = shape.score_scale or shape.head_size**-0.5
        sight = (shape.chunked, shape.whole_span, shape.anchored)
        softmax = Softmax(scale, shape.window, sinks, shape.soft_cap, *sight)
        values = self._cache.attend(ops, queries, batch, softmax)
        if shape.value_size:
            values = ops.join_heads(batch, self._heads, HeadPart(values, slice(shape.value_size)))
        if self._gate:
            values = ops.multiply(values, self._gate(ops, x, norm))
        return self._output(ops, values, residual=residual)


class Attention:
    """With fewer key heads than tensor ranks, several ranks have a copy of each."""

    def __init__(self, scope: Scope, rope: Rope, shape: AttentionShape, inputs: int) -> None:
        self._rope, self._shape, self._ranks = rope, shape, scope.peers.tensor
        size, (heads, kv_heads) = shape.head_size, shape.split_heads(scope)
        queries, keys = heads.times(size), kv_heads.times(size)
        rows: dict[str, int | Split] = {"q_proj": queries, "k_proj": keys}
        if not shape.keys_as_values:
            rows["v_proj"] = kv_heads.times(shape.value_size or size)
        self._qkv = scope.add(scope.matrix(inputs, rows, bias=shape.qkv_bias))
        self._ends = len(queries.own), len(queries.own) + len(keys.own)
        self._norms = shape.head_norms(scope, q_norm=queries, k_norm=keys)
        self._value_norm = scope.norm(None, size, shape.epsilon) if shape.value_norm else None
        self.cache = scope.cache(
            WindowKV(len(kv_heads.own), size, shape.window, scope.peers)
            if shape.window and shape.window < scope.context
            else PagedKV(len(kv_heads.own), size, scope.peers)
        )
        self._read = Reader(scope, shape, inputs, self.cache)

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
        carried: Intermediates,
    ) -> Tensor:
        return self._read(ops, self.store(ops, x, norm, batch), x, norm, residual, batch)

    def store(self, ops: Ops, x: Tensor, norm: RMSNorm | None, batch: Batch) -> Tensor:
        """Caches the keys and values. Returns the queries."""
        shape, qkv = self._shape, self._qkv(ops, x, norm)
        norms = [each.norm for each in self._norms]
        keys, values = self._ends
        plain = [HeadPart(qkv, x) for x in (slice(keys), slice(keys, values), slice(values, None))]
        q, k, v = plain
        if shape.qk_norm == "all heads":
            if self._ranks.size > 1:
                ops.host(self._normalize_across_ranks, qkv)
            else:
                q, k = q._replace(norm=norms[0]), k._replace(norm=norms[1])
            norms = []
        if self._rope.position_gains is not None:
            q = q._replace(gains=self._rope.position_gains)
        if shape.keys_as_values or shape.value_norm or shape.value_size:
            v = self._values(ops, plain[1] if shape.keys_as_values else v, batch)
        if any(part is not given for part, given in zip((q, k, v), plain)):
            qkv = ops.join_heads(batch, 1, q, k, v)
        return self.cache.store(ops, qkv, self._rope.table if shape.rotates else None, batch, norms)

    def _values(self, ops: Ops, given: HeadPart, batch: Batch) -> HeadPart:
        """A cache's values are as wide as its keys, so narrower ones repeat some columns."""
        x, size = ops.join_parts(given), self._shape.head_size
        own = self._shape.value_size or size
        parts = [HeadPart(x, norm=self._value_norm.norm if self._value_norm else None)]
        parts += [HeadPart(x, slice(min(own, size - at))) for at in range(own, size, own)]
        return HeadPart(ops.join_heads(batch, self.cache.heads, *parts))

    @torch_on_one_thread()
    def _normalize_across_ranks(self, qkv: Tensor) -> None:
        """The ranks have equal parts, so the mean of their means is that of all heads."""
        parts = qkv.tensor_split(self._ends, dim=1)[:2]
        means = torch.stack([part.square().mean(1, keepdim=True) for part in parts])
        self._ranks.all_reduce(means.div_(self._ranks.size))
        for part, mean, norm in zip(parts, means, self._norms):
            part.mul_((mean + norm.epsilon).rsqrt()).mul_(norm.values)


class BorrowingAttention:
    """It has only queries, and reads the cache that an earlier layer on its stage has written."""

    def __init__(self, scope: Scope, rope: Rope, shape: AttentionShape, cache: PagedKV) -> None:
        heads, _ = shape.split_heads(scope)
        self._rope, self._heads, queries = rope, len(heads.own), heads.times(shape.head_size)
        self._queries = scope.linear(shape.width, q_proj=queries, bias=shape.qkv_bias)
        [self._norm] = shape.head_norms(scope, q_norm=queries)
        self._read = Reader(scope, shape, shape.width, cache)
        scope.spare_prefixes += [scope.prefix + name for name in ("k_proj", "v_proj", "k_norm")]

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
        carried: Intermediates,
    ) -> Tensor:
        rotation = Rotation(self._rope.table, 0, interleaved=False)
        part = HeadPart(self._queries(ops, x, norm), norm=self._norm.norm, rotation=rotation)
        return self._read(ops, ops.join_heads(batch, self._heads, part), x, norm, residual, batch)
