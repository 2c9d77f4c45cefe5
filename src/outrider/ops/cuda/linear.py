"""Matrix products, with bias, activation and residual.

A few rows cost what it costs to read the weights, so one kernel streams them and does the rest on
the way out. Many rows cost arithmetic, and go to cuBLAS.

That kernel also serves stacks. A pair is one choice of one token. Pairs are listed by expert, and a
program takes a tile of one expert's pairs, so its weights are read once for the whole tile. The
launch allows for the most tiles that any routing could make, and so a graph can hold it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.cuda.elementwise import activate
from outrider.ops.cuda.experts import list_by_expert
from outrider.ops.cuda.launch import launch, launch_in_parts
from outrider.ops.cuda.lookup import find_tile, program_number
from outrider.ops.cuda.rows import as_operand, saturate
from outrider.ops.cuda.target import Target, Tiling
from outrider.ops.cuda.weights import CudaMatrix, CudaStack, dequantize, load_tile
from outrider.ops.types import Matrix, Norm, Stack

# For cuBLAS, quantised weights must first be expanded in memory.
STREAMED_ROWS_IF_QUANTIZED = 128


def linear(
    target: Target,
    x: Tensor,
    weight: Matrix,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """A gated result stays in the operand type, since another product follows it."""
    assert isinstance(weight, CudaMatrix)
    x, outputs = as_operand(target, x, norm, weight.operand_dtype), len(weight.values)
    dtype = x.dtype if weight.gated and residual is None else torch.float32
    width = outputs // (2 if weight.gated else 1)
    extras = (weight.bias, None if scale == 1 else float(scale), residual)
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    x = weight.lined_up(x)
    if len(x) <= _most_streamed_rows(target, weight):
        tile = Tiling(16, 32, 512 // weight.values.itemsize, 4, 4)
        if weight.bits:
            tile = Tiling(16 if len(x) <= 16 else 64, 32, 256, 4, 3)
        out = x.new_empty(len(x), width, dtype=dtype)
        arguments = (x, *weight.tensors, None, None, None, *extras, out, len(x))
        _launch_stream(target, weight, tile, triton.cdiv(len(x), tile.rows), arguments)
        return out
    values = dequantize(target, weight, x.dtype) if weight.bits else weight.values
    product = _multiply(target, x, values, dtype)
    if not weight.activation and all(extra is None for extra in extras):
        return product
    out = x.new_empty(len(x), width, dtype=dtype)
    tile_rows, tile_outputs = 8, 512
    launch(
        _finish_product,
        (triton.cdiv(outputs, tile_outputs), triton.cdiv(len(x), tile_rows)),
        *(product, *extras, out, len(x)),
        **weight.finish,
        OUTPUTS=outputs,
        ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
    )
    return out


def routed_linear(
    target: Target, x: Tensor, stack: Stack, choices: Tensor | None = None, first: int | None = None
) -> Tensor:
    """Padding chooses no matrix of the stack, and gets no result."""
    assert isinstance(stack, CudaStack)
    matrix, tokens = stack.joined, len(x)
    chosen, outputs = stack.size if choices is None else choices.shape[1], stack.outputs
    pairs, width = tokens * chosen, outputs // (2 if matrix.gated else 1)
    pairs_per_input = chosen if x.shape[1] == matrix.inputs else 1
    x = matrix.lined_up(as_operand(target, x.view(-1, matrix.inputs), None, matrix.operand_dtype))
    out = x.new_empty(tokens, chosen * width, dtype=x.dtype if matrix.gated else torch.float32)
    if choices is not None and first is not None:
        choices, out = choices - first, out.zero_()
    tile = _choose_tiling(pairs / stack.size, x.itemsize)
    if choices is None:
        listed, starts, tiles = None, None, stack.size * triton.cdiv(tokens, tile.rows)
    else:
        listed, starts = list_by_expert(choices, stack.size)
        tiles = min(pairs, (pairs + stack.size * (tile.rows - 1)) // tile.rows)
    routes = (matrix.order, listed, starts)
    arguments = (x, *matrix.tensors, *routes, matrix.bias, None, None, out, pairs)
    _launch_stream(target, matrix, tile, tiles, arguments, stack.size, pairs_per_input)
    return out


def _most_streamed_rows(target: Target, matrix: CudaMatrix) -> int:
    if matrix.bits:
        return STREAMED_ROWS_IF_QUANTIZED
    # A router or a stream mixer would occupy a handful of programs. cuBLAS splits its inputs.
    narrow = matrix.values.dtype == torch.float32 and matrix.inputs >= 8 * len(matrix.values)
    return 0 if narrow else target.streamed_rows


def _choose_tiling(pairs_per_expert: float, itemsize: int) -> Tiling:
    """Few pairs stream the weights, as `linear` does. Many want more arithmetic for each byte."""
    if pairs_per_expert <= 8:
        return Tiling(16, 32, 512 // itemsize, 4, 3)
    return Tiling(32 if pairs_per_expert <= 32 else 64, 128 // itemsize, 128, 4, 2)


def _launch_stream(
    target: Target,
    matrix: CudaMatrix,
    tile: Tiling,
    tiles: int,
    arguments: tuple[object, ...],
    experts: int = 1,
    pairs_per_input: int = 1,
) -> None:
    outputs = len(matrix.values) // experts
    tile = target.fit(tile, matrix.bits, matrix.packing is not None)
    launch_in_parts(
        target.most_programs,
        0,
        _stream,
        (tiles, triton.cdiv(outputs, tile.outputs)),
        *arguments,
        **matrix.layout,
        **matrix.finish,
        EXPERTS=experts,
        PAIRS_PER_INPUT=pairs_per_input,
        OUTPUTS=outputs,
        ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=1 if matrix.packing else tile.stages,  # its gathers overflow shared memory
    )


def _multiply(target: Target, x: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    if x.device.type == "cpu":  # only a card can return a wider type than it is given
        return (x.float() @ weights.float().T).to(dtype)
    if dtype == x.dtype or not target.widening_products:
        return (x @ weights.T).to(dtype)
    return torch.mm(x, weights.T, out_dtype=dtype)


@triton.jit(do_not_specialize=["num_pairs", "skipped"])
def _stream(
    x, values, scales, offsets, codebook, gains, orders, listed, starts, bias, scale, residual,
    out, num_pairs, skipped,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, FLOATING: tl.constexpr,
    PACKING: tl.constexpr, EXPERTS: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr,
    OUTPUTS: tl.constexpr, CURVES: tl.constexpr,
    ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):  # fmt: skip
    tile, rows = program_number(0, skipped), tl.arange(0, ROWS)
    if listed is None:  # every token chooses every matrix
        expert, tokens = tile % EXPERTS, tile // EXPERTS * ROWS + rows
        pairs, live = tokens * EXPERTS + expert, tokens < num_pairs // EXPERTS
    else:
        SPANS: tl.constexpr = triton.next_power_of_2(EXPERTS)
        expert, first, count = find_tile(tile, starts, None, EXPERTS, SPANS, ROWS)
        if count == 0:
            return
        live = rows < count  # with a mask that depends on `pairs`, an NPU would store under a lock
        pairs = tl.load(listed + first + rows, live, 0)
    pairs = pairs.to(tl.int64)
    sources = x + (pairs // PAIRS_PER_INPUT * INPUTS)[None, :]
    column = tl.program_id(1) * TILE_OUTPUTS
    outputs = column + tl.arange(0, TILE_OUTPUTS)
    if OUTPUTS % TILE_OUTPUTS > 0:  # an NPU fetches clamped rows one by one
        outputs = tl.minimum(outputs, OUTPUTS - 1)
    outputs += expert * OUTPUTS
    # Transposed, because tensor cores want their long side on the left.
    total = tl.zeros((TILE_OUTPUTS, ROWS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        inputs = start + tl.arange(0, TILE_INPUTS)[:, None]
        inside = inputs < INPUTS
        if orders is not None:
            inputs = tl.load(orders + expert * INPUTS + inputs, inside, 0)
        activations = tl.load(sources + inputs, inside & live[None, :], 0.0)
        weights = load_tile(
            values, scales, offsets, codebook, gains, outputs, start,
            INPUTS, BITS, GROUP, FLOATING, PACKING, TILE_INPUTS,
        )  # fmt: skip
        total = tl.dot(weights.to(activations.dtype), activations, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + outputs)[:, None]
    y = tl.trans(total)
    _finish(y, scale, residual, out, pairs, live, column, OUTPUTS, CURVES)


@triton.jit(do_not_specialize=["num_rows"])
def _finish_product(
    product, bias, scale, residual, out, num_rows,
    OUTPUTS: tl.constexpr, CURVES: tl.constexpr,
    ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first_output = tl.program_id(0) * TILE_OUTPUTS
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[None, :]
    inside = (rows[:, None] < num_rows) & (outputs < OUTPUTS)
    y = tl.load(product + rows[:, None] * OUTPUTS + outputs, inside, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + outputs, outputs < OUTPUTS, 0.0)
    _finish(y, scale, residual, out, rows, rows < num_rows, first_output, OUTPUTS, CURVES)


@triton.jit
def _finish(
    y, scale, residual, out, rows, live, first_output,
    OUTPUTS: tl.constexpr, CURVES: tl.constexpr,
):  # fmt: skip
    """Stores residual + scale * activation(y), for one tile of a product."""
    # Triton 3.6 passes on a string from a tuple only as a named constant.
    FIRST: tl.constexpr = CURVES[0]
    SECOND: tl.constexpr = CURVES[2]
    FACTORS: tl.constexpr = 1 if SECOND is None else 2
    if FACTORS == 2:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = _curved(gate, FIRST, CURVES[1]) * _curved(up, SECOND, CURVES[3])
    else:
        y = _curved(y, FIRST, CURVES[1])
    if scale is not None:
        y *= scale
    first_column = tl.multiple_of(first_output // FACTORS, y.shape[1])
    columns = first_column + tl.arange(0, y.shape[1])[None, :]
    offsets = rows[:, None] * (OUTPUTS // FACTORS) + columns
    inside = live[:, None] & (columns < OUTPUTS // FACTORS)
    if residual is not None:
        y += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    tl.store(out + offsets, y, inside)


@triton.jit
def _curved(x, FUNCTION: tl.constexpr, LIMIT: tl.constexpr):
    if FUNCTION == "soft_cap":
        x = LIMIT * activate(x / LIMIT, "tanh")
    elif FUNCTION == "situ":
        x = LIMIT * activate(x / LIMIT, "tanh") * tl.sigmoid(x)
    elif FUNCTION == "identity":
        x = x if LIMIT is None else saturate(x, LIMIT)
    elif FUNCTION == "plus_one":
        x = (x if LIMIT is None else saturate(x, LIMIT)) + 1
    else:
        x = activate(x if LIMIT is None else tl.minimum(x, LIMIT), FUNCTION)
    return x
