"""Attention over rows that all heads share: MLA, V3.2's selected tokens, and V4.

Each token has its own window and selection, so a program takes one token, and a tile of its heads
makes the matrix for the tensor cores. A row is loaded once, as both key and value. A step with too
few programs to fill the GPU also splits each token's rows.
"""

# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="import, no-untyped-def, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.lookup import (
    describe_shard,
    describe_step,
    find_span,
    held_before,
    holds,
    row_held_at,
)
from outrider.ops.cuda.row_cache import describe_rows, entry_rows, load_rows, ring_rows
from outrider.ops.cuda.rows import as_operand, operand_dtype
from outrider.ops.cuda.softmax import LOG2_E, Splits, count_splits
from outrider.ops.sparse import Rows

# Of a tile's values. With its queries and rotary parts, that fits any GPU's shared memory.
TILE_BYTES = 32768


class Context(NamedTuple):
    """What a token attends to, as `attend_rows` describes it."""

    recent: Rows | None
    window: int
    entries: Rows | None
    selected: Tensor | None
    sinks: Tensor | None

    @property
    def any_cache(self) -> Rows:
        cache = self.recent or self.entries
        assert cache
        return cache


def attend_rows(
    queries: Tensor,
    batch: Batch,
    scale: float,
    value_width: int,
    context: Context,
    programs: int,
    log_mass: Tensor | None = None,
) -> Tensor:
    """`programs` is how many it takes to fill the device."""
    recent, window, entries, selected, sinks = context
    width, dtype = context.any_cache.width, operand_dtype(context.any_cache.data)
    tokens, heads = len(queries), queries.shape[1] // width
    queries = as_operand(queries.view(-1, width), None, dtype).view(tokens, -1)
    values = max(16, triton.next_power_of_2(value_width))
    keys = max(16, min(64, TILE_BYTES // (values * dtype.itemsize)))
    tile_heads = max(16, min(keys, triton.next_power_of_2(heads)))
    tiles = triton.cdiv(heads, tile_heads)
    splits = count_splits(programs, tokens * tiles)
    results = Splits.allocate(queries, heads, value_width, splits, log_mass is not None)
    launch(
        _attend_rows,
        (tokens * tiles, splits),
        *(queries, *results, scale * LOG2_E, recent and describe_rows(recent)),
        *(entries and describe_rows(entries), entries and describe_shard(entries.shard)),
        *(selected, sinks, *describe_step(batch)),
        WINDOW=window,
        SELECTED=0 if selected is None else selected.shape[1],
        HEADS=heads,
        WIDTH=width,
        VALUE_WIDTH=value_width,
        TILE_HEADS=tile_heads,
        KEYS=keys,
        VALUES=values,
        REST=max(16, triton.next_power_of_2(width - value_width)),
        num_warps=8,
        num_stages=2,
    )
    return results.merge(dtype if log_mass is None else torch.float32, log_mass)


@triton.jit(do_not_specialize=["num_spans"])
def _attend_rows(
    queries, out, log_weights, scale, recent, entries, share, selected, sinks, step, num_spans,
    WINDOW: tl.constexpr, SELECTED: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token, split, splits = tl.program_id(0) // TILES, tl.program_id(1), tl.num_programs(1)
    slot, first, span_end = find_span(step, num_spans, token)
    if token >= span_end:
        return
    position = tl.load(step.positions + token)

    # A query is cut in two, like a row: MLA's 576 columns would otherwise be padded to 1,024.
    heads = tl.program_id(0) % TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
    own, live = token.to(tl.int64) * HEADS + heads, heads < HEADS
    columns, rest = tl.arange(0, VALUES)[None, :], VALUE_WIDTH + tl.arange(0, REST)[None, :]
    inside = live[:, None] & (columns < VALUE_WIDTH)
    query = (
        tl.load(queries + own[:, None] * WIDTH + columns, inside, 0.0),
        tl.load(queries + own[:, None] * WIDTH + rest, live[:, None] & (rest < WIDTH), 0.0),
        scale,
    )

    peak = tl.full((TILE_HEADS,), -1e30, tl.float32)
    mass = tl.zeros((TILE_HEADS,), tl.float32)
    mixed = tl.zeros((TILE_HEADS, VALUES), tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + heads, live, 0.0) * 1.4426950408889634, peak)
        mass = tl.where(split == 0, 1.0, mass)

    if recent is not None:
        # The last splits take the window, as they are the likeliest to get no entries.
        begin, end = _cut(tl.minimum(position + 1, WINDOW), splits - 1 - split, splits, KEYS)
        for start in range(begin, end, KEYS):
            ages = start + tl.arange(0, KEYS)
            rows = ring_rows(recent, slot, first, token, position, position - ages)
            peak, mass, mixed = _take_in(
                query, recent, rows, ages < end, peak, mass, mixed, VALUE_WIDTH
            )

    if entries is not None:
        visible = (position + 1) // entries.RATIO
        count = held_before(share, visible) if selected is None else tl.minimum(visible, SELECTED)
        begin, end = _cut(count, split, splits, KEYS)
        for start in range(begin, end, KEYS):
            places = start + tl.arange(0, KEYS)
            if selected is None:
                chosen, wanted = row_held_at(share, places), places < end
            else:
                listed = selected + token.to(tl.int64) * SELECTED + places
                chosen = tl.load(listed, places < end, -1.0).to(tl.int32)
                wanted = holds(share, chosen)
            rows = held_before(share, entry_rows(entries, step, slot, chosen, wanted))
            peak, mass, mixed = _take_in(
                query, entries, rows, wanted, peak, mass, mixed, VALUE_WIDTH
            )

    parts = own * splits + split
    if log_weights is not None:
        tl.store(log_weights + parts, peak + tl.log2(mass), live)
    mixed *= tl.where(mass > 0, 1 / mass, 0.0)[:, None]
    tl.store(out + parts[:, None] * VALUE_WIDTH + columns, mixed, inside)


@triton.jit
def _cut(count, split, splits, KEYS: tl.constexpr):
    """One split's stretch of `count` rows, in whole tiles."""
    each = tl.cdiv(count, splits * KEYS) * KEYS
    return split * each, tl.minimum(split * each + each, count)


@triton.jit
def _take_in(query, cache, rows, wanted, peak, mass, mixed, VALUE_WIDTH: tl.constexpr):
    """Adds a tile of rows to a running softmax."""
    for_values, for_rest, scale = query
    values = load_rows(cache, rows, wanted, 0, VALUE_WIDTH, for_values.shape[1])
    scores = tl.dot(for_values, tl.trans(values), input_precision="ieee")
    if cache.WIDTH > VALUE_WIDTH:
        rest = load_rows(cache, rows, wanted, VALUE_WIDTH, cache.WIDTH, for_rest.shape[1])
        scores = tl.dot(for_rest, tl.trans(rest), scores, input_precision="ieee")
    scores = tl.where(wanted[None, :], scores * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return new_peak, mass * fade + tl.sum(weights, axis=1), mixed
