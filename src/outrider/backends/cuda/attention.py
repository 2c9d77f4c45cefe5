"""Paged attention: one kernel for prefill, decode and verification.

A program takes a tile of one span's tokens, with all the query heads that share one key head, so
verifying a few drafts reads the cache no more often than decoding does. A step with too few tiles
to fill the GPU also splits each context, and a second kernel merges the parts.

The launch depends only on the batch's sizes, never on its contents, so a graph can hold it.
"""

# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="import, no-untyped-def, untyped-decorator"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.cuda.launch import launch
from outrider.batch import Batch

MAX_SPLITS = 32
SHORT_STEP = 64  # up to this many tokens, spans are taken to be decodes and verifications
KEY_TILE_BYTES = 16384  # with values and double buffering, fits any GPU's shared memory


def attend(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, window: int | None, programs: int
) -> Tensor:
    """`programs` is how many it takes to fill the device."""
    _, _, kv_heads, size = cache.shape
    tokens, spans, heads = len(queries), len(batch.seats), queries.shape[1] // size
    group, dims = heads // kv_heads, max(16, triton.next_power_of_2(size))
    keys = max(16, min(64, KEY_TILE_BYTES // (dims * cache.itemsize)))
    rows = max(16 if tokens <= SHORT_STEP else keys, triton.next_power_of_2(group))
    fewest_tiles = triton.cdiv(tokens, rows // group)
    most_tiles = min(tokens, fewest_tiles + spans - 1)
    splits = max(1, min(MAX_SPLITS, programs // (fewest_tiles * kv_heads)))

    out = parts = torch.empty_like(queries)
    log_weights = None
    if splits > 1:
        parts = queries.new_empty(tokens, heads, splits, size, dtype=torch.float32)
        log_weights = queries.new_empty(tokens, heads, splits, dtype=torch.float32)
    launch(
        _attend,
        (kv_heads, most_tiles, splits),
        *(queries, cache, parts, log_weights, batch.span_starts, batch.seats, batch.positions),
        *(batch.block_tables, batch.block_tables.stride(0), spans, scale * math.log2(math.e)),
        WINDOW=window,
        BLOCK_SIZE=batch.block_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        SPANS=triton.next_power_of_2(len(batch.block_tables)),
        ROWS=rows,
        KEYS=keys,
        DIMS=dims,
        num_stages=3,
    )
    if splits > 1:
        arguments = (parts, log_weights, out, splits)
        launch(_merge, (tokens * heads,), *arguments, SIZE=size, SPLITS=MAX_SPLITS, DIMS=dims)
    return out


@triton.jit(do_not_specialize=["table_stride", "num_spans"])
def _attend(
    queries, cache, out, log_weights, span_starts, seats, positions,
    block_tables, table_stride, num_spans, scale,
    WINDOW: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    SPANS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    kv_head, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # a prompt's longest contexts start first
    seat, first, count = _find_tile(tile, span_starts, seats, num_spans, SPANS, ROWS // GROUP)
    if count == 0:
        return
    table = block_tables + seat.to(tl.int64) * table_stride
    first_position = tl.load(positions + first)

    # A row is one head of one token.
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    own_positions = (first_position + rows // GROUP)[:, None]
    heads = ((first + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    live = rows < count * GROUP
    q = tl.load(queries + heads[:, None] * SIZE + dims, live[:, None] & (dims < SIZE), 0.0)

    oldest = 0 if WINDOW is None else tl.maximum(first_position - WINDOW + 1, 0)
    share = tl.cdiv(first_position + count - oldest, splits * KEYS) * KEYS
    begin = oldest + split * share
    end = tl.minimum(begin + share, first_position + count)

    # Softmax as it goes, in base 2. A finite start keeps a row that sees no key free of NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, DIMS), tl.float32)
    for start in range(begin, end, KEYS):
        context = start + tl.arange(0, KEYS)
        blocks = tl.load(table + context // BLOCK_SIZE, context < end, 0)
        slots = (blocks * BLOCK_SIZE + context % BLOCK_SIZE).to(tl.int64)
        addresses = cache + (slots[:, None] * (2 * KV_HEADS) + kv_head) * SIZE + dims
        stored = (context[:, None] < end) & (dims < SIZE)
        keys = tl.load(addresses, stored, 0.0)
        values = tl.load(addresses + KV_HEADS * SIZE, stored, 0.0)
        visible = context[None, :] <= own_positions
        if WINDOW is not None:
            visible &= context[None, :] > own_positions - WINDOW
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * fade + tl.sum(weights, axis=1)
        mixed = mixed * fade[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
        peak = new_peak

    parts = heads * splits + split
    if log_weights is not None:
        tl.store(log_weights + parts, peak + tl.log2(mass), live)
    mixed *= tl.where(mass > 0, 1 / mass, 0.0)[:, None]
    tl.store(out + parts[:, None] * SIZE + dims, mixed, live[:, None] & (dims < SIZE))


@triton.jit
def _find_tile(tile, span_starts, seats, num_spans, SPANS: tl.constexpr, TOKENS: tl.constexpr):
    """A tile's seat, first token and number of tokens, which is 0 if the step has fewer tiles."""
    spans = tl.arange(0, SPANS)
    starts = tl.load(span_starts + spans, spans < num_spans, 0)
    ends = tl.load(span_starts + spans + 1, spans < num_spans, 0)
    span_seats = tl.load(seats + spans, spans < num_spans, 0)
    tiles = tl.cdiv(ends - starts, TOKENS)
    within = tile - (tl.cumsum(tiles, axis=0) - tiles)
    owner = (within >= 0) & (within < tiles)
    firsts = starts + within * TOKENS
    return (
        tl.sum(tl.where(owner, span_seats, 0), axis=0),
        tl.sum(tl.where(owner, firsts, 0), axis=0),
        tl.sum(tl.where(owner, tl.minimum(ends - firsts, TOKENS), 0), axis=0),
    )


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    parts, log_weights, out, num_splits,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    head, splits, dims = tl.program_id(0), tl.arange(0, SPLITS)[:, None], tl.arange(0, DIMS)
    own, used = head * num_splits + splits, splits < num_splits
    logs = tl.load(log_weights + own, used, float("-inf"))
    mixed = tl.load(parts + own * SIZE + dims[None, :], used & (dims[None, :] < SIZE), 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(mixed * weights, axis=0) / tl.sum(weights)
    tl.store(out + head * SIZE + dims, merged, dims < SIZE)
