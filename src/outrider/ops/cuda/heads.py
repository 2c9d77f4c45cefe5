"""Cutting, norming and rotating parts of heads."""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="import, no-untyped-def, untyped-decorator"

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.rows import TILE, inverse_rms
from outrider.ops.sparse import HeadPart, Rotation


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


def join_heads(positions: Tensor, heads: int, parts: tuple[HeadPart, ...]) -> Tensor:
    sources = [part.x.unflatten(1, (heads, -1)).flatten(0, 1)[:, part.columns] for part in parts]
    widths, rows = [source.shape[1] for source in sources], len(sources[0])
    out = sources[0].new_empty(rows, sum(widths), dtype=torch.float32)
    for part, source, target in zip(parts, sources, out.split(widths, dim=1)):
        columns = triton.next_power_of_2(source.shape[1])
        tile_rows = max(1, TILE // columns)
        launch(
            _shape_heads,
            (triton.cdiv(rows, tile_rows),),
            *(source, source.stride(0), target, target.stride(0), rows, positions),
            *(*(part.norm or (None, 0.0)), part.bias, describe_rotation(part.rotation), part.gains),
            HEADS=heads,
            WIDTH=source.shape[1],
            ROWS=tile_rows,
            COLUMNS=columns,
            num_warps=8,
        )
    return out.view(-1, heads * sum(widths))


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
def _shape_heads(
    source, source_stride, out, out_stride, num_rows, token_positions,
    gains, epsilon, bias, turns, position_gains,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    x = tl.load(source + rows * source_stride + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, axis=1, keep_dims=True) / WIDTH, 0.0)
    if gains is not None:
        x = x * inverse_rms(x, epsilon, WIDTH) * tl.load(gains + columns, columns < WIDTH, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, columns < WIDTH, 0.0)
    if turns is not None or position_gains is not None:
        positions = tl.load(token_positions + rows // HEADS, rows < num_rows, 0)
        if turns is not None:
            x = rotate(x, turns, positions)
        if position_gains is not None:
            x *= tl.load(position_gains + positions)
    tl.store(out + rows * out_stride + columns, x, inside)
