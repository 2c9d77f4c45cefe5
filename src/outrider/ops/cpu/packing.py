"""Gives the kernels their matrices: as panels in the arena, or in a packed model's own pages."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from outrider.ops.cpu import _native
from outrider.ops.cpu.sockets import NumaNode
from outrider.ops.interface import Ops
from outrider.ops.pages import Arena
from outrider.ops.types import Activation, Curve, Matrix, Stack
from outrider.quant.arrangements import Moves, for_kernels, moves_between
from outrider.quant.blocks import Blocks
from outrider.quant.codebooks import codebook
from outrider.quant.layouts import Layout
from outrider.quant.panels import FLOAT_GROUP, Format, Panels, group_size, item_widths, panels_shape
from outrider.quant.stored import Stored, concatenate, format_of, gains_of

TILE = _native.TILE
NO_DATA = torch.empty(0)


@dataclass
class CpuMatrix(Matrix):
    native: _native.Matrix
    halves: list[Tensor]  # [NUMA nodes, panels, blocks, bytes]
    parts: list[Panels]  # without their data: the whole, or the gate and up rows
    bias: Tensor | None
    activation: Activation | None

    def copied_to(self, ops: Ops) -> Matrix:
        """The bytes travel as they lie, and are rearranged on the other device."""
        counts = [-(-part.shape[0] // TILE) for part in self.parts]
        wanted = counts[0] if len(counts) > 1 else -(-counts[0] // 2)
        halves = [torch.cat([x.to(ops.device) for x in half])[:wanted] for half in self.halves]
        data = halves if len(counts) > 1 else [torch.cat(halves)[: counts[0]]]
        parts = [replace(part, data=each) for part, each in zip(self.parts, data)]
        return ops.pack_parts(parts, self.bias, self.activation)


@dataclass
class CpuStack(Stack):
    native: _native.Stack
    size: int
    outputs: int


def kernel_name(format: Format) -> str:
    if isinstance(format, torch.dtype):
        return str(format).removeprefix("torch.")
    return format.name or f"{'fp' if format.floating else 'int'}{format.bits}"


class Packer:
    def __init__(self, issue: Callable[..., None], nodes: list[NumaNode]) -> None:
        self._issue = issue  # runs a native op
        self.arena = Arena([node.attract for node in nodes])

    def matrix(
        self, parts: Sequence[Stored], bias: Tensor | None, activation: Activation | None
    ) -> CpuMatrix:
        curve, *second_curve = activation.curves if activation else [Curve()]
        gated, gains = bool(second_curve), gains_of(parts)
        rows = sum(part.shape[0] for part in parts)
        outputs = rows // 2 if gated else rows
        if gated and len(parts) == 1:
            parts = [parts[0][:outputs], parts[0][outputs:]]
        joined = [self._joined([part]) for part in parts] if gated else [self._joined(parts)]
        first = joined[0]
        whole = [each.data for each in joined] if gated else first.data.tensor_split(2)
        spare = (1 if gated else 2) * len(whole[0]) * TILE - outputs
        is_mapped = all(isinstance(part, Panels) for part in parts)
        halves = (
            [x[None] for x in whole] if is_mapped or self.arena.nodes == 1 else self._spread(whole)
        )
        by_lane = [
            None if each is None else pad(each.view(-1, outputs), (0, spare)).flatten()
            for each in (bias, gains)
        ]
        layout = first.format if isinstance(first.format, Layout) else None
        table = _tables(layout) if layout and layout.has_codebook else None
        arrays = [None if x is None else x.numpy() for x in (*halves, *by_lane, first.order, table)]
        shape = (outputs, first.shape[1], first.lead, group_size(first.format))
        finish = (
            bool(layout and layout.has_offsets),
            tuple(curve),
            tuple(second_curve[0]) if gated else None,
        )
        native = _native.Matrix(*arrays, kernel_name(first.format), *shape, *finish)
        return CpuMatrix(
            native, halves, [replace(x, data=NO_DATA) for x in joined], bias, activation
        )

    def interleave(self, weight: Stored, out: Tensor) -> Panels:
        """`out` has the size that `panels_bytes` gives."""
        format, (outputs, inputs) = format_of(weight), weight.shape
        if isinstance(weight, Panels):
            return replace(weight, data=out.view(weight.data.shape).copy_(weight.data))
        if isinstance(weight, Tensor):
            padded = pad(weight, (0, -inputs % FLOAT_GROUP)) if inputs % FLOAT_GROUP else weight
            values = padded if padded.stride(1) == 1 else padded.contiguous()
            sections = [values.unflatten(1, (-1, FLOAT_GROUP)).view(torch.uint8)]
            moves, lead, order = _staying(FLOAT_GROUP * weight.itemsize // 4), 0, None
        else:
            blocks = Blocks.of(weight)
            sections, lead, order = list(blocks.sections), blocks.lead, blocks.order
            moves = moves_between(blocks.arrangement, for_kernels(blocks.layout))
        data = out.view(panels_shape(format, outputs, lead + inputs))
        self._issue("interleave", [x.numpy() for x in sections], *moves, _items(format), data)
        return Panels(data, format, (outputs, inputs), lead, order, gains_of([weight]))

    def _spread(self, halves: Sequence[Tensor]) -> list[Tensor]:
        """Gives each NUMA node the run of each half's panels that its threads multiply."""
        shape = (-(-len(halves[0]) // self.arena.nodes), *halves[0].shape[1:])
        spread = self.arena.take(2 * math.prod(shape)).unflatten(1, (2, *shape)).unbind(1)
        for half, places in zip(halves, spread):
            for run, place in zip(half.split(shape[0]), places):
                place[: len(run)] = run
        return list(spread)

    def _joined(self, parts: Sequence[Stored]) -> Panels:
        if any(part.shape[0] % TILE for part in parts[:-1]):  # two would share a panel
            parts = [concatenate(parts)]
        panels = [part for part in parts if isinstance(part, Panels)]
        if len(panels) < len(parts) or not all(_follows(*pair) for pair in pairwise(panels)):
            sizes = [panels_bytes(part) for part in parts]
            if self.arena.nodes == 1:
                spaces = self.arena.take(sum(sizes))[0].split(sizes)
            else:  # only until it is spread
                spaces = torch.empty(sum(sizes), dtype=torch.uint8).split(sizes)
            panels = [self.interleave(part, space) for part, space in zip(parts, spaces)]
        first, count = panels[0], sum(len(each.data) for each in panels)
        data = first.data.as_strided((count, *first.data.shape[1:]), first.data.stride())
        return replace(first, data=data, shape=(sum(x.shape[0] for x in panels), first.shape[1]))


def panels_bytes(weight: Stored) -> int:
    lead = weight.lead if isinstance(weight, Blocks | Panels) else 0
    return math.prod(panels_shape(format_of(weight), weight.shape[0], lead + weight.shape[1]))


def _follows(before: Panels, after: Panels) -> bool:
    a, b = before.data, after.data
    in_one_file = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return in_one_file and b.storage_offset() == a.storage_offset() + len(a) * a.stride(0)


@functools.cache
def _tables(layout: Layout) -> Tensor:
    """As `Codebook` in csrc/matrix.h has them."""
    table, kind = codebook(layout), layout.superblock
    points, fold = table[4:], 14 if kind and kind.span == 8 else 12
    folded = (points | points >> fold).to(torch.int16)
    return torch.cat([folded.view(torch.uint8), table.view(torch.uint8)]).view(torch.uint32)


@functools.cache
def _items(format: Format) -> NDArray[np.int32]:
    return np.array(item_widths(format), np.int32)


@functools.cache
def _staying(words: int) -> Moves:
    steps = [(word, word, 0, 0, 0xFFFFFFFF) for word in range(words)]
    return Moves(np.array(steps, np.uint32), np.zeros(words, np.uint32))
