"""Hands each op to the native kernels: at once, or into a recording."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.base import Backend, Forward, Norm, Partial
from outrider.ops.cpu import _native, packing
from outrider.ops.cpu._native import Program
from outrider.ops.cpu.buffers import Buffers
from outrider.ops.cpu.cache import Cache
from outrider.ops.cpu.packing import TILE, Matrix
from outrider.ops.cpu.recording import Counter, Recording
from outrider.ops.pages import Arena, untouched_zeros
from outrider.ops.regions import Indices, Region
from outrider.ops.shard import WHOLE, Shard
from outrider.quant.quantized import GROUP_SIZES, Quantized

QUANTIZED_ROWS_AT_A_TIME = 256


def instruction_set() -> str:
    available = _native.instruction_sets()
    chosen = os.environ.get("OUTRIDER_INSTRUCTION_SET", available[0])
    if chosen not in available:
        raise ValueError(
            f"OUTRIDER_INSTRUCTION_SET is {chosen!r}, but this processor runs only "
            + ", ".join(available)
        )
    return chosen


class CpuBackend(Backend):
    device = torch.device("cpu")
    cache_alignment = TILE

    def __init__(self, threads: int) -> None:
        self._executor = _native.Executor(threads, instruction_set())
        self._arena = Arena()
        self._buffers = Buffers()
        self._recording: Recording | None = None

    def quantize(self, weight: Tensor, bits: int) -> Quantized:
        (outputs, inputs), group = weight.shape, GROUP_SIZES[bits]
        groups, rows = -(-inputs // group), QUANTIZED_ROWS_AT_A_TIME
        codes = torch.empty(outputs, groups * group, dtype=torch.uint8)
        scales = torch.empty(outputs, groups, dtype=torch.float32)
        widened = torch.zeros(rows, groups * group, dtype=torch.float32)
        stored = _native.Format[f"int{bits}"]
        for source, *results in zip(weight.split(rows), codes.split(rows), scales.split(rows)):
            widened[: len(source), :inputs] = source
            self._issue(Program.quantize, widened[: len(source)], stored, group, *results)
        return Quantized(codes, scales.half(), bits, inputs)

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, gated: bool = False
    ) -> Matrix:
        return packing.pack(weight, bias, gated, self._arena)

    def pack_parts(self, parts: Sequence[Quantized], bias: Tensor | None = None) -> Matrix:
        return packing.pack_parts(parts, bias, self._arena)

    def allocate_cache(
        self, kv_slots: int, heads: int, head_size: int, dtype: torch.dtype
    ) -> Cache:
        return Cache(kv_slots, heads, head_size, dtype)

    def locate_blocks(self, cache: Cache, blocks: Indices, size: int) -> list[Region]:
        return cache.locate_blocks(blocks, size)

    def _reader(self, size: int) -> Callable[[], object]:
        data = untouched_zeros(size, huge=True).numpy()
        data.fill(1)
        return lambda: self._issue(Program.stream, data)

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

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return self._map_rows(Program.embed, tokens, table.native.inputs, table.native)

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return self._map_rows(Program.take_rows, indices, x.shape[1], x)

    def join(self, *parts: tuple[Tensor, Norm | None]) -> Tensor:
        out, column = self._allocate(parts[0][0], sum(x.shape[1] for x, _ in parts)), 0
        for x, norm in parts:
            self._issue(Program.place, self._rows_of(x), x, norm, column, out)
            column += x.shape[1]
        return out

    def linear(
        self, x: Tensor, weight: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        matrix, bias = weight
        return self._map_rows(Program.linear, x, matrix.outputs, norm, matrix, bias, residual)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: Cache,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        shard: Shard = WHOLE,
    ) -> Tensor:
        width = qkv.shape[1] - 2 * cache.native.heads * cache.native.head_size
        arguments = (query_norm, key_norm, rotations, batch.positions, batch.kv_slots, cache.native)
        return self._map_rows(Program.rotate_and_store, qkv, width, *arguments, shard)

    def attend(
        self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        out = self._allocate(queries, queries.shape[1])
        self._attend(queries, cache, batch, scale, window, WHOLE, out, None)
        return out

    def attend_shard(
        self,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        scale: float,
        window: int | None,
        shard: Shard,
    ) -> Partial:
        width, size = queries.shape[1], cache.native.head_size
        partial = Partial(self._allocate(queries, width), self._allocate(queries, width // size))
        self._attend(queries, cache, batch, scale, window, shard, *partial)
        return partial

    def _attend(self, queries: Tensor, cache: Cache, batch: Batch, *arguments: Any) -> None:
        layout = (batch.span_starts, batch.slots, batch.positions, batch.block_tables)
        inputs = (self._rows_of(batch.slots), queries, cache.native, *layout, batch.block_size)
        self._issue(Program.attend, *inputs, *arguments)

    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]:
        tokens = np.empty(len(draws), np.int32)
        self._issue(Program.sample, logits, draws.view(np.uint8), tokens)
        return tokens.tolist()

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = torch.empty(len(logits), dtype=torch.float32)
        self._issue(Program.log_sum_exp, logits, out)
        return out

    def _map_rows(self, op: Callable[..., None], x: Tensor, width: int, *arguments: Any) -> Tensor:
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

    def _issue(self, op: Callable[..., None], *arguments: Any) -> None:
        program = self._recording.program if self._recording else Program()
        op(program, *map(_as_buffer, arguments))
        if not self._recording:
            self._executor.run(program)


def _as_buffer(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_as_buffer, argument))
    return argument.numpy() if isinstance(argument, Tensor) else argument
