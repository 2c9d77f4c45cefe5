"""Caches of rows that all heads share: finding, reading and writing rows, and the compressor.

One program takes one token. Padding belongs to no span, and its programs write nothing.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.cuda.elementwise import TILE
from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.lookup import describe_shard, describe_step, find_span, held_before, holds
from outrider.ops.cuda.rows import (
    describe_rotation,
    normalize,
    operand_dtype,
    rotate,
    saturate,
    to_int8,
)
from outrider.ops.types import SCALE_GROUP, Norm, Rotation, RowStorage


class Stored(NamedTuple):
    """`RowStorage` as one kernel argument."""

    data: Tensor
    scales: Tensor  # for floats, a stand-in: Triton trips over None in a tuple
    fresh: int
    WIDTH: Any
    RATIO: Any
    RING: Any
    GROUP: Any  # columns that share a scale, or 0 for floats
    LIMIT: Any  # the largest value


def describe_rows(cache: RowStorage) -> Stored:
    group = 0 if cache.scales is None else SCALE_GROUP
    limit = torch.finfo(operand_dtype(cache.data)).max
    constants = (cache.width, cache.ratio, cache.ring, group, limit)
    return Stored(cache.data, cache.tensors[-1], cache.fresh, *map(tl.constexpr, constants))


def store_rows(x: Tensor, cache: RowStorage, batch: Batch) -> None:
    stored, shard = describe_rows(cache), describe_shard(cache.shard)
    launch(_store_rows, (len(x),), x, batch.kv_slots, stored, shard)


def keep_rows(cache: RowStorage, batch: Batch, x: Tensor | None = None) -> None:
    for rows in cache.tensors:
        grid = (len(batch.tokens), triton.cdiv(width := rows.shape[1], TILE))
        arguments = (rows, rows[cache.fresh :] if x is None else x, *describe_step(batch))
        columns = min(TILE, triton.next_power_of_2(width))
        launch(_keep_rows, grid, *arguments, WIDTH=width, RING=cache.ring, COLUMNS=columns)


def compress(
    states: RowStorage,
    position_bias: Tensor,
    norm: Norm | None,
    rotation: Rotation | None,
    entries: RowStorage,
    batch: Batch,
) -> None:
    pooled = entries.ratio * states.width // (2 * entries.width)
    rows = max(1, 2 * TILE // triton.next_power_of_2(entries.width))
    launch(
        _compress,
        (len(batch.tokens),),
        *(position_bias, *(norm or (None, 0.0)), describe_rotation(rotation)),
        *(describe_rows(states), describe_rows(entries), describe_shard(entries.shard)),
        *describe_step(batch),
        POOLED=pooled,
        ROWS=min(rows, triton.next_power_of_2(pooled)),
        num_warps=8,
    )


@triton.jit
def ring_rows(ring, slot, first, token, position, positions):
    """Where a token finds its request's `positions`. Its own span's are in the fresh rows."""
    tokens = token - (position - positions)
    return tl.where(tokens >= first, ring.fresh + tokens, slot * ring.RING + positions % ring.RING)


@triton.jit
def entry_rows(cache, step, slot, entries, wanted):
    """Where a request's entries are: each in the block of the token that completed it."""
    completed_by = (entries + 1) * cache.RATIO - 1
    table = step.block_tables + slot.to(tl.int64) * step.table_stride
    blocks = tl.load(table + completed_by // step.BLOCK_SIZE, wanted, 0)
    PER_BLOCK: tl.constexpr = (step.BLOCK_SIZE + cache.RATIO - 1) // cache.RATIO
    return blocks * PER_BLOCK + completed_by % step.BLOCK_SIZE // cache.RATIO


@triton.jit
def load_rows(cache, rows, wanted, FIRST: tl.constexpr, END: tl.constexpr, COLUMNS: tl.constexpr):
    """Columns from FIRST to END, and zeros elsewhere. int8 becomes bfloat16."""
    rows, wanted = rows.to(tl.int64)[:, None], wanted[:, None]
    columns = FIRST + tl.arange(0, COLUMNS)[None, :]
    x = tl.load(cache.data + rows * cache.WIDTH + columns, wanted & (columns < END), 0)
    if cache.GROUP > 0:
        BITS: tl.constexpr = cache.GROUP | FIRST | COLUMNS
        RUN: tl.constexpr = BITS & -BITS  # this many columns never straddle two groups
        GROUPS: tl.constexpr = (cache.WIDTH + cache.GROUP - 1) // cache.GROUP
        runs = FIRST + RUN * tl.arange(0, COLUMNS // RUN)[None, :]
        scales = tl.load(
            cache.scales + rows * GROUPS + runs // cache.GROUP, wanted & (runs < END), 0
        )
        codes = tl.reshape(x.to(tl.float32), (x.shape[0], COLUMNS // RUN, RUN))
        x = tl.reshape(codes * scales.to(tl.float32)[:, :, None], x.shape).to(tl.bfloat16)
    return x


@triton.jit
def _store_row(cache, shard, row, x):
    """`x` is [1, a power of two], with zeros past the cache's width."""
    if holds(shard, row):
        place = held_before(shard, row).to(tl.int64)
        columns = tl.arange(0, x.shape[1])[None, :]
        if cache.GROUP == 0:
            rounded = saturate(x, cache.LIMIT)
        else:
            GROUP: tl.constexpr = cache.GROUP if x.shape[1] > cache.GROUP else x.shape[1]
            GROUPS: tl.constexpr = (cache.WIDTH + GROUP - 1) // GROUP
            codes, scales = to_int8(tl.reshape(x, (x.shape[1] // GROUP, GROUP)))
            groups = tl.arange(0, x.shape[1] // GROUP)[:, None]
            tl.store(cache.scales + place * GROUPS + groups, scales, groups < GROUPS)
            rounded = tl.reshape(codes, x.shape)
        tl.store(cache.data + place * cache.WIDTH + columns, rounded, columns < cache.WIDTH)


@triton.jit
def _store_rows(source, kv_slots, cache, shard):
    token, columns = tl.program_id(0), tl.arange(0, triton.next_power_of_2(cache.WIDTH))[None, :]
    row = tl.load(kv_slots + token)
    if cache.RING > 0:
        row = tl.where(row >= 0, cache.fresh + token, row)
    x = tl.load(source + token.to(tl.int64) * cache.WIDTH + columns, columns < cache.WIDTH, 0.0)
    _store_row(cache, shard, row, x.to(tl.float32))


@triton.jit(do_not_specialize=["num_spans"])
def _keep_rows(
    rows, fresh, step, num_spans, WIDTH: tl.constexpr, RING: tl.constexpr, COLUMNS: tl.constexpr
):
    token, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    slot, _, end = find_span(step, num_spans, token)
    # In a span longer than the ring, only the last of the tokens that share a row may write it.
    if (token < end) & (token >= end - RING):
        place = slot * RING + tl.load(step.positions + token) % RING
        x = tl.load(fresh + token.to(tl.int64) * WIDTH + columns, columns < WIDTH)
        tl.store(rows + place.to(tl.int64) * WIDTH + columns, x, columns < WIDTH)


@triton.jit(do_not_specialize=["num_spans"])
def _compress(
    position_bias, gains, epsilon, rotation, states, entries, shard, step, num_spans,
    POOLED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    position = tl.load(step.positions + token)
    if (position + 1) % entries.RATIO != 0:
        return
    slot, first, end = find_span(step, num_spans, token)
    if token >= end:
        return
    HALF: tl.constexpr = states.WIDTH // 2
    columns = tl.arange(0, triton.next_power_of_2(entries.WIDTH))[None, :]

    # An online softmax down each column.
    peak = tl.full(columns.shape, -1e30, tl.float32)
    mass, entry = tl.zeros_like(peak), tl.zeros_like(peak)
    for start in range(0, POOLED, ROWS):
        members = start + tl.arange(0, ROWS)[:, None]
        positions = position + 1 - POOLED + members
        inside = (positions >= 0) & (members < POOLED) & (columns < entries.WIDTH)
        rows = ring_rows(states, slot, first, token, position, positions).to(tl.int64)
        own_columns = members // entries.RATIO * entries.WIDTH + columns
        values = states.data + rows * states.WIDTH + own_columns
        logits = tl.load(values + HALF, inside, float("-inf"))
        logits += tl.load(position_bias + members % entries.RATIO * HALF + own_columns, inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(logits, axis=0, keep_dims=True))
        weights, fade = tl.exp(logits - new_peak), tl.exp(peak - new_peak)
        mass = mass * fade + tl.sum(weights, axis=0, keep_dims=True)
        entry = entry * fade + tl.sum(weights * tl.load(values, inside, 0.0), 0, keep_dims=True)
        peak = new_peak
    entry = tl.where(columns < entries.WIDTH, entry / mass, 0.0)
    entry = normalize(entry, gains, epsilon, entries.WIDTH)
    if rotation is not None:
        entry = rotate(entry, rotation, position + 1 - entries.RATIO)
    row = entry_rows(entries, step, slot, position // entries.RATIO, token < end)
    _store_row(entries, shard, row, entry)
