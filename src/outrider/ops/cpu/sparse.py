"""The sparse ops, on the native kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.base import SCALE_DTYPE, Norm, Partial
from outrider.ops.cpu import _native, packing
from outrider.ops.cpu._native import Program
from outrider.ops.cpu.backend import CpuBackend
from outrider.ops.pages import untouched_zeros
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


class Stack(NamedTuple):
    native: _native.Stack
    size: int
    outputs: int


class SparseCpuBackend(CpuBackend, SparseBackend):
    def stack(self, matrices: list[packing.Matrix]) -> Stack:
        natives = [matrix.native for matrix in matrices]
        return Stack(_native.Stack(natives), len(natives), natives[0].outputs)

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
        data = untouched_zeros(count, width + -width % packing.TILE, dtype=dtype, huge=not ring)
        rows = Rows(data, width, ratio, ring, fresh, shard=shard)
        if dtype == torch.int8:
            rows.scales = untouched_zeros(count, -(-width // SCALE_GROUP), dtype=SCALE_DTYPE)
        codes, scales = (
            None if x is None else x.view(torch.uint8).numpy() for x in (data, rows.scales)
        )
        stored = packing.format_of(dtype)
        rows.native = _native.RowCache(codes, stored, width, ratio, ring, fresh, scales, shard)
        return rows

    def join_heads(self, batch: Batch, heads: int, *parts: HeadPart) -> Tensor:
        columns = [range(part.x.shape[1] // heads)[part.columns] for part in parts]
        out, column = self._allocate(parts[0].x, heads * sum(map(len, columns))), 0
        for (x, _, *treatment), taken in zip(parts, columns):
            source = (batch.positions, heads, x, taken.start, len(taken))
            self._issue(Program.place_heads, self._rows_of(x), *source, *treatment, column, out)
            column += len(taken)
        return out

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        batch: Batch,
        bias: Tensor | None = None,
        table: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        choices, weights = (self._allocate(logits, routing.chosen) for _ in range(2))
        grouping = (routing.groups, routing.groups_kept, routing.ranked_by)
        rule = (
            _native.Scoring[routing.scoring],
            *grouping,
            routing.normalize,
            float(routing.scale),
        )
        inputs = (self._rows_of(logits), batch.tokens, logits)
        self._issue(Program.route, *inputs, *rule, bias, table, choices, weights)
        return choices, weights

    def routed_linear(
        self, x: Tensor, stack: Stack, choices: Tensor | None = None, limit: float = math.inf
    ) -> Tensor:
        width = stack.outputs * (stack.size if choices is None else choices.shape[1])
        return self._map_rows(Program.routed_linear, x, width, stack.native, choices, float(limit))

    def combine(
        self, x: Tensor, count: int, weights: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self._map_rows(Program.combine, x, x.shape[1] // count, weights, residual)

    def store_rows(self, x: Tensor, cache: Rows, batch: Batch) -> None:
        self._issue(Program.store_rows, self._layout(batch), x, cache.native)

    def keep_rows(self, cache: Rows, batch: Batch) -> None:
        self._issue(Program.keep_rows, self._layout(batch), cache.native)

    def compress(
        self,
        states: Rows,
        position_bias: Tensor,
        norm: Norm | None,
        rotation: Rotation,
        entries: Rows,
        batch: Batch,
    ) -> None:
        recipe = (position_bias, norm, rotation)
        self._issue(Program.compress, self._layout(batch), states.native, *recipe, entries.native)

    def select_top(
        self, queries: Tensor, weights: Tensor, keys: Rows, count: int, batch: Batch
    ) -> Tensor:
        out = self._allocate(queries, count)
        self._issue(Program.select_top, self._layout(batch), queries, weights, keys.native, out)
        return out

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
        [width] = {cache.width for cache in (recent, entries) if cache}
        out = self._allocate(queries, queries.shape[1] // width * value_width)
        self._attend_rows(
            queries, batch, scale, recent, window, entries, selected, sinks, out, None
        )
        return out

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
        [heads] = {queries.shape[1] // cache.width for cache in (recent, entries) if cache}
        out = Partial(self._allocate(queries, heads * value_width), self._allocate(queries, heads))
        self._attend_rows(queries, batch, scale, recent, window, entries, selected, sinks, *out)
        return out

    def _attend_rows(self, queries: Tensor, batch: Batch, *arguments: Any) -> None:
        natives = (each.native if isinstance(each, Rows) else each for each in arguments)
        self._issue(Program.attend_rows, self._layout(batch), queries, *natives)

    def hyper_gates(self, mix: HyperMix, streams: int) -> Tensor:
        return self._map_rows(Program.hyper_gates, mix.mix, streams, *mix[1:])

    def hyper_merge(
        self, streams: Tensor, update: Tensor, mix: HyperMix, iterations: int
    ) -> Tensor:
        return self._map_rows(
            Program.hyper_merge, streams, streams.shape[1], update, *mix, iterations
        )

    def _layout(self, batch: Batch) -> tuple[Any, ...]:
        counters = (self._rows_of(batch.tokens), self._rows_of(batch.slots))
        spans = (batch.span_starts, batch.slots, batch.positions)
        return (*counters, *spans, batch.block_tables, batch.block_size)
