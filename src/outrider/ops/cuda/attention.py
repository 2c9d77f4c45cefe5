"""Paged attention: one kernel for prefill, decode and verification.

A program takes a tile of one span's tokens, with all the query heads that share one key head, so
verifying a few drafts reads the cache no more often than decoding does. A step with too few tiles
to fill the GPU also splits each context, and a second kernel merges the parts.

The launch depends only on the batch's sizes, never on its contents, so a graph can hold it.
"""

# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="import, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.lookup import (
    describe_shard,
    find_tile,
    held_before,
    most_spans,
    row_held_at,
)
from outrider.ops.cuda.rows import as_operand, operand_dtype
from outrider.ops.cuda.softmax import LOG2_E, Splits, count_splits
from outrider.ops.shard import WHOLE, Shard

SHORT_STEP = 64  # up to this many tokens, spans are taken to be decodes and verifications
KEY_TILE_BYTES = 16384  # with values and double buffering, fits any GPU's shared memory


def attend(
    queries: Tensor,
    cache: tuple[Tensor, Tensor | None],
    batch: Batch,
    scale: float,
    window: int | None,
    programs: int,
    shard: Shard = WHOLE,
    log_mass: Tensor | None = None,
) -> Tensor:
    """`programs` is how many it takes to fill the device."""
    _, _, kv_heads, size = cache[0].shape
    queries = as_operand(queries, None, operand_dtype(cache[0]))
    tokens, spans, heads = len(queries), len(batch.slots), queries.shape[1] // size
    group, dims = heads // kv_heads, max(16, triton.next_power_of_2(size))
    keys = max(16, min(64, KEY_TILE_BYTES // (dims * queries.itemsize)))
    rows = max(16 if tokens <= SHORT_STEP else keys, triton.next_power_of_2(group))
    fewest_tiles = triton.cdiv(tokens, rows // group)
    most_tiles = min(tokens, fewest_tiles + spans - 1)
    splits = count_splits(programs, fewest_tiles * kv_heads)
    results = Splits.allocate(queries, heads, size, splits, log_mass is not None)
    launch(
        _attend,
        (kv_heads, most_tiles, splits),
        *(queries, *cache, describe_shard(shard), *results),
        *(batch.span_starts, batch.slots, batch.positions),
        *(batch.block_tables, batch.block_tables.stride(0), spans, scale * LOG2_E),
        WINDOW=window,
        BLOCK_SIZE=batch.block_size // shard.size,
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        SPANS=most_spans(batch),
        ROWS=rows,
        KEYS=keys,
        DIMS=dims,
        num_stages=3,
    )
    return results.merge(queries.dtype if log_mass is None else torch.float32, log_mass)


@triton.jit(do_not_specialize=["table_stride", "num_spans"])
def _attend(
    queries, cache, scales, share, out, log_weights, span_starts, slots, positions,
    block_tables, table_stride, num_spans, scale,
    WINDOW: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    SPANS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    kv_head, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # a prompt's longest contexts start first
    slot, first, count = find_tile(tile, span_starts, slots, num_spans, SPANS, ROWS // GROUP)
    if count == 0:
        return
    table = block_tables + slot.to(tl.int64) * table_stride
    first_position = tl.load(positions + first)

    # A row is one head of one token.
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    own_positions = (first_position + rows // GROUP)[:, None]
    heads = ((first + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    live = rows < count * GROUP
    q = tl.load(queries + heads[:, None] * SIZE + dims, live[:, None] & (dims < SIZE), 0.0)

    oldest = 0 if WINDOW is None else tl.maximum(first_position - WINDOW + 1, 0)
    # From here on, a context counts only the positions that this rank holds.
    oldest, total = held_before(share, oldest), held_before(share, first_position + count)
    each = tl.cdiv(total - oldest, splits * KEYS) * KEYS
    begin = oldest + split * each
    end = tl.minimum(begin + each, total)

    # Softmax as it goes, in base 2. A finite start keeps a row that sees no key free of NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, DIMS), tl.float32)
    for start in range(begin, end, KEYS):
        context = start + tl.arange(0, KEYS)
        blocks = tl.load(table + context // BLOCK_SIZE, context < end, 0)
        kv_slots = (blocks * BLOCK_SIZE + context % BLOCK_SIZE).to(tl.int64)
        addresses = cache + (kv_slots[:, None] * (2 * KV_HEADS) + kv_head) * SIZE + dims
        stored = (context[:, None] < end) & (dims < SIZE)
        keys = tl.load(addresses, stored, 0.0)
        values = tl.load(addresses + KV_HEADS * SIZE, stored, 0.0)
        key_positions = row_held_at(share, context)[None, :]
        visible = key_positions <= own_positions
        if WINDOW is not None:
            visible &= key_positions > own_positions - WINDOW
        scores = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee") * scale
        if scales is not None:  # codes multiply exactly, and their scales apply to the products
            steps = scales + kv_slots[None, :] * (2 * KV_HEADS) + kv_head
            scores *= tl.load(steps, context[None, :] < end, 0.0).to(tl.float32)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * fade + tl.sum(weights, axis=1)
        mixed = mixed * fade[:, None]
        if scales is not None:
            weights *= tl.load(steps + KV_HEADS, context[None, :] < end, 0.0).to(tl.float32)
        mixed = tl.dot(weights.to(q.dtype), values.to(q.dtype), mixed, input_precision="ieee")
        peak = new_peak

    parts = heads * splits + split
    if log_weights is not None:
        tl.store(log_weights + parts, peak + tl.log2(mass), live)
    mixed *= tl.where(mass > 0, 1 / mass, 0.0)[:, None]
    tl.store(out + parts[:, None] * SIZE + dims, mixed, live[:, None] & (dims < SIZE))
