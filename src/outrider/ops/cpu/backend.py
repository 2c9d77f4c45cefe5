"""Hands each op to the native kernels: at once, or into a recording."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.cpu import _native
from outrider.ops.cpu.buffers import Buffers
from outrider.ops.cpu.cache import CpuKV
from outrider.ops.cpu.instruction_sets import instruction_set
from outrider.ops.cpu.packing import TILE, CpuMatrix, CpuStack, Packer, kernel_name, panels_bytes
from outrider.ops.cpu.recording import Counter, Recording
from outrider.ops.cpu.sockets import nodes_for
from outrider.ops.interface import Elementwise, Forward, Ops, row_width
from outrider.ops.pages import untouched_zeros
from outrider.ops.regions import Indices, Region
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.types import (
    Activation,
    Attended,
    Convolution,
    HeadPart,
    HyperMix,
    KVStorage,
    Matrix,
    Norm,
    Recurrence,
    Rotation,
    Routing,
    RowStorage,
    Softmax,
    Stack,
)
from outrider.quant.layouts import GROUP_SIZES
from outrider.quant.panels import Panels
from outrider.quant.quantized import Quantized
from outrider.quant.stored import Stored


class CpuOps(Ops):
    name = "cpu"
    device = torch.device("cpu")
    cache_alignment = TILE
    maps_panels = True

    def __init__(self, threads: int, seat: tuple[int, int] = (0, 1)) -> None:
        nodes = nodes_for(threads, seat)
        self._executor = _native.Executor(threads, instruction_set(), [x.cpus for x in nodes])
        self._packer = Packer(functools.partial(_run, self._executor), nodes)
        self.threads, self._buffers = threads, Buffers()
        self._recording: Recording | None = None

    def quantize(self, weight: Tensor, bits: int) -> Quantized:
        (outputs, inputs), group = weight.shape, GROUP_SIZES[bits]
        groups = -(-inputs // group)
        codes = torch.empty(outputs, groups * group, dtype=torch.uint8)
        scales = torch.empty(outputs, groups, dtype=torch.float16)
        weight = weight.float() if weight.dtype == torch.float64 else weight
        rows = (weight if weight.stride(1) == 1 else weight.contiguous()).view(torch.uint8)
        formats = (kernel_name(weight.dtype), f"int{bits}", group)
        self._issue("quantize", rows, *formats, codes, scales.view(torch.uint16))
        return Quantized(codes, scales, bits, inputs)

    def pack_parts(
        self,
        parts: Sequence[Stored],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        return self._packer.matrix(parts, bias, activation)

    def loading(self, size: int) -> AbstractContextManager[None]:
        return self._packer.arena.expecting(size, self.threads)

    def interleave(self, weight: Stored) -> Panels:
        """As a packed model stores it."""
        return self._packer.interleave(weight, torch.empty(panels_bytes(weight), dtype=torch.uint8))

    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        natives = [cast(CpuMatrix, matrix).native for matrix in matrices]
        return CpuStack(_native.Stack(natives), len(natives), natives[0].outputs)

    def allocate_kv(
        self, kv_slots: int, heads: int, head_size: int, dtype: torch.dtype
    ) -> KVStorage:
        return CpuKV(kv_slots, heads, head_size, dtype)

    def locate_blocks(self, cache: KVStorage, blocks: Indices, size: int) -> list[Region]:
        return cast(CpuKV, cache).locate_blocks(blocks, size)

    def _reader(self, size: int) -> Callable[[], object]:
        data = untouched_zeros(size, huge=True).numpy()
        data.fill(1)
        return lambda: self._issue("stream", data)

    def capture(self, forward: Forward, full: Batch) -> Forward:
        recording = self._recording = Recording(self._executor, full)
        try:
            recording.outputs = forward(full)
        finally:
            self._recording = None
        return recording

    def host(self, op: Callable[..., None], *tensors: Tensor) -> None:
        if self._recording:
            self._recording.pause_for(op, tensors)
        else:
            op(*tensors)

    def blank(self, like: Tensor, width: int) -> Tensor:
        return self._allocate(like, width)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return self._map_rows("embed", tokens, cast(CpuMatrix, table).native.inputs, table)

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return self._map_rows("take_rows", indices, x.shape[1], x)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        width = cast(CpuMatrix, weight).native.outputs
        return self._map_rows("linear", x, width, norm, weight, float(scale), residual)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        cache: KVStorage,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        shard: Shard = WHOLE,
    ) -> Tensor:
        assert isinstance(cache, CpuKV)
        width = qkv.shape[1] - 2 * cache.heads * cache.head_size
        rotation = None if rotations is None else Rotation(rotations, 0, interleaved=False)
        arguments = (query_norm, key_norm, rotation, batch.positions, batch.kv_slots, cache, shard)
        return self._map_rows("rotate_and_store", qkv, width, *arguments)

    def attend(
        self,
        queries: Tensor,
        cache: KVStorage,
        batch: Batch,
        softmax: Softmax,
        shard: Shard = WHOLE,
    ) -> Attended:
        size = cast(CpuKV, cache).head_size
        out = self._attended(queries, queries.shape[1] // size, size, shard)
        inputs = (queries, cache, _with_floats(softmax), shard)
        self._issue("attend", self._layout(batch), *inputs, *out)
        return out

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        batch: Batch,
        bias: Tensor | None = None,
        table: Tensor | None = None,
        gains: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        choices, weights = (self._allocate(logits, routing.chosen) for _ in range(2))
        grouping = (routing.groups, routing.groups_kept, routing.ranked_by)
        rule = (routing.scoring, *grouping, routing.normalize, float(routing.scale))
        inputs = (self._rows_of(logits), batch.tokens, logits)
        self._issue("route", *inputs, *rule, bias, table, gains, choices, weights)
        return choices, weights

    def routed_linear(
        self, x: Tensor, stack: Stack, choices: Tensor | None = None, first: int | None = None
    ) -> Tensor:
        assert isinstance(stack, CpuStack)
        width = stack.outputs * (stack.size if choices is None else choices.shape[1])
        return self._map_rows("routed_linear", x, width, stack, choices, first or 0)

    def combine(
        self, x: Tensor, count: int, weights: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self._map_rows("combine", x, x.shape[1] // count, weights, residual)

    def store_rows(self, x: Tensor, cache: RowStorage, batch: Batch) -> None:
        self._issue("store_rows", self._layout(batch), x, cache)

    def keep_rows(self, cache: RowStorage, batch: Batch, x: Tensor | None = None) -> None:
        self._issue("keep_rows", self._layout(batch), cache, x)

    def convolve(
        self, x: Tensor, history: RowStorage, convolution: Convolution, batch: Batch
    ) -> Tensor:
        out = self._allocate(x, x.shape[1])
        self._issue("convolve", self._layout(batch), x, history, convolution, out)
        return out

    def recur(
        self,
        x: Tensor,
        history: RowStorage,
        convolution: Convolution,
        rule: Recurrence,
        states: Tensor,
        batch: Batch,
    ) -> Tensor:
        out = self._allocate(x, len(rule.rates) * rule.value_size)
        spans = (self._layout(batch), batch.bases, batch.settled)
        self._issue("recur", *spans, x, history, convolution, rule, states, out)
        return out

    def compress(
        self,
        states: RowStorage,
        position_bias: Tensor,
        norm: Norm | None,
        rotation: Rotation | None,
        entries: RowStorage,
        batch: Batch,
    ) -> None:
        recipe = (position_bias, norm, rotation)
        self._issue("compress", self._layout(batch), states, *recipe, entries)

    def select_top(
        self,
        queries: Tensor,
        weights: Tensor | None,
        keys: RowStorage,
        count: int,
        batch: Batch,
        block: int = 0,
    ) -> Tensor:
        out = self._allocate(queries, count)
        self._issue("select_top", self._layout(batch), queries, weights, keys, block, out)
        return out

    def ungroup(
        self, selected: Tensor, ratio: int, batch: Batch, own_apart: bool = False
    ) -> Tensor:
        width = (selected.shape[1] + 1) * ratio - (not own_apart)
        return self._map_rows("ungroup", selected, width, batch.positions, ratio, own_apart)

    def attend_rows(
        self,
        queries: Tensor,
        batch: Batch,
        softmax: Softmax,
        value_width: int,
        recent: RowStorage | None = None,
        entries: RowStorage | None = None,
        selected: Tensor | None = None,
    ) -> Attended:
        heads = queries.shape[1] // row_width(softmax, recent, entries)
        out = self._attended(queries, heads, value_width, entries.shard if entries else WHOLE)
        inputs = (queries, _with_floats(softmax), recent, entries, selected)
        self._issue("attend_rows", self._layout(batch), *inputs, *out)
        return out

    def hyper_gates(self, mix: HyperMix, streams: int) -> Tensor:
        out = self._allocate(mix.mix, streams)
        self._issue("hyper_gates", self._rows_of(mix.mix), mix, out)
        return out

    def hyper_merge(
        self, streams: Tensor, update: Tensor, mix: HyperMix, iterations: int
    ) -> Tensor:
        return self._map_rows("hyper_merge", streams, streams.shape[1], update, mix, iterations)

    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]:
        tokens = np.empty(len(draws), np.int32)
        self._issue("sample", logits, draws.view(np.uint8), tokens)
        return tokens.tolist()

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = torch.empty(len(logits), dtype=torch.float32)
        self._issue("log_sum_exp", logits, out)
        return out

    def _place(self, positions: Tensor | None, heads: int, parts: Sequence[HeadPart]) -> Tensor:
        columns = [range(part.x.shape[1] // heads)[part.columns] for part in parts]
        out, column = self._allocate(parts[0].x, heads * sum(map(len, columns))), 0
        for (x, _, *treatment), taken in zip(parts, columns):
            source = (positions, heads, x, taken.start, len(taken))
            self._issue("place", self._rows_of(x), *source, *treatment, column, out)
            column += len(taken)
        return out

    def _elementwise(self, x: Tensor, formula: Elementwise) -> Tensor:
        return self._map_rows("elementwise", x, x.shape[1], *formula)

    def _attended(self, queries: Tensor, heads: int, size: int, shard: Shard) -> Attended:
        values = self._allocate(queries, heads * size)
        return Attended(values, None if shard == WHOLE else self._allocate(queries, heads))

    def _layout(self, batch: Batch) -> tuple[object, ...]:
        counters = (self._rows_of(batch.tokens), self._rows_of(batch.slots))
        spans = (batch.span_starts, batch.slots, batch.positions)
        return (*counters, *spans, batch.block_tables, batch.block_size)

    def _map_rows(self, op: str, x: Tensor, width: int, *arguments: object) -> Tensor:
        """For an op that makes one row of `width` floats from each row of `x`."""
        out = self._allocate(x, width)
        self._issue(op, self._rows_of(x), x, *arguments, out)
        return out

    def _rows_of(self, x: Tensor) -> Counter:
        return self._recording.rows_of(x) if self._recording else np.array([len(x)], np.int32)

    def _allocate(self, like: Tensor, width: int) -> Tensor:
        if self._recording:
            return self._recording.allocate(like, width)
        return self._buffers.lease(len(like), width)

    def _issue(self, op: str, *arguments: object) -> None:
        if self._recording:
            getattr(self._recording.program, op)(*map(_as_native, arguments))
        else:
            _run(self._executor, op, *arguments)


def _run(executor: _native.Executor, op: str, *arguments: object) -> None:
    program = _native.Program()
    getattr(program, op)(*map(_as_native, arguments))
    executor.run(program)


def _with_floats(softmax: Softmax) -> Softmax:
    """The bindings convert nothing, and a config may give these as integers."""
    return softmax._replace(scale=float(softmax.scale), soft_cap=float(softmax.soft_cap or 0))


def _as_native(argument: object) -> object:
    if isinstance(argument, Tensor):
        return argument.numpy()
    if isinstance(argument, tuple):
        return tuple(map(_as_native, argument))
    if isinstance(argument, RowStorage):
        data, scales = argument.data, argument.scales
        codes = data.view(torch.uint8).numpy()
        scale_bytes = None if scales is None else scales.view(torch.uint8).numpy()
        sizes = (argument.width, argument.ratio, argument.ring, argument.fresh)
        return _native.RowStorage(
            codes, kernel_name(data.dtype), *sizes, scale_bytes, argument.shard
        )
    return argument.native if isinstance(argument, (CpuMatrix, CpuStack, CpuKV)) else argument
