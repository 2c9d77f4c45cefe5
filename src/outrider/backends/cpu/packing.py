"""Weights in the order that csrc/kernels/formats.h streams them.

Outputs go 16 to a panel, in two halves with equally many panels, and inputs go in groups. A block
is one panel's part of one group:

    floats   [input][16 outputs]
    int8     [4 inputs at a time][16 outputs][4 codes], then 16 float16 scales
    int4     the same, with the next four inputs' codes in the high nibbles
    fp8      [input][16 outputs], then 16 float32 scales
    fp4      the same, with the next input's codes in the high nibbles and bfloat16 scales
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from outrider.backends.cpu import _native
from outrider.backends.pages import Arena
from outrider.backends.quantized import Quantized

TILE = _native.TILE
FLOAT_GROUP = 32
PANELS_AT_A_TIME = 16  # keeps the temporaries in the processor's cache


class Matrix(NamedTuple):
    native: _native.Matrix
    bias: NDArray[np.float32] | None


def format_of(dtype: torch.dtype) -> _native.Format:
    return _native.Format[str(dtype).removeprefix("torch.")]


def pack(weight: Tensor | Quantized, bias: Tensor | None, gated: bool, arena: Arena) -> Matrix:
    if isinstance(weight, Quantized):
        (rows, inputs), group = weight.shape, weight.group_size
        stored = _native.Format[f"{'fp' if weight.floating else 'int'}{weight.bits}"]
        bytes_per_output = group * weight.bits // 8 + weight.scales.itemsize
    else:
        (rows, inputs), group = weight.shape, FLOAT_GROUP
        stored, bytes_per_output = format_of(weight.dtype), group * weight.itemsize
    order = _panel_rows(rows, gated)
    blocks = arena.take(len(order), -(-inputs // group), TILE * bytes_per_output)
    for panels, indices in zip(blocks.split(PANELS_AT_A_TIME), order.split(PANELS_AT_A_TIME)):
        if isinstance(weight, Quantized):
            _fill_quantized(panels, weight, indices)
        else:
            _interleave(panels, pad(_take(weight, indices), (0, -inputs % group)))
    outputs = rows // 2 if gated else rows
    native = _native.Matrix(blocks.numpy(), stored, outputs, inputs, group, gated)
    return Matrix(native, None if bias is None else bias[order].flatten().numpy())


def _panel_rows(rows: int, gated: bool) -> Tensor:
    """The row in each lane, as [panel, lane]. Spare lanes repeat a row, and are not read."""
    if not gated:
        return _padded_range(rows, 2 * TILE).view(-1, TILE)
    gates = _padded_range(rows // 2, TILE).view(-1, TILE)
    return torch.cat([gates, gates + rows // 2])


def _padded_range(count: int, multiple: int) -> Tensor:
    return torch.arange(count + -count % multiple).clamp(max=count - 1)


def _take(matrix: Tensor, indices: Tensor) -> Tensor:
    return matrix.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _fill_quantized(blocks: Tensor, weight: Quantized, indices: Tensor) -> None:
    items = _take(weight.codes, indices).view(torch.uint8 if weight.floating else torch.int32)
    if weight.bits == 4:
        items = items[..., 0::2] | items[..., 1::2] << 4
    scale_bytes = TILE * weight.scales.itemsize
    _interleave(blocks[..., :-scale_bytes], items)
    _interleave(blocks[..., -scale_bytes:], _take(weight.scales, indices))


def _interleave(blocks: Tensor, items: Tensor) -> None:
    """[panel, lane, group * item] -> [panel, group, item * lane]"""
    target = blocks.view(items.dtype).unflatten(2, (-1, TILE))
    target.copy_(items.unflatten(2, (blocks.shape[1], -1)).permute(0, 2, 3, 1))
