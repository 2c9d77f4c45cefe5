"""Weights in the order that the CPU kernels stream them, and that packed models store.

Outputs go 16 to a panel, and spare lanes repeat the last one. A panel is a series of blocks. A
block is one row's block, in the kernels' arrangement, cut into items, and each item is followed by
the same item of the panel's other rows:

    floats     32 inputs, each an item
    FP8        each code, then the scale
    integers   32-bit words of codes, flags and steps; then the scale, and any offset
"""

import functools
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from outrider.quant.arrangements import for_kernels
from outrider.quant.blocks import Blocks
from outrider.quant.layouts import Layout
from outrider.quant.quantized import Quantized

LANES, FLOAT_GROUP = 16, 32

Format = Layout | torch.dtype


def group_size(format: Format) -> int:
    return format.group_size if isinstance(format, Layout) else FLOAT_GROUP


@functools.cache
def item_widths(format: Format) -> tuple[int, ...]:
    """In bytes."""
    if isinstance(format, torch.dtype):
        return (format.itemsize,) * FLOAT_GROUP
    floats = [bits // 8 for count, bits in format.fields.values() if count == 1]
    rest = format.block_bytes - sum(floats)
    if format.floating and format.bits == 8:
        return (*[1] * rest, *floats)
    return (*[4] * (rest // 4), *[2] * (rest % 4 // 2), *floats)


def panels_shape(format: Format, outputs: int, columns: int) -> tuple[int, int, int]:
    return -(-outputs // LANES), -(-columns // group_size(format)), LANES * sum(item_widths(format))


@dataclass(frozen=True)
class Panels:
    """Taking rows or columns gives a view wherever a kernel could read one."""

    data: Tensor  # uint8 [panels, blocks, bytes]
    format: Format
    shape: tuple[int, int]
    lead: int = 0  # these three as in `Blocks`
    order: Tensor | None = None
    gains: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Panels | Tensor | Blocks":
        if isinstance(rows, Tensor):
            return self.by_rows()[rows]
        start, stop, _ = rows.indices(self.shape[0])
        first, skipped = divmod(start, LANES)
        shape = (stop - first * LANES, self.shape[1])
        gains = None if self.gains is None else self.gains[first * LANES : stop]
        part = replace(self, data=self.data[first : -(-stop // LANES)], shape=shape, gains=gains)
        return part.by_rows()[skipped:] if skipped else part

    def columns(self, taken: range) -> "Panels | Tensor | Quantized | Blocks":
        if taken == range(self.shape[1]):
            return self
        start, size = self.lead + taken.start, group_size(self.format)
        keeps_blocks = isinstance(self.format, Layout) and self.format.name
        if self.order is None and (keeps_blocks or start % size == 0):
            data = self.data[:, start // size : -(-(start + len(taken)) // size)]
            return replace(self, data=data, shape=(self.shape[0], len(taken)), lead=start % size)
        whole = self.by_rows()
        if isinstance(whole, Tensor):
            return whole[:, taken.start : taken.stop]
        return whole.columns(taken)

    def by_rows(self) -> Tensor | Blocks:
        (outputs, inputs), pieces, at = self.shape, [], 0
        for width, items in groupby(item_widths(self.format)):
            size = LANES * width * len(list(items))
            lanes = self.data[..., at : at + size].unflatten(2, (-1, LANES, width))
            pieces.append(lanes.permute(0, 3, 1, 2, 4).flatten(3))
            at += size
        rows = torch.cat(pieces, dim=3).flatten(0, 1)[:outputs]
        if isinstance(self.format, torch.dtype):
            return rows.flatten(1).view(self.format)[:, :inputs]
        return Blocks((rows,), for_kernels(self.format), inputs, self.lead, self.order, self.gains)
