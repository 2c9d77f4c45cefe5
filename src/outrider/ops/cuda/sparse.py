"""Hands each of the sparse ops to its kernels."""

import math

import torch
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.base import SCALE_DTYPE, Norm, Partial
from outrider.ops.cuda import experts, hyper, indexer, row_cache, weights
from outrider.ops.cuda.backend import CudaBackend
from outrider.ops.cuda.heads import join_heads
from outrider.ops.cuda.routing import route
from outrider.ops.cuda.row_attention import Context, attend_rows
from outrider.ops.cuda.weights import Matrix, Stack
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.sparse import (
    SCALE_GROUP,
    HeadPart,
    HyperMix,
    Rotation,
    Routing,
    Rows,
    SparseBackend,
)


class SparseCudaBackend(CudaBackend, SparseBackend):
    def stack(self, matrices: list[Matrix]) -> Stack:
        return weights.stack(matrices)

    def allocate_rows(
        self,
        count: int,
        dtype: torch.dtype,
        width: int,
        ratio: int,
        ring: int,
        fresh: int,
        shard: Shard = WHOLE,
    ) -> Rows:
        data, scales = torch.empty(count, width, dtype=dtype, device=self.device), None
        if dtype == torch.int8:
            scales = data.new_empty(count, -(-width // SCALE_GROUP), dtype=SCALE_DTYPE)
        return Rows(data, width, ratio, ring, fresh, scales=scales, shard=shard)

    def join_heads(self, batch: Batch, heads: int, *parts: HeadPart) -> Tensor:
        return join_heads(batch.positions, heads, parts)

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        batch: Batch,
        bias: Tensor | None = None,
        table: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return route(logits, routing, batch, bias, table)

    def routed_linear(
        self, x: Tensor, stack: Stack, choices: Tensor | None = None, limit: float = math.inf
    ) -> Tensor:
        return experts.routed_linear(x, stack, choices, limit)

    def combine(
        self, x: Tensor, count: int, weights: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return experts.combine(x, count, weights, residual)

    def store_rows(self, x: Tensor, cache: Rows, batch: Batch) -> None:
        row_cache.store_rows(x, cache, batch)

    def keep_rows(self, cache: Rows, batch: Batch) -> None:
        row_cache.keep_rows(cache, batch)

    def compress(
        self,
        states: Rows,
        position_bias: Tensor,
        norm: Norm | None,
        rotation: Rotation,
        entries: Rows,
        batch: Batch,
    ) -> None:
        row_cache.compress(states, position_bias, norm, rotation, entries, batch)

    def select_top(
        self, queries: Tensor, weights: Tensor, keys: Rows, count: int, batch: Batch
    ) -> Tensor:
        return indexer.select_top(queries, weights, keys, count, batch, self.programs)

    def attend_rows(
        self,
        queries: Tensor,
        batch: Batch,
        scale: float,
        value_width: int,
        *,
        recent: Rows | None = None,
        window: int = 0,
        entries: Rows | None = None,
        selected: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        context = Context(recent, window, entries, selected, sinks)
        return attend_rows(queries, batch, scale, value_width, context, self.programs)

    def attend_rows_shard(
        self,
        queries: Tensor,
        batch: Batch,
        scale: float,
        value_width: int,
        recent: Rows | None,
        window: int,
        entries: Rows | None,
        selected: Tensor | None,
        sinks: Tensor | None,
    ) -> Partial:
        context = Context(recent, window, entries, selected, sinks)
        heads = queries.shape[1] // context.any_cache.width
        log_mass = queries.new_empty(len(queries), heads, dtype=torch.float32)
        mixed = attend_rows(queries, batch, scale, value_width, context, self.programs, log_mass)
        return Partial(mixed, log_mass)

    def hyper_gates(self, mix: HyperMix, streams: int) -> Tensor:
        return hyper.hyper_gates(mix, streams)

    def hyper_merge(
        self, streams: Tensor, update: Tensor, mix: HyperMix, iterations: int
    ) -> Tensor:
        return hyper.hyper_merge(streams, update, mix, iterations)
