"""Weights in the order that csrc/kernels/formats.h streams them.

Outputs go 16 to a panel, in two halves with equally many panels, and inputs go in groups. A block
is one panel's part of one group:

    floats   [input][16 outputs]
    int8     [4 inputs at a time][16 outputs][4 codes], then 16 float16 scales
    int4     the same, with the next four inputs' codes in the high nibbles
    int5, 6  their low four bits as int4, then [16 outputs][4 bytes] with the bits above those
    mxfp4    as int4
    fp8      [input][16 outputs], then 16 float32 scales
    fp4      the same, with the next input's codes in the high nibbles and bfloat16 scales

Integers with offsets have 16 of them, as float16, at the end of each block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.ops.cpu import _native
from outrider.ops.pages import Arena
from outrider.ops.types import Activation, Matrix, Stack
from outrider.quant.quantized import Quantized

TILE = _native.TILE
FLOAT_GROUP = 32
PANELS_AT_A_TIME = 16  # keeps the temporaries in the processor's cache


@dataclass
class CpuMatrix(Matrix):
    native: _native.Matrix


@dataclass
class CpuStack(Stack):
    native: _native.Stack
    size: int
    outputs: int


def format_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def pack(
    parts: Sequence[Tensor | Quantized],
    bias: Tensor | None,
    activation: Activation | None,
    arena: Arena,
) -> _native.Matrix:
    """One matrix of the parts' rows, with each part in its own format."""
    weight, *rest = parts
    function, gated, limit = activation or ("identity", False, math.inf)
    has_offsets, inputs_order = False, None
    if isinstance(weight, Quantized):
        (rows, inputs), group = weight.shape, weight.group_size
        stored, has_offsets = _quantized_format(weight), weight.offsets is not None
        inputs_order = None if weight.order is None else weight.order.numpy()
        bytes_per_output = round(group * weight.layout.bytes_per_weight)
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
    below = pack(rest, None if bias is None else bias[rows:], activation, arena) if rest else None
    padded_bias = None if bias is None else bias[order].flatten().numpy()
    shape = (rows // 2 if gated else rows, inputs, group)
    finish = (function, gated, float(limit), padded_bias)
    return _native.Matrix(blocks.numpy(), stored, *shape, *finish, has_offsets, inputs_order, below)


def _quantized_format(weight: Quantized) -> str:
    if not weight.floating:
        return f"int{weight.bits}"
    is_exact = weight.scales.dtype != torch.float16
    return f"fp{weight.bits}" if is_exact else "mxfp4"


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
    by_input = weight.floating and weight.scales.dtype != torch.float16
    items = _take(weight.codes, indices).view(torch.uint8 if by_input else torch.int32)
    sections = _bit_planes(items, weight.bits)
    sections += [
        _take(each, indices) for each in (weight.scales, weight.offsets) if each is not None
    ]
    sizes = [TILE * each.shape[2] // blocks.shape[1] * each.itemsize for each in sections]
    for target, section in zip(blocks.split(sizes, dim=2), sections):
        _interleave(target, section)


def _bit_planes(items: Tensor, bits: int) -> list[Tensor]:
    """An item is one code, or four in a word."""
    if bits == 8:
        return [items]
    low = items & 0x0F0F0F0F if bits > 4 else items
    planes = [low[..., 0::2] | low[..., 1::2] << 4]
    if high_bits := bits - 4:
        # The fields do not overlap, so their sum joins them.
        high = ((items ^ low) >> 4).unflatten(2, (-1, 8 // high_bits))
        places = torch.arange(0, 8, high_bits, dtype=torch.int32)
        planes.append((high << places).sum(3, dtype=torch.int32))
    return planes


def _interleave(blocks: Tensor, items: Tensor) -> None:
    """[panel, lane, group * item] -> [panel, group, item * lane]"""
    target = blocks.view(items.dtype).unflatten(2, (-1, TILE))
    target.copy_(items.unflatten(2, (blocks.shape[1], -1)).permute(0, 2, 3, 1))
