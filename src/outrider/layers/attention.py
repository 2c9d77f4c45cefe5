"""Grouped-query attention on a paged cache."""

from itertools import accumulate
from typing import Any, Literal

from torch import Tensor

from outrider.backends.base import Backend, Norm
from outrider.backends.sparse import Part
from outrider.batch import Batch, Bundle
from outrider.cache.declarations import PagedCache
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope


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
        qk_norm: Literal["each head", "all heads"] | None = None,
        epsilon: float = 0,
        window: int | None = None,
    ) -> None:
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} key heads evenly")
        queries, keys = heads * head_size, kv_heads * head_size
        self.qkv = scope.linear(inputs, q_proj=queries, k_proj=keys, v_proj=keys, bias=qkv_bias)
        self.output = scope.linear(queries, o_proj=width, bias=output_bias)
        widths = {None: (), "each head": (head_size, head_size), "all heads": (queries, keys)}[
            qk_norm
        ]
        self.norms = [scope.norm(*entry, epsilon) for entry in zip(("q_norm", "k_norm"), widths)]
        self.norms_span_heads = qk_norm == "all heads"
        self.cache = scope.cache(PagedCache(kv_heads, head_size))
        self.rope = rope
        self.scale = head_size**-0.5
        self.window = window

    def store(self, ops: Any, x: Tensor, norm: Norm | None, batch: Batch) -> Tensor:
        """Caches the keys and values. Returns the queries."""
        qkv, norms = ops.linear(x, self.qkv.matrix, norm), [each.norm for each in self.norms]
        if self.norms_span_heads:
            keys, values = accumulate(len(each.weight) for each in norms)
            columns = (slice(keys), slice(keys, values), slice(values, None))
            qkv, norms = (
                ops.join_heads(batch, 1, *map(Part, [qkv] * 3, columns, [*norms, None])),
                [],
            )
        return ops.rotate_and_store(qkv, self.rope.table, self.cache.storage, batch, *norms)

    def mix(
        self, ops: Backend, queries: Tensor, residual: Tensor, batch: Batch, carried: Bundle
    ) -> Tensor:
        mixed = ops.attend(queries, self.cache.storage, batch, self.scale, self.window)
        return ops.linear(mixed, self.output.matrix, residual=residual)
