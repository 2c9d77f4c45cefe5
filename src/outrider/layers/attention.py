"""Grouped-query attention on a paged cache."""

from torch import Tensor

from outrider.backends.base import Backend, Norm
from outrider.batch import Batch
from outrider.layers.rope import Rope
from outrider.layers.weights import RMSNorm, Scope


class Attention:
    def __init__(
        self,
        scope: Scope,
        rope: Rope,
        *,
        inputs: int,
        width: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm_epsilon: float | None = None,
        window: int | None = None,
    ) -> None:
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} key heads evenly")
        queries, keys = heads * head_size, kv_heads * head_size
        self.qkv = scope.linear(inputs, q_proj=queries, k_proj=keys, v_proj=keys, bias=qkv_bias)
        self.output = scope.linear(queries, o_proj=width, bias=output_bias)
        self.head_norms = [
            scope.norm(name, head_size, head_norm_epsilon)
            for name in ("q_norm", "k_norm")
            if head_norm_epsilon is not None
        ]
        self.cache = scope.paged_cache(kv_heads, head_size)
        self.rope = rope
        self.scale = head_size**-0.5
        self.window = window

    def __call__(self, ops: Backend, x: Tensor, norm: RMSNorm, batch: Batch) -> Tensor:
        """x + attention(norm(x))"""
        return self.mix(ops, self.store(ops, x, norm.norm, batch), x, batch)

    def store(self, ops: Backend, x: Tensor, norm: Norm | None, batch: Batch) -> Tensor:
        """Caches the keys and values. Returns the queries."""
        qkv = ops.linear(x, self.qkv.matrix, norm)
        head_norms = [each.norm for each in self.head_norms]
        return ops.rotate_and_store(qkv, self.rope.table, self.cache.storage, batch, *head_norms)

    def mix(self, ops: Backend, queries: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        mixed = ops.attend(queries, self.cache.storage, batch, self.scale, self.window)
        return ops.linear(mixed, self.output.matrix, residual=residual)
