"""Weights as the kernels read them.

A matrix is row-major, [outputs, inputs]. A gated one alternates gate and up rows, so that a tile
of the product holds both factors of an output. 8-bit codes take a byte, and 4-bit ones go two to a
byte, low nibble first. All other layouts keep their blocks: see blocks.py.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from outrider.ops.cuda.blocks import Packing, field_words, load_blocks, packing_of
from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.rows import gather
from outrider.ops.cuda.target import Target, Tiling
from outrider.ops.types import Activation, Curve, Matrix, Stack
from outrider.quant.blocks import Blocks
from outrider.quant.codebooks import codebook
from outrider.quant.layouts import FP4, NVFP4, Layout
from outrider.quant.stored import Rows


@dataclass(frozen=True)
class CudaMatrix(Matrix):
    values: Tensor  # floats, uint8 codes, or the int32 words of blocks
    scales: Tensor | None
    bias: Tensor | None
    activation: Activation | None
    inputs: int
    bits: int = 0  # of a code
    group_size: int = 0
    floating: bool = False
    offsets: Tensor | None = None
    order: Tensor | None = None  # the input that each column multiplies
    packing: Packing | None = None  # if it keeps its blocks
    codebook: Tensor | None = None
    lead: int = 0  # columns that come before the inputs
    gains: Tensor | None = None  # a factor on each row

    def lined_up(self, x: Tensor) -> Tensor:
        """Rows of inputs, with a zero for each leading column."""
        return pad(x, (self.lead, 0)) if self.lead else x

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    @property
    def operand_dtype(self) -> torch.dtype:
        """What both sides of a product with this matrix are rounded to."""
        return torch.bfloat16 if self.bits else self.values.dtype

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The first arguments of `load_tile`."""
        return self.values, self.scales, self.offsets, self.codebook, self.gains

    @property
    def layout(self) -> dict[str, object]:
        """The constants of `load_tile`."""
        sizes = {"INPUTS": self.lead + self.inputs, "BITS": self.bits, "GROUP": self.group_size}
        return sizes | {"FLOATING": self.floating, "PACKING": self.packing}

    @property
    def finish(self) -> dict[str, object]:
        """The constants of `linear._finish`."""
        curves = self.activation.curves if self.activation else [Curve()]
        given = [x for name, limit in curves for x in (name, None if math.isinf(limit) else limit)]
        return {"CURVES": (*given, None, None)[:4]}


@dataclass(frozen=True)
class CudaStack(Stack):
    """Matrices end to end. So are their biases and orders of inputs, if they have any."""

    joined: CudaMatrix
    size: int
    outputs: int


def pack(
    weight: Rows,
    bias: Tensor | None,
    activation: Activation | None,
    device: torch.device,
) -> Matrix:
    gated = activation is not None and activation.gated

    def arrange(rows: Tensor) -> Tensor:
        rows = rows.to(device, copy=True, memory_format=torch.contiguous_format)
        return torch.stack(rows.chunk(2), dim=1).flatten(0, 1) if gated else rows

    bias = None if bias is None else arrange(bias)
    if isinstance(weight, Tensor):
        return CudaMatrix(arrange(weight), None, bias, activation, weight.shape[1])
    layout = weight.layout
    sizes = (weight.inputs, layout.bits, layout.group_size, layout.floating)
    order = None if weight.order is None else weight.order.to(device, copy=True)
    if layout == NVFP4:
        blocks = Blocks.of(weight)
        assert blocks.gains is not None
        values, scales = _nibbles(blocks.field("codes")), blocks.field("scale").view(torch.uint8)
        matrix = CudaMatrix(arrange(values), arrange(scales), bias, activation, *sizes)
        return replace(matrix, lead=blocks.lead, gains=arrange(blocks.gains))
    if layout.name or layout.bits not in (4, 8):
        blocks = Blocks.of(weight)
        values, (scales, offsets) = blocks.words()[..., : field_words(layout)], blocks.factors()
        table = _codebook_on(layout, device) if layout.has_codebook else None
        kept: tuple[Any, ...] = (packing_of(layout), table, blocks.lead)
    else:
        plain = weight.unpacked() if isinstance(weight, Blocks) else weight
        values, scales, offsets, kept = plain.codes, plain.scales, plain.offsets, ()
        if layout.bits == 4:
            values = _nibbles(values)
        if layout == FP4:
            scales = (scales.view(torch.int16) >> 7).to(torch.uint8)  # their exponents
    values, offsets = arrange(values.flatten(1)), None if offsets is None else arrange(offsets)
    return CudaMatrix(values, arrange(scales), bias, activation, *sizes, offsets, order, *kept)


def _nibbles(codes: Tensor) -> Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4


@functools.cache
def _codebook_on(layout: Layout, device: torch.device) -> Tensor:
    return codebook(layout).to(device)


def stack(matrices: Sequence[Matrix]) -> Stack:
    """The matrices become views of the stack, so that holding on to them costs nothing."""
    members = cast(Sequence[CudaMatrix], matrices)
    first = members[0]
    if any((each.layout, each.activation) != (first.layout, first.activation) for each in members):
        raise ValueError(
            "an accelerator needs all experts of a layer in one format, with one activation; "
            "use device 'cpu'"
        )

    def join(field: str, neutral: Callable[[], Tensor] | None = None) -> Any:
        parts = [getattr(each, field) for each in members]
        if all(part is None for part in parts):
            return None
        parts = [neutral() if part is None and neutral else part for part in parts]
        joined = torch.cat(parts)
        for part, view in zip(parts, joined.chunk(len(parts))):
            part.data = view
        return joined

    values, scales = join("values"), join("scales")
    offsets = join("offsets", lambda: torch.zeros_like(scales[: len(first.values)]))
    order = join("order", lambda: torch.arange(first.inputs, device=values.device).int())
    bias = join("bias", lambda: torch.zeros(len(first.values), device=values.device))
    joined = replace(first, values=values, scales=scales, bias=bias, offsets=offsets, order=order)
    return CudaStack(replace(joined, gains=join("gains")), len(members), len(first.values))


