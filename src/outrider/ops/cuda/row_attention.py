"""Attention over rows that all heads share: MLA, V3.2's selected tokens, and V4.

Each token has its own window and selection, so a program takes one token, and a tile of its heads
makes the matrix for the tensor cores. A row is loaded once, as both key and value. A step with too
few programs to fill the GPU also splits each token's rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.cuda.launch import launch_in_parts
from outrider.ops.cuda.lookup import (
    describe_shard,
    describe_step,
    find_span,
    held_before,
    holds,
    program_number,
    row_held_at,
)
from outrider.ops.cuda.row_cache import describe_rows, entry_rows, load_rows, ring_rows
from outrider.ops.cuda.rows import as_operand, operand_dtype, tile_itemsize
from outrider.ops.cuda.softmax import (
    LOG2_E,
    Splits,
    count_splits,
    start_softmax,
    store_split,
    weigh,
)
from outrider.ops.cuda.target import Target
from outrider.ops.interface import row_width
from outrider.ops.shard import WHOLE
from outrider.ops.types import Attended, RowStorage, Softmax


def attend_rows(
    target: Target,
    queries: Tensor,
    batch: Batch,
    softmax: Softmax,
    value_width: int,
    recent: RowStorage | None,
    entries: RowStorage | None,
    selected: Tensor | None,
    programs: int,
) -> Attended:
    """`programs` is how many it takes to fill the device."""
    width, sharded = row_width(softmax, recent, entries), bool(entries and entries.shard != WHOLE)
    data = next(cache.data for cache in (recent, entries) if cache)
    dtype = operand_dtype(data)
    tokens, heads = len(queries), queries.shape[1] // width
    queries = as_operand(target, queries.view(-1, width), None, dtype).view(tokens, -1)
    values = max(16, triton.next_power_of_2(value_width))
    fitting = target.latent_bytes // (values * tile_itemsize(target, data))
    keys = max(16, min(target.latent_rows, fitting))
    tile_heads = max(16, min(keys, triton.next_power_of_2(heads)))
    tiles = triton.cdiv(heads, tile_heads)
    splits = count_splits(programs, tokens * tiles)
    results = Splits.allocate(queries, heads, value_width, splits, sharded)
    launch_in_parts(
        target.most_programs,
        0,
        _attend_rows,
        (tokens * tiles, splits),
        *(queries, *results, softmax.scale * LOG2_E, recent and describe_rows(recent)),
        *(entries and describe_rows(entries), entries and describe_shard(entries.shard)),
        *(selected, softmax.sinks, *describe_step(batch)),
        WINDOW=softmax.window,
        WHOLE_SPAN=softmax.whole_span,
        ANCHORED=softmax.anchored,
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
    return results.merge(dtype, sharded)


@triton.jit(do_not_specialize=["num_spans", "skipped"])
def _attend_rows(
    queries, out, log_weights, scale, recent, entries, shard, selected, sinks, step, num_spans,
    skipped,
    WINDOW: tl.constexpr, WHOLE_SPAN: tl.constexpr, ANCHORED: tl.constexpr, SELECTED: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    program = program_number(0, skipped)
    token, split, splits = program // TILES, tl.program_id(1), tl.num_programs(1)
    slot, first, span_end = find_span(step, num_spans, token)
    if token >= span_end:
        return
    position = tl.load(step.positions + token)

    # A query is cut in two, like a row: MLA's 576 columns would otherwise be padded to 1,024.
    heads = program % TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
    own, live = token.to(tl.int64) * HEADS + heads, heads < HEADS
    columns, rest = tl.arange(0, VALUES)[None, :], VALUE_WIDTH + tl.arange(0, REST)[None, :]
    inside = live[:, None] & (columns < VALUE_WIDTH)
    query = (
        tl.load(queries + own[:, None] * WIDTH + columns, inside, 0.0),
        tl.load(queries + own[:, None] * WIDTH + rest, live[:, None] & (rest < WIDTH), 0.0),
        scale,
    )

    peak, mass, mixed = start_softmax(sinks, heads, live, split, VALUES)

    if recent is not None:
        origin = position - (token - first) if ANCHORED else position
        last = position + (span_end - 1 - token) if WHOLE_SPAN else position
        seen = tl.minimum(origin + 1, WINDOW) + last - origin
        # The last splits take the window, as they are the likeliest to get no entries.
        begin, end = _cut(seen, splits - 1 - split, splits, KEYS)
        for start in range(begin, end, KEYS):
            ages = start + tl.arange(0, KEYS)
            rows = ring_rows(recent, slot, first, token, position, last - ages)
            peak, mass, mixed = _take_in(
                query, recent, rows, ages < end, peak, mass, mixed, VALUE_WIDTH
            )

    if entries is not None:
        visible = (position + 1) // entries.RATIO
        count = held_before(shard, visible) if selected is None else tl.minimum(visible, SELECTED)
        begin, end = _cut(count, split, splits, KEYS)
        for start in range(begin, end, KEYS):
            places = start + tl.arange(0, KEYS)
            if selected is None:
                chosen, wanted = row_held_at(shard, places), places < end
            else:
                listed = selected + token.to(tl.int64) * SELECTED + places
                chosen = tl.load(listed, places < end, -1.0).to(tl.int32)
                wanted = holds(shard, chosen)
            rows = held_before(shard, entry_rows(entries, step, slot, chosen, wanted))
            peak, mass, mixed = _take_in(
                query, entries, rows, wanted, peak, mass, mixed, VALUE_WIDTH
            )
    store_split(out, log_weights, own * splits + split, live, peak, mass, mixed, VALUE_WIDTH)


@triton.jit
def _cut(count, split, splits, KEYS: tl.constexpr):
    """One split's range of `count` rows, in whole tiles."""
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
    weights, peak, mass, mixed = weigh(scores * scale, wanted[None, :], peak, mass, mixed)
    return peak, mass, tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
