"""Grouped-query attention."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from outrider.cache.paged import PagedKV, WindowKV
from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm
from outrider.ops.interface import Ops
from outrider.ops.threads import torch_on_one_thread
from outrider.ops.types import Activation, HeadPart, Softmax


@dataclass(frozen=True)
class AttentionShape:
    width: int
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    epsilon: float = 0
    rotates: bool = True
    window: int | None = None
    score_scale: float | None = None  # in place of 1 / sqrt(head_size)
    output_scale: float = 1.0
    gated: bool = False  # a sigmoid of another projection multiplies what the heads give


class Attention:
    """With fewer key heads than tensor ranks, several ranks have a copy of each."""

    def __init__(self, scope: Scope, rope: Rope, shape: AttentionShape, inputs: int) -> None:
        self._rope, self._shape, self._ranks = rope, shape, scope.peers.tensor
        size = shape.head_size
        heads, kv_heads = scope.split_heads(shape.heads, shape.kv_heads)
        queries, keys = heads.times(size), kv_heads.times(size)
        self._qkv = scope.linear(
            inputs, q_proj=queries, k_proj=keys, v_proj=keys, bias=shape.qkv_bias
        )
        sigmoid, self._gate = Activation("sigmoid", gated=False), None
        if shape.gated:
            self._gate = scope.linear(
                inputs, gate_proj=queries, bias=shape.qkv_bias, activation=sigmoid
            )
        self._output = scope.linear(
            queries, o_proj=shape.width, bias=shape.output_bias, scale=shape.output_scale
        )
        self._norms = [
            scope.norm(name, size if shape.qk_norm == "each head" else width, shape.epsilon)
            for name, width in (("q_norm", queries), ("k_norm", keys))
            if shape.qk_norm
        ]
        self._cache = scope.cache(
            WindowKV(len(kv_heads.own), size, shape.window, scope.peers)
            if shape.window and shape.window < scope.context
            else PagedKV(len(kv_heads.own), size, scope.peers)
        )
        self._softmax = Softmax(shape.score_scale or size**-0.5, shape.window)

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
        carried: Intermediates,
    ) -> Tensor:
        queries = self.store(ops, x, norm, batch)
        values = self._cache.attend(ops, queries, batch, self._softmax)
        if self._gate:
            values = ops.multiply(values, self._gate(ops, x, norm))
        return self._output(ops, values, residual=residual)

    def store(self, ops: Ops, x: Tensor, norm: RMSNorm | None, batch: Batch) -> Tensor:
        """Caches the keys and values. Returns the queries."""
        qkv, norms = self._qkv(ops, x, norm), [each.norm for each in self._norms]
        if self._shape.qk_norm == "all heads":
            qkv, norms = self._normalize_all_heads(ops, qkv, batch), []
        rotations = self._rope.table if self._shape.rotates else None
        return self._cache.store(ops, qkv, rotations, batch, norms)

    def _normalize_all_heads(self, ops: Ops, qkv: Tensor, batch: Batch) -> Tensor:
        if self._ranks.size > 1:
            ops.host(self._normalize_across_ranks, qkv)
            return qkv
        query_norm, key_norm = (each.norm for each in self._norms)
        keys, values = accumulate(len(each.values) for each in self._norms)
        return ops.join_heads(
            batch,
            1,
            HeadPart(qkv, slice(keys), query_norm),
            HeadPart(qkv, slice(keys, values), key_norm),
            HeadPart(qkv, slice(values, None)),
        )

    @torch_on_one_thread()
    def _normalize_across_ranks(self, qkv: Tensor) -> None:
        """The ranks have equal parts, so the mean of their means is that of all heads."""
        parts = qkv.tensor_split([*accumulate(len(each.values) for each in self._norms)], dim=1)[:2]
        means = torch.stack([part.square().mean(1, keepdim=True) for part in parts])
        self._ranks.all_reduce(means.div_(self._ranks.size))
        for part, mean, norm in zip(parts, means, self._norms):
            part.mul_((mean + norm.epsilon).rsqrt()).mul_(norm.values)
