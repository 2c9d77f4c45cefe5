"""Moving rows, or parts of heads: gathering, normalising, rotating and rounding them on the way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.cuda.elementwise import TILE
from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.target import Target
from outrider.ops.types import HeadPart, Norm, Rotation


class Turns(NamedTuple):
    """A `Rotation` as one kernel argument."""

    table: Tensor
    PAIRS: Any
    OFFSET: Any
    INTERLEAVED: Any
    INVERSE: Any


def describe_rotation(rotation: Rotation | None) -> Turns | None:
    if rotation is None:
        return None
    table, *constants = rotation
    return Turns(table, *map(tl.constexpr, (table.shape[1] // 2, *constants)))


def gather(target: Target, x: Tensor, indices: Tensor) -> Tensor:
    out = x.new_empty(len(indices), x.shape[1], dtype=torch.float32)
    _place_part(target, HeadPart(x), out, indices=indices)
    return out


def operand_dtype(cached: Tensor) -> torch.dtype:
    """What both sides of a product with a cache are rounded to."""
    return torch.bfloat16 if cached.dtype == torch.int8 else cached.dtype


def tile_itemsize(target: Target, cached: Tensor) -> int:
    """The bytes that an element of a cache takes in a tile."""
    return target.int8_bytes if cached.dtype == torch.int8 else cached.itemsize


def as_operand(target: Target, x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    """norm(x), in the type that a matrix product wants."""
    if norm is None and x.dtype == dtype:
        return x
    out = torch.empty_like(x, dtype=dtype)
    _place_part(target, HeadPart(x, norm=norm), out)
    return out


def place(
    target: Target, positions: Tensor | None, heads: int, parts: Sequence[HeadPart]
) -> Tensor:
    sources = [part.x.unflatten(1, (heads, -1)).flatten(0, 1)[:, part.columns] for part in parts]
    widths = [source.shape[1] for source in sources]
    out = sources[0].new_empty(len(sources[0]), sum(widths), dtype=torch.float32)
    for part, source, columns in zip(parts, sources, out.split(widths, dim=1)):
        _place_part(target, part._replace(x=source), columns, heads, positions)
    return out.view(-1, heads * sum(widths))


def _place_part(
    target: Target,
    part: HeadPart,
    out: Tensor,
    heads: int = 1,
    positions: Tensor | None = None,
    indices: Tensor | None = None,
) -> None:
    """`part.x` and `out` have a row for each head, and may be some columns of wider matrices."""
    rows, width = out.shape
    columns = triton.next_power_of_2(width)
    ends = (part.x, part.x.stride(0), indices, out, out.stride(0))
    norm = (*(part.norm or (None, 0.0)), part.bias)
    if columns > target.row_columns and part.rotation is None and part.gains is None:
        launch(_place_wide, (rows,), *ends, *norm, WIDTH=width, COLUMNS=target.row_columns // 2)
        return
    tile_rows = max(1, TILE // columns)
    launch(
        _place,
        (triton.cdiv(rows, tile_rows),),
        *(*ends, rows, positions, *norm, describe_rotation(part.rotation), part.gains),
        HEADS=heads,
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=columns,
        num_warps=8,
    )


@triton.jit
def normalize(x, weight, epsilon, WIDTH: tl.constexpr):
    """Rows have zeros past WIDTH. With no weight, there is no norm."""
    if weight is not None:
        columns = tl.arange(0, x.shape[1])[None, :]
        inverse_rms = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + epsilon)
        x = x * inverse_rms * tl.load(weight + columns, columns < WIDTH, 0.0)
    return x


@triton.jit
def saturate(x, LIMIT: tl.constexpr):
    """So that one outlier cannot put an infinity in a cache."""
    return tl.minimum(tl.maximum(x, -LIMIT), LIMIT)


@triton.jit
def to_int8(x):
    """Codes, and a column with each row's scale."""
    scales = tl.div_rn(tl.max(tl.abs(x), axis=1, keep_dims=True), 127.0).to(tl.bfloat16)
    levels = tl.div_rn(x, tl.where(scales == 0, 1.0, scales.to(tl.float32)))
    # Floats of this size have no fraction, so the sum rounds to the nearest even integer.
    return ((levels + 1.5 * 2**23) - 1.5 * 2**23).to(tl.int8), scales


@triton.jit
def rotate(x, turns, positions):
    """`positions` is a column with one for each row of `x`, or one for all."""
    columns = tl.arange(0, x.shape[1])[None, :]
    dims = columns - turns.OFFSET
    turned = (dims >= 0) & (dims < 2 * turns.PAIRS)
    if turns.INTERLEAVED:
        pairs, leads = dims // 2, dims % 2 == 0
        partners = tl.where(leads, columns + 1, columns - 1)
    else:
        pairs, leads = dims % turns.PAIRS, dims < turns.PAIRS
        partners = tl.where(leads, columns + turns.PAIRS, columns - turns.PAIRS)
    partner = tl.gather(x, tl.broadcast_to(tl.where(turned, partners, columns), x.shape), axis=1)
    cosines = turns.table + positions.to(tl.int64) * (2 * turns.PAIRS) + pairs
    cos, sin = tl.load(cosines, turned, 1.0), tl.load(cosines + turns.PAIRS, turned, 0.0)
    if turns.INVERSE:
        sin = -sin
    return x * cos + partner * tl.where(leads, -sin, sin)


@triton.jit(do_not_specialize=["num_rows"])
def _place(
    source, source_stride, indices, out, out_stride, num_rows, token_positions,
    gains, epsilon, bias, turns, position_gains,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    taken = rows if indices is None else tl.load(indices + rows, rows < num_rows, 0).to(tl.int64)
    x = tl.load(source + taken * source_stride + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, axis=1, keep_dims=True) / WIDTH, 0.0)
    x = normalize(x, gains, epsilon, WIDTH)
    if bias is not None:
        x += tl.load(bias + columns, columns < WIDTH, 0.0)
    if turns is not None or position_gains is not None:
        positions = tl.load(token_positions + rows // HEADS, rows < num_rows, 0)
        if turns is not None:
            x = rotate(x, turns, positions)
        if position_gains is not None:
            x *= tl.load(position_gains + positions)
    tl.store(out + rows * out_stride + columns, x, inside)


@triton.jit
def _place_wide(
    source, source_stride, indices, out, out_stride, gains, epsilon, bias,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """For a row that does not fit on the chip, which is read again for each of its sums."""
    row = tl.program_id(0).to(tl.int64)
    taken = row if indices is None else tl.load(indices + row).to(tl.int64)
    source += taken * source_stride
    mean = 0.0 if bias is None else _mean(source, 0.0, False, WIDTH, COLUMNS)
    if gains is not None:
        inverse_rms = tl.rsqrt(_mean(source, mean, True, WIDTH, COLUMNS) + epsilon)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        x = tl.load(source + columns, columns < WIDTH, 0.0).to(tl.float32) - mean
        if gains is not None:
            x = x * inverse_rms * tl.load(gains + columns, columns < WIDTH, 0.0)
        if bias is not None:
            x += tl.load(bias + columns, columns < WIDTH, 0.0)
        tl.store(out + row * out_stride + columns, x, columns < WIDTH)


@triton.jit
def _mean(row, centre, SQUARED: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    total = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        x = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)
        x = tl.where(columns < WIDTH, x - centre, 0.0)
        total += x * x if SQUARED else x
    return tl.sum(total, axis=0) / WIDTH
