"""How a program finds its share of a step, and its rank's shard of a cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.shard import Shard


class Step(NamedTuple):
    """A `Batch` as one kernel argument. The number of spans goes beside it, since Triton would
    compile again for some values of an integer in a tuple."""

    span_starts: Tensor
    slots: Tensor
    positions: Tensor
    block_tables: Tensor
    table_stride: int
    BLOCK_SIZE: Any
    SPANS: Any


def describe_step(batch: Batch) -> tuple[Step, int]:
    tables = batch.block_tables
    # A bound that seldom changes, and so seldom makes Triton compile.
    constants = (batch.block_size, triton.next_power_of_2(max(len(tables), len(batch.slots))))
    buffers = (batch.span_starts, batch.slots, batch.positions, tables)
    return Step(*buffers, tables.stride(0), *map(tl.constexpr, constants)), len(batch.slots)


def describe_shard(shard: Shard) -> Shard | None:
    return Shard(*map(tl.constexpr, shard)) if shard.size > 1 else None


@triton.jit
def program_number(AXIS: tl.constexpr, skipped):
    """In the whole grid of `launch_in_parts`."""
    return tl.program_id(AXIS) if skipped is None else tl.program_id(AXIS) + skipped


@triton.jit
def find_span(step, num_spans, token):
    """The slot of a token's span, its first token and its end. For padding, all are 0."""
    spans = tl.arange(0, step.SPANS)
    starts = tl.load(step.span_starts + spans, spans < num_spans, 0)
    ends = tl.load(step.span_starts + spans + 1, spans < num_spans, 0)
    owner = (starts <= token) & (token < ends)
    return (
        tl.sum(tl.load(step.slots + spans, owner, 0), axis=0),
        tl.sum(tl.where(owner, starts, 0), axis=0),
        tl.sum(tl.where(owner, ends, 0), axis=0),
    )


@triton.jit
def find_tile(tile, span_starts, labels, num_spans, SPANS: tl.constexpr, ROWS: tl.constexpr):
    """Cuts each span into tiles. Returns the label (by default the number) of a tile's span, its
    first row, and its number of rows, which is 0 if there are fewer tiles."""
    spans = tl.arange(0, SPANS)
    starts = tl.load(span_starts + spans, spans < num_spans, 0)
    ends = tl.load(span_starts + spans + 1, spans < num_spans, 0)
    if labels is not None:
        spans = tl.load(labels + spans, spans < num_spans, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    within = tile - (tl.cumsum(tiles, axis=0) - tiles)
    owner = (within >= 0) & (within < tiles)
    firsts = starts + within * ROWS
    return (
        tl.sum(tl.where(owner, spans, 0), axis=0),
        tl.sum(tl.where(owner, firsts, 0), axis=0),
        tl.sum(tl.where(owner, tl.minimum(ends - firsts, ROWS), 0), axis=0),
    )


@triton.jit
def holds(shard, rows):
    held = rows >= 0
    if shard is not None:
        held &= rows // shard.run % shard.size == shard.rank
    return held


@triton.jit
def held_before(shard, rows):
    """How many earlier rows the shard holds. That is also where it keeps a row of its own."""
    if shard is not None:
        ROUND: tl.constexpr = shard.run * shard.size
        in_last_round = tl.maximum(rows % ROUND - shard.rank * shard.run, 0)
        rows = rows // ROUND * shard.run + tl.minimum(in_last_round, shard.run)
    return rows


@triton.jit
def row_held_at(shard, places):
    """Undoes `held_before`."""
    if shard is not None:
        places = (places // shard.run * shard.size + shard.rank) * shard.run + places % shard.run
    return places