def embed(target: Target, tokens: Tensor, table: Matrix) -> Tensor:
    assert isinstance(table, CudaMatrix)
    if not table.bits:
        return gather(target, table.values, tokens)
    x = dequantize(target, table, torch.float32, tokens)[:, table.lead :].contiguous()
    return x if table.order is None else torch.empty_like(x).index_copy_(1, table.order.long(), x)


def dequantize(
    target: Target, matrix: CudaMatrix, dtype: torch.dtype, indices: Tensor | None = None
) -> Tensor:
    """Some rows of a quantised matrix, or all of them, with their columns as stored."""
    rows = len(matrix.values if indices is None else indices)
    out = matrix.values.new_empty(rows, matrix.lead + matrix.inputs, dtype=dtype)
    tile = target.fit(Tiling(0, 16, 256, 4, 3), matrix.bits, matrix.packing is not None)
    launch(
        _dequantize,
        (triton.cdiv(rows, tile.outputs), triton.cdiv(out.shape[1], tile.inputs)),
        *(*matrix.tensors, indices, out, rows),
        **matrix.layout,
        ROWS=tile.outputs,
        COLUMNS=tile.inputs,
        RAGGED=indices is not None or rows % tile.outputs > 0,
    )
    return out


@triton.jit
def load_tile(
    values, scales, offsets, codebook, gains, rows, start,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, FLOATING: tl.constexpr,
    PACKING: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The weights of `rows` from column `start` on. Those past the end of a row are finite."""
    if BITS == 0:
        tile = _load_columns(values, rows, start, INPUTS, COLUMNS)
    elif PACKING is not None:
        tile = load_blocks(
            values, scales, offsets, codebook, rows, start, INPUTS, GROUP, PACKING, COLUMNS
        )
    else:
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        PER_BYTE: tl.constexpr = 8 // BITS
        ROW_BYTES: tl.constexpr = GROUPS * GROUP // PER_BYTE
        codes = _load_columns(values, rows, start // PER_BYTE, ROW_BYTES, COLUMNS // PER_BYTE)
        codes = codes.to(tl.int32)
        if BITS == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        levels = _minifloats(codes, BITS) if FLOATING else _integers(codes, BITS)
        steps = _load_columns(scales, rows, start // GROUP, GROUPS, COLUMNS // GROUP)
        if gains is not None:  # NVFP4
            steps = _minifloats(steps.to(tl.int32), 8) * tl.load(gains + rows)[:, None]
        elif FLOATING and BITS == 4:
            steps = (steps.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        grouped = tl.reshape(levels, (rows.shape[0], COLUMNS // GROUP, GROUP))
        grouped *= steps.to(tl.float32)[:, :, None]
        if offsets is not None:
            shifts = _load_columns(offsets, rows, start // GROUP, GROUPS, COLUMNS // GROUP)
            grouped += shifts.to(tl.float32)[:, :, None]
        tile = tl.reshape(grouped, (rows.shape[0], COLUMNS))
    return tile


@triton.jit
def _integers(codes, BITS: tl.constexpr):
    # As the mantissa of 2^23, a code is a float already; converting is several times slower.
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + 2 ** (BITS - 1))


@triton.jit
def _minifloats(codes, BITS: tl.constexpr):
    """E4M3 or E2M1, neither of which Ampere has. With its fields moved to where float16 has them,
    a code is the right number, subnormals included, but for the difference in exponent bias."""
    SIGN: tl.constexpr = 2 ** (BITS - 1)
    MANTISSA_BITS: tl.constexpr = 3 if BITS == 8 else 1
    BIAS: tl.constexpr = 7 if BITS == 8 else 1
    half = (codes & SIGN) << (16 - BITS) | (codes & (SIGN - 1)) << (10 - MANTISSA_BITS)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2 ** (15 - BIAS)


@triton.jit
def _load_columns(matrix, rows, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
    addresses = matrix + rows.to(tl.int64)[:, None] * WIDTH + columns
    return tl.load(addresses) if WIDTH % COLUMNS == 0 else tl.load(addresses, columns < WIDTH, 0.0)


@triton.jit(do_not_specialize=["num_rows"])
def _dequantize(
    values, scales, offsets, codebook, gains, indices, out, num_rows,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, FLOATING: tl.constexpr,
    PACKING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(1) * COLUMNS
    taken = tl.minimum(rows, num_rows - 1) if RAGGED else rows  # see `linear._stream`
    if indices is not None:
        taken = tl.load(indices + taken)
    tile = load_tile(
        values, scales, offsets, codebook, gains, taken, start,
        INPUTS, BITS, GROUP, FLOATING, PACKING, COLUMNS,
    )  # fmt: skip
    columns = start + tl.arange(0, COLUMNS)[None, :]
    inside = (rows[:, None] < num_rows) & (columns < INPUTS)
    tl.store(out + rows[:, None] * INPUTS + columns, tile, inside)
