"""ggml's block formats, unpacked into codes, scales and offsets with their values unchanged.

A K-quant's two levels of scales are multiplied out, which rounds them to float16.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray
from torch import Tensor

from outrider.quant.quantized import GROUP_SIZES, Layout, Quantized

Bytes = NDArray[np.uint8]  # with a row for each block
Floats = NDArray[Any]
# Codes, scales, and the weights that code 0 stands for, unless they follow from the scales
Unpacked = tuple[Bytes, Floats, Floats | None]

FLOAT_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
WEIGHTS_AT_A_TIME = 1 << 18  # keeps the temporaries in the processor's cache


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each run of bytes holds one run of codes in its lowest bits, the next above those, ..."""
    words = np.ascontiguousarray(data).view(np.uint64)
    mask, runs = np.uint64(0x0101010101010101 * (2**bits - 1)), f"V{run}"
    fields = [(words >> np.uint64(shift) & mask).view(runs) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).view(np.uint8).reshape(len(data), -1)


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _five_bits(data: Bytes) -> Bytes:
    high = np.unpackbits(np.ascontiguousarray(data[:, :4]).ravel(), bitorder="little")
    return _fields(data[:, 4:], 4, 16) | high.reshape(len(data), -1) * np.uint8(16)


def _k_scales(blocks: Bytes) -> tuple[Floats, Floats]:
    """Eight 6-bit scales and as many minima, in twelve bytes."""
    scales, minima, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return (
        _half(blocks, 0) * np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        -_half(blocks, 2) * np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4]),
    )


def _q4_0(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, 2:], 4, 16), _half(blocks, 0), None


def _q4_1(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Bytes) -> Unpacked:
    return _five_bits(blocks[:, 2:]), _half(blocks, 0), None


def _q5_1(blocks: Bytes) -> Unpacked:
    return _five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q8_0(blocks: Bytes) -> Unpacked:
    return np.ascontiguousarray(blocks[:, 2:]) ^ np.uint8(128), _half(blocks, 0), None


def _q4_k(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, 16:], 4, 32), *_k_scales(blocks)


def _q5_k(blocks: Bytes) -> Unpacked:
    high = _fields(blocks[:, 16:48], 1, 32) * np.uint8(16)
    return _fields(blocks[:, 48:], 4, 32) | high, *_k_scales(blocks)


def _q6_k(blocks: Bytes) -> Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * np.uint8(16)
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _mxfp4(blocks: Bytes) -> Unpacked:
    exponents = blocks[:, :1].astype(np.int32) - 127
    return _fields(blocks[:, 1:], 4, 16), np.ldexp(np.float32(1), exponents.clip(max=15)), None


class Native(NamedTuple):
    layout: Layout
    unpack: Callable[[Bytes], Unpacked]


NATIVE = {
    "Q4_0": Native(Layout(4, 32), _q4_0),
    "Q4_1": Native(Layout(4, 32, has_offsets=True), _q4_1),
    "Q5_0": Native(Layout(5, 32), _q5_0),
    "Q5_1": Native(Layout(5, 32, has_offsets=True), _q5_1),
    "Q8_0": Native(Layout(8, 32), _q8_0),
    "Q4_K": Native(Layout(4, 32, has_offsets=True), _q4_k),
    "Q5_K": Native(Layout(5, 32, has_offsets=True), _q5_k),
    "Q6_K": Native(Layout(6, 16), _q6_k),
    "MXFP4": Native(Layout(4, 32, floating=True), _mxfp4),
}


def is_block_type(dtype: str | None) -> bool:
    return dtype in GGMLQuantizationType.__members__ and block_size(str(dtype))[0] > 1


def block_size(dtype: str) -> tuple[int, int]:
    """In weights and in bytes."""
    if dtype in FLOAT_NAMES.values():
        return 1, getattr(torch, dtype).itemsize
    return GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]


def stored_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    weights, size = block_size(dtype)
    return math.prod(shape) // weights * size


def type_name(number: int, key: str, width: int) -> str:
    """Refuses a type that cannot be read."""
    name = next((kind.name for kind in GGMLQuantizationType if kind == number), f"number {number}")
    if name in FLOAT_NAMES:
        return FLOAT_NAMES[name]
    if not (is_block_type(name) and _can_dequantize(name)):
        raise ValueError(f"{key} has the type {name}, which is not supported; try Q4_K_M or Q8_0")
    if width % block_size(name)[0]:
        raise ValueError(f"the rows of {key} are not whole blocks of {name}")
    return name


@functools.cache
def _can_dequantize(dtype: str) -> bool:
    try:
        dequantize(np.zeros((1, block_size(dtype)[1]), np.uint8), GGMLQuantizationType[dtype])
    except NotImplementedError:
        return False
    return True


def nearest_layout(dtype: str) -> Layout:
    """For a type with no layout of its own, the narrowest that has more bits than it."""
    if dtype in NATIVE:
        return NATIVE[dtype].layout
    weights, size = block_size(dtype)
    bits = min((bits for bits in GROUP_SIZES if bits > 8 * size / weights), default=8)
    return Layout(bits, GROUP_SIZES[bits])


def unpack(rows: Tensor, dtype: str) -> Tensor | Quantized:
    """From rows of whole blocks. A type with no layout of its own gives floats."""
    per_block, size = block_size(dtype)
    inputs = rows.shape[1] // size * per_block
    step = max(1, WEIGHTS_AT_A_TIME // inputs)
    if dtype not in NATIVE:
        values = torch.empty(len(rows), inputs)
        for source, target in zip(rows.split(step), values.split(step)):
            target.numpy()[:] = dequantize(source.contiguous().numpy(), GGMLQuantizationType[dtype])
        return values
    layout, unpack_blocks = NATIVE[dtype]
    scales = torch.empty(len(rows), inputs // layout.group_size, dtype=torch.float16)
    offsets = torch.empty_like(scales) if layout.has_offsets else None
    codes = torch.empty(len(rows), inputs, dtype=torch.uint8)
    weight = Quantized(codes, scales, layout.bits, inputs, layout.floating, offsets)
    for start in range(0, len(rows), step):
        some = weight[start : start + step]
        found, steps, lowest = unpack_blocks(rows[start : start + step].numpy().reshape(-1, size))
        _fill(some.codes, found)
        _fill(some.scales, steps)
        if some.offsets is not None and lowest is not None:
            _fill(some.offsets, lowest + 2 ** (layout.bits - 1) * steps)
    return weight


def _fill(target: Tensor, values: NDArray[Any]) -> None:
    target.copy_(torch.from_numpy(values).reshape(target.shape))
