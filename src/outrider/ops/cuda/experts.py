"""Products with a stack of matrices, and their weighted sum.

A pair is one choice of one token. Pairs are listed by expert, and a program takes a tile of one
expert's pairs, so its weights are read once for the whole tile. The launch allows for the most
tiles that any routing could make, and so a graph can hold it.
"""

# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="import, no-untyped-def, untyped-decorator"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.linear import Tiling, finish
from outrider.ops.cuda.lookup import find_tile
from outrider.ops.cuda.rows import TILE, as_operand
from outrider.ops.cuda.weights import Stack, load_tile


def routed_linear(x: Tensor, stack: Stack, choices: Tensor | None, limit: float) -> Tensor:
    """A pair that chooses no matrix of the stack gets no result."""
    matrix, tokens = stack.joined, len(x)
    chosen, outputs = stack.size if choices is None else choices.shape[1], stack.outputs
    pairs, width = tokens * chosen, outputs // (2 if matrix.gated else 1)
    pairs_per_input = chosen if x.shape[1] == matrix.inputs else 1
    x = as_operand(x.view(-1, matrix.inputs), None, matrix.operand_dtype)
    out = x.new_empty(tokens, chosen * width, dtype=x.dtype if matrix.gated else torch.float32)
    tile = _choose_tiling(pairs / stack.size, x.itemsize)
    if choices is None:
        listed, starts, tiles = None, None, stack.size * triton.cdiv(tokens, tile.rows)
    else:
        listed, starts = _list_by_expert(choices, stack.size)
        tiles = min(pairs, (pairs + stack.size * (tile.rows - 1)) // tile.rows)
    launch(
        _routed_linear,
        (tiles, triton.cdiv(outputs, tile.outputs)),
        *(x, *matrix.tensors, matrix.order, listed, starts, out, pairs),
        **matrix.layout,
        EXPERTS=stack.size,
        PAIRS_PER_INPUT=pairs_per_input,
        OUTPUTS=outputs,
        GATED=matrix.gated,
        LIMIT=None if math.isinf(limit) else limit,
        ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def combine(x: Tensor, count: int, weights: Tensor | None, residual: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // count, dtype=torch.float32)
    columns = min(1024, triton.next_power_of_2(out.shape[1]))
    launch(
        _combine,
        (triton.cdiv(len(x), TILE // columns), triton.cdiv(out.shape[1], columns)),
        *(x, weights, residual, out, len(x)),
        COUNT=count,
        WIDTH=out.shape[1],
        ROWS=TILE // columns,
        COLUMNS=columns,
        num_warps=8,
    )
    return out


def _choose_tiling(pairs_per_expert: float, itemsize: int) -> Tiling:
    """Few pairs stream the weights, as `linear` does. Many want more arithmetic for each byte."""
    if pairs_per_expert <= 8:
        return Tiling(16, 32, 512 // itemsize, 4, 3)
    return Tiling(32 if pairs_per_expert <= 32 else 64, 128 // itemsize, 128, 4, 2)


def _list_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The pairs in order of expert, and where each expert's begin."""
    listed = choices.new_empty(choices.numel(), dtype=torch.int32)
    starts = choices.new_empty(experts + 1, dtype=torch.int32)
    each = 8
    arguments = (choices, listed, starts, len(listed))
    launch(
        _list, (triton.cdiv(experts + 1, each),), *arguments, EXPERTS=experts, EACH=each, CHUNK=256
    )
    return listed, starts


@triton.jit(do_not_specialize=["num_pairs"])
def _list(
    choices, listed, starts, num_pairs,
    EXPERTS: tl.constexpr, EACH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A counting sort. Each program reads all choices, which takes the place of atomics."""
    experts = tl.program_id(0) * EACH + tl.arange(0, EACH)[:, None]
    earlier = tl.zeros((EACH, CHUNK), tl.int32)
    for start in range(0, num_pairs, CHUNK):
        pairs = start + tl.arange(0, CHUNK)[None, :]
        chosen = tl.load(choices + pairs, pairs < num_pairs, -1.0).to(tl.int32)
        earlier += ((chosen >= 0) & (chosen < experts)).to(tl.int32)
    place = tl.sum(earlier, axis=1, keep_dims=True)
    tl.store(starts + experts, place, experts <= EXPERTS)
    for start in range(0, num_pairs, CHUNK):
        pairs = start + tl.arange(0, CHUNK)[None, :]
        chosen = tl.load(choices + pairs, pairs < num_pairs, -1.0).to(tl.int32)
        own = (chosen == experts).to(tl.int32)
        tl.store(listed + place + tl.cumsum(own, axis=1) - 1, pairs, own > 0)
        place += tl.sum(own, axis=1, keep_dims=True)


@triton.jit(do_not_specialize=["num_pairs"])
def _routed_linear(
    x, values, scales, offsets, orders, listed, starts, out, num_pairs,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, FLOATING: tl.constexpr,
    EXPERTS: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):  # fmt: skip
    tile, rows = tl.program_id(0), tl.arange(0, ROWS)
    if listed is None:  # every token chooses every matrix
        expert = tile % EXPERTS
        pairs = (tile // EXPERTS * ROWS + rows) * EXPERTS + expert
    else:
        SPANS: tl.constexpr = triton.next_power_of_2(EXPERTS)
        expert, first, count = find_tile(tile, starts, None, EXPERTS, SPANS, ROWS)
        if count == 0:
            return
        pairs = tl.load(listed + first + rows, rows < count, num_pairs)
    pairs = pairs.to(tl.int64)
    sources, live = x + (pairs // PAIRS_PER_INPUT * INPUTS)[None, :], pairs[None, :] < num_pairs
    first_output = tl.program_id(1) * TILE_OUTPUTS
    outputs = expert * OUTPUTS + tl.minimum(first_output + tl.arange(0, TILE_OUTPUTS), OUTPUTS - 1)
    total = tl.zeros((TILE_OUTPUTS, ROWS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        inputs = start + tl.arange(0, TILE_INPUTS)[:, None]
        inside = inputs < INPUTS
        if orders is not None:
            inputs = tl.load(orders + expert * INPUTS + inputs, inside, 0)
        activations = tl.load(sources + inputs, inside & live, 0.0)
        weights = load_tile(
            values, scales, offsets, outputs, start, INPUTS, BITS, GROUP, FLOATING, TILE_INPUTS
        )
        total = tl.dot(weights.to(activations.dtype), activations, total, input_precision="ieee")
    finish(tl.trans(total), None, None, out, pairs, num_pairs, first_output, OUTPUTS, GATED, LIMIT)


@triton.jit(do_not_specialize=["num_rows"])
def _combine(
    x, weights, residual, out, num_rows,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.static_range(COUNT):
        part = tl.load(x + (rows * COUNT + index) * WIDTH + columns, inside, 0.0).to(tl.float32)
        if weights is None:
            total += part / COUNT
        else:
            total += part * tl.load(weights + rows * COUNT + index, rows < num_rows, 0.0)
    if residual is not None:
        total += tl.load(residual + rows * WIDTH + columns, inside, 0.0)
    tl.store(out + rows * WIDTH + columns, total, inside)
