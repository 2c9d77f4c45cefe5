"""Grouped-query attention on a paged cache."""

from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from outrider.cache.kinds import PagedCache
from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.share import WHOLE, Heads, Share, scaled
from outrider.ops.base import Backend, Norm
from outrider.ops.sparse import HeadPart
from outrider.ops.threads import torch_on_one_thread


class Attention:
    _share = WHOLE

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
        self.heads = Heads(heads, kv_heads)
        scope.divisible.append(self)

    def divide(self, share: Share) -> None:
        """With fewer key heads than ranks, several ranks have a copy of each."""
        heads, kv_heads = share.of_heads(self.heads)
        queries, keys = (scaled(each, self.cache.head_size) for each in (heads, kv_heads))
        self._share = share
        share.keep_rows(self.qkv, queries, keys, keys)
        share.keep_columns(self.output, queries)
        self.cache.heads = len(kv_heads)
        if self.norms_span_heads:
            self.norms[0].rows, self.norms[1].rows = queries, keys

    def store(self, ops: Any, x: Tensor, norm: Norm | None, batch: Batch) -> Tensor:
        """Caches the keys and values. Returns the queries."""
        qkv = ops.linear(x, self.qkv.matrix, norm)
        norms = [each.norm for each in self.norms]
        if self.norms_span_heads and self._share.size > 1:
            ops.host(self._normalize_across_ranks, qkv)
            norms = []
        elif self.norms_span_heads:
            keys, values = accumulate(len(each.weight) for each in norms)
            columns = (slice(keys), slice(keys, values), slice(values, None))
            qkv, norms = (
                ops.join_heads(batch, 1, *map(HeadPart, [qkv] * 3, columns, [*norms, None])),
                [],
            )
        return ops.rotate_and_store(qkv, self.rope.table, self.cache.storage, batch, *norms)

    def mix(
        self, ops: Backend, queries: Tensor, residual: Tensor, batch: Batch, carried: Intermediates
    ) -> Tensor:
        mixed = ops.attend(queries, self.cache.storage, batch, self.scale, self.window)
        return self._share.project(ops, mixed, self.output, residual)

    @torch_on_one_thread()
    def _normalize_across_ranks(self, qkv: Tensor) -> None:
        """The ranks have equal parts, so the mean of their means is that of all heads."""
        parts = qkv.tensor_split([*accumulate(len(each.values) for each in self.norms)], dim=1)[:2]
        means = torch.stack([part.square().mean(1, keepdim=True) for part in parts])
        self._share.average(means)
        for part, mean, norm in zip(parts, means, self.norms):
            part.mul_((mean + norm.epsilon).rsqrt()).mul_(norm.values)
