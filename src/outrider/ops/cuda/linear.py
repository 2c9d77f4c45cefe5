"""Matrix products, with bias, SwiGLU and residual.

A few rows cost what it costs to read the weights, so one kernel streams them and does the rest on
the way out. Many rows cost arithmetic, and go to cuBLAS.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="import, no-untyped-def, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.rows import saturate
from outrider.ops.cuda.weights import Matrix, dequantize, load_tile

# The most rows that are streamed. For cuBLAS, quantised weights must first be expanded in memory.
STREAMED_ROWS = 16
STREAMED_ROWS_IF_QUANTIZED = 128


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def linear(x: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
    """`x` is in the matrix's operand type. So is a SwiGLU, since another product follows it."""
    width = len(matrix.values) // (2 if matrix.gated else 1)
    dtype = x.dtype if matrix.gated and residual is None else torch.float32
    if matrix.order is not None:
        x = x.index_select(1, matrix.order)
    if len(x) <= _most_streamed_rows(matrix):
        out = x.new_empty(len(x), width, dtype=dtype)
        stream(x, matrix, residual, out, choose_tiling(len(x), matrix))
        return out
    product = _multiply(x, dequantize(matrix, x.dtype) if matrix.bits else matrix.values, dtype)
    if not matrix.gated and matrix.bias is None and residual is None:
        return product
    out = x.new_empty(len(x), width, dtype=dtype)
    tile_rows, tile_outputs = 8, 512
    launch(
        _finish_product,
        (triton.cdiv(product.shape[1], tile_outputs), triton.cdiv(len(x), tile_rows)),
        *(product, matrix.bias, residual, out, len(x)),
        OUTPUTS=product.shape[1],
        GATED=matrix.gated,
        ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
    )
    return out


def _most_streamed_rows(matrix: Matrix) -> int:
    if matrix.bits:
        return STREAMED_ROWS_IF_QUANTIZED
    # A router or a stream mixer would occupy a handful of programs. cuBLAS splits its inputs.
    narrow = matrix.values.dtype == torch.float32 and matrix.inputs >= 8 * len(matrix.values)
    return 0 if narrow else STREAMED_ROWS


def choose_tiling(rows: int, matrix: Matrix) -> Tiling:
    if matrix.bits:
        return Tiling(16 if rows <= 16 else 64, 32, 256, 4, 3)
    return Tiling(16, 32, 512 // matrix.values.itemsize, 4, 4)


def stream(x: Tensor, matrix: Matrix, residual: Tensor | None, out: Tensor, tile: Tiling) -> None:
    outputs = len(matrix.values)
    launch(
        _stream,
        (triton.cdiv(len(x), tile.rows), triton.cdiv(outputs, tile.outputs)),
        *(x, *matrix.tensors, matrix.bias, residual, out, len(x)),
        **matrix.layout,
        OUTPUTS=outputs,
        GATED=matrix.gated,
        ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _multiply(x: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.is_cuda:  # only cuBLAS can return a wider type than it is given
        return (x.float() @ weights.float().T).to(dtype)
    return x @ weights.T if dtype == x.dtype else torch.mm(x, weights.T, out_dtype=dtype)


@triton.jit(do_not_specialize=["num_rows"])
def _stream(
    x, values, scales, offsets, bias, residual, out, num_rows,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, FLOATING: tl.constexpr,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_output = tl.program_id(1) * TILE_OUTPUTS
    outputs = tl.minimum(first_output + tl.arange(0, TILE_OUTPUTS), OUTPUTS - 1)
    # Transposed, because tensor cores want their long side on the left.
    total = tl.zeros((TILE_OUTPUTS, ROWS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        inputs = start + tl.arange(0, TILE_INPUTS)[:, None]
        inside = (inputs < INPUTS) & (rows[None, :] < num_rows)
        activations = tl.load(x + rows[None, :] * INPUTS + inputs, inside, 0.0)
        weights = load_tile(
            values, scales, offsets, outputs, start, INPUTS, BITS, GROUP, FLOATING, TILE_INPUTS
        )
        total = tl.dot(weights.to(activations.dtype), activations, total, input_precision="ieee")
    finish(tl.trans(total), bias, residual, out, rows, num_rows, first_output, OUTPUTS, GATED)


@triton.jit(do_not_specialize=["num_rows"])
def _finish_product(
    product, bias, residual, out, num_rows,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first_output = tl.program_id(0) * TILE_OUTPUTS
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[None, :]
    inside = (rows[:, None] < num_rows) & (outputs < OUTPUTS)
    y = tl.load(product + rows[:, None] * OUTPUTS + outputs, inside, 0.0).to(tl.float32)
    finish(y, bias, residual, out, rows, num_rows, first_output, OUTPUTS, GATED)


@triton.jit
def finish(
    y, bias, residual, out, rows, num_rows, first_output,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr = None,
):  # fmt: skip
    """Stores residual + f(y + bias), for one tile of a product."""
    if bias is not None:
        outputs = first_output + tl.arange(0, y.shape[1])[None, :]
        y += tl.load(bias + outputs, outputs < OUTPUTS, 0.0)
    FACTORS: tl.constexpr = 2 if GATED else 1
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        if LIMIT is not None:
            gate, up = tl.minimum(gate, LIMIT), saturate(up, LIMIT)
        y = gate * tl.sigmoid(gate) * up
    first_column = tl.multiple_of(first_output // FACTORS, y.shape[1])
    columns = first_column + tl.arange(0, y.shape[1])[None, :]
    offsets = rows[:, None] * (OUTPUTS // FACTORS) + columns
    inside = (rows[:, None] < num_rows) & (columns < OUTPUTS // FACTORS)
    if residual is not None:
        y += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    tl.store(out + offsets, y, inside)
