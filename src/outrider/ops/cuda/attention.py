"""Storing keys and values, and one attention kernel for prefill, decode and verification.

Its programs each take a tile of one span's tokens, with all the query heads that share one key
head, so verifying a few drafts reads the cache no more often than decoding does. A step with too
few tiles to fill the GPU also splits each context, and a second kernel merges the parts.

The launch depends only on the batch's sizes, never on its contents, so a graph can hold it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.cuda.elementwise import activate
from outrider.ops.cuda.launch import launch, launch_in_parts
from outrider.ops.cuda.lookup import (
    describe_shard,
    describe_step,
    find_span,
    find_tile,
    held_before,
    holds,
    row_held_at,
)
from outrider.ops.cuda.rows import (
    as_operand,
    describe_rotation,
    normalize,
    operand_dtype,
    rotate,
    saturate,
    tile_itemsize,
    to_int8,
)
from outrider.ops.cuda.softmax import (
    LOG2_E,
    Splits,
    count_splits,
    start_softmax,
    store_split,
    weigh,
)
from outrider.ops.cuda.target import Target
from outrider.ops.interface import PlainKV
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.types import Attended, KVStorage, Norm, Rotation, Softmax

SHORT_STEP = 64  # up to this many tokens, spans are taken to be decodes and verifications


def rotate_and_store(
    target: Target,
    qkv: Tensor,
    rotations: Tensor | None,
    cache: KVStorage,
    batch: Batch,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    shard: Shard = WHOLE,
) -> Tensor:
    """Returns the queries in attention's type. A token with a negative KV slot is not stored."""
    data, scales = _data_and_scales(cache)
    _, _, kv_heads, size = data.shape
    heads = qkv.shape[1] // size - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads * size, dtype=operand_dtype(data))
    turns = None if rotations is None else describe_rotation(Rotation(rotations, 0, False))
    launch(
        _rotate_and_store,
        (len(qkv), 2),
        *(qkv, turns, batch.positions, batch.kv_slots),
        *(queries, data, scales, describe_shard(shard)),
        *(query_norm or (None, 0.0)),
        *(key_norm or (None, 0.0)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        MOST=max(1, target.head_elements // triton.next_power_of_2(size)),
        LIMIT=torch.finfo(queries.dtype).max,
        num_warps=8,
    )
    return queries


def attend(
    target: Target,
    queries: Tensor,
    cache: KVStorage,
    batch: Batch,
    softmax: Softmax,
    shard: Shard,
    programs: int,
) -> Attended:
    """`programs` is how many it takes to fill the device."""
    data, scales = _data_and_scales(cache)
    _, _, kv_heads, size = data.shape
    queries = as_operand(target, queries, None, operand_dtype(data))
    tokens, spans, heads = len(queries), len(batch.slots), queries.shape[1] // size
    group, dims = heads // kv_heads, max(16, triton.next_power_of_2(size))
    keys = max(16, min(64, target.key_bytes // (dims * tile_itemsize(target, data))))
    rows = max(16 if tokens <= SHORT_STEP else keys, triton.next_power_of_2(group))
    fewest_tiles = triton.cdiv(tokens, rows // group)
    most_tiles = min(tokens, fewest_tiles + spans - 1)
    splits = count_splits(programs, fewest_tiles * kv_heads)
    results = Splits.allocate(queries, heads, size, splits, shard != WHOLE)
    launch_in_parts(
        target.most_programs,
        1,
        _attend,
        (kv_heads, most_tiles, splits),
        *(queries, data, scales, describe_shard(shard), *results),
        *(*describe_step(batch), softmax.scale * LOG2_E, softmax.sinks),
        SOFT_CAP=softmax.soft_cap * LOG2_E if softmax.soft_cap else None,
        WINDOW=softmax.window,
        CHUNKED=softmax.chunked,
        WHOLE_SPAN=softmax.whole_span,
        ANCHORED=softmax.anchored,
        BLOCK_SIZE=batch.block_size // shard.size,
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        ROWS=rows,
        KEYS=keys,
        DIMS=dims,
        num_stages=3,
    )
    return results.merge(queries.dtype, shard != WHOLE)


def _data_and_scales(cache: KVStorage) -> tuple[Tensor, Tensor | None]:
    assert isinstance(cache, PlainKV)
    data, *scales = cache.tensors
    return data, scales[0] if scales else None


@triton.jit
def _rotate_and_store(
    qkv, turns, positions, kv_slots, queries, cache, scales, shard,
    query_gains, query_epsilon, key_gains, key_epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, MOST: tl.constexpr,
    LIMIT: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    QUERIES: tl.constexpr = HEADS * SIZE
    KEYS: tl.constexpr = KV_HEADS * SIZE
    source = qkv + token * (QUERIES + 2 * KEYS)
    position, kv_slot = tl.load(positions + token), tl.load(kv_slots + token).to(tl.int64)
    if tl.program_id(1) == 0:
        _move_heads(
            source, query_gains, query_epsilon, turns, position, queries, None, token,
            HEADS, SIZE, MOST, LIMIT,
        )  # fmt: skip
    elif holds(shard, kv_slot):
        row = 2 * held_before(shard, kv_slot)
        _move_heads(
            source + QUERIES, key_gains, key_epsilon, turns, position, cache, scales, row,
            KV_HEADS, SIZE, MOST, LIMIT,
        )  # fmt: skip
        _move_heads(
            source + QUERIES + KEYS, None, 0.0, None, position, cache, scales, row + 1,
            KV_HEADS, SIZE, MOST, LIMIT,
        )  # fmt: skip


@triton.jit
def _move_heads(
    source, gains, epsilon, turns, position, out, scales, row,
    HEADS: tl.constexpr, SIZE: tl.constexpr, MOST: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """Up to `MOST` at a time."""
    EACH: tl.constexpr = MOST if HEADS > MOST else triton.next_power_of_2(HEADS)
    dims = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    for first in range(0, HEADS, EACH):
        heads = first + tl.arange(0, EACH)[:, None]
        inside = (heads < HEADS) & (dims < SIZE)
        x = tl.load(source + heads * SIZE + dims, inside, 0.0).to(tl.float32)
        x = normalize(x, gains, epsilon, SIZE)
        if turns is not None:
            x = rotate(x, turns, position)
        x = saturate(x, LIMIT)
        if scales is not None:
            x, steps = to_int8(x)
            tl.store(scales + row * HEADS + heads, steps, heads < HEADS)
        tl.store(out + row * (HEADS * SIZE) + heads * SIZE + dims, x, inside)


@triton.jit(do_not_specialize=["num_spans", "skipped"])
def _attend(
    queries, cache, scales, shard, out, log_weights, step, num_spans, scale, sinks, skipped,
    SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr, CHUNKED: tl.constexpr,
    WHOLE_SPAN: tl.constexpr, ANCHORED: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    kv_head, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # a prompt's longest contexts start first
    if skipped is not None:
        tile += skipped
    slot, first, count = find_tile(
        tile, step.span_starts, step.slots, num_spans, step.SPANS, ROWS // GROUP
    )
    if count == 0:
        return
    table = step.block_tables + slot.to(tl.int64) * step.table_stride
    first_position = tl.load(step.positions + first)

    # A row is one head of one token.
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    own_positions = (first_position + rows // GROUP)[:, None]
    heads = ((first + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    live = rows < count * GROUP
    q = tl.load(queries + heads[:, None] * SIZE + dims, live[:, None] & (dims < SIZE), 0.0)

    origin, stop = first_position, first_position + count
    if WHOLE_SPAN or ANCHORED:
        _, span_first, span_end = find_span(step, num_spans, first)
        if ANCHORED:
            origin -= first - span_first
        if WHOLE_SPAN:
            stop = first_position + span_end - first
    oldest = 0 if WINDOW is None else tl.maximum(origin - WINDOW + 1, 0)
    if CHUNKED:
        oldest = first_position - first_position % WINDOW
    # From here on, a context counts only the positions that this rank holds.
    oldest, total = held_before(shard, oldest), held_before(shard, stop)
    each = tl.cdiv(total - oldest, splits * KEYS) * KEYS
    begin = oldest + split * each
    end = tl.minimum(begin + each, total)

    peak, mass, mixed = start_softmax(sinks, kv_head * GROUP + rows % GROUP, live, split, DIMS)
    for start in range(begin, end, KEYS):
        context = start + tl.arange(0, KEYS)
        blocks = tl.load(table + context // BLOCK_SIZE, context < end, 0)
        kv_slots = (blocks * BLOCK_SIZE + context % BLOCK_SIZE).to(tl.int64)
        addresses = cache + (kv_slots[:, None] * (2 * KV_HEADS) + kv_head) * SIZE + dims
        stored = (context[:, None] < end) & (dims < SIZE)
        keys = tl.load(addresses, stored, 0.0)
        values = tl.load(addresses + KV_HEADS * SIZE, stored, 0.0)
        key_positions = row_held_at(shard, context)[None, :]
        visible = key_positions < (stop if WHOLE_SPAN else own_positions + 1)
        if CHUNKED:
            visible &= key_positions >= own_positions - own_positions % WINDOW
        elif WINDOW is not None and not ANCHORED:
            visible &= key_positions > own_positions - WINDOW
        scores = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee") * scale
        if scales is not None:  # codes multiply exactly, and their scales apply to the products
            steps = scales + kv_slots[None, :] * (2 * KV_HEADS) + kv_head
            scores *= tl.load(steps, context[None, :] < end, 0.0).to(tl.float32)
        if SOFT_CAP is not None:
            scores = SOFT_CAP * activate(scores / SOFT_CAP, "tanh")
        weights, peak, mass, mixed = weigh(scores, visible, peak, mass, mixed)
        if scales is not None:
            weights *= tl.load(steps + KV_HEADS, context[None, :] < end, 0.0).to(tl.float32)
        mixed = tl.dot(weights.to(q.dtype), values.to(q.dtype), mixed, input_precision="ieee")
    store_split(out, log_weights, heads * splits + split, live, peak, mass, mixed, SIZE)
