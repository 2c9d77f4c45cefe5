"""The indexer: one kernel scores each token's entries, and a second picks the best.

Nothing is sorted. Scores are kept as integers of the same order, and bisection finds the cut-off.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.lookup import describe_step, find_span
from outrider.ops.cuda.row_cache import describe_rows, entry_rows, load_rows
from outrider.ops.cuda.rows import operand_dtype
from outrider.ops.cuda.target import Target
from outrider.ops.types import RowStorage

# As many tokens are scored at a time as have room. The size is fixed, so that the short trial run
# that sizes the cache takes as much memory as the longest context does.
SCRATCH_SCORES = 1 << 25
CHUNK = 4096


def select_top(
    target: Target,
    queries: Tensor,
    weights: Tensor | None,
    keys: RowStorage,
    count: int,
    batch: Batch,
    block: int,
    programs: int,
) -> Tensor:
    """`programs` is how many it takes to fill the device."""
    tokens, heads = len(queries), queries.shape[1] // keys.width
    longest = batch.block_tables.shape[1] * batch.block_size // (block or keys.ratio)
    stride = max(1, triton.cdiv(longest, 16)) * 16
    scores = queries.new_empty(SCRATCH_SCORES, dtype=torch.int32)
    selected = queries.new_empty(tokens, count, dtype=torch.float32)
    dims, chunk = max(16, triton.next_power_of_2(keys.width)), triton.next_power_of_2(stride)
    itemsize = operand_dtype(keys.data).itemsize
    tile_heads = max(16, triton.next_power_of_2(heads))
    sizes = {"BLOCK": block} if block else {"HEADS": heads, "TILE_HEADS": tile_heads}
    each = min(SCRATCH_SCORES // stride, target.most_programs or SCRATCH_SCORES)
    for first in range(0, tokens, each):
        some = min(tokens - first, each)
        launch(
            _score_blocks if block else _score,
            (some, triton.cdiv(programs, some)),
            *(scores, stride, first, queries, weights, describe_rows(keys), *describe_step(batch)),
            COUNT=count,
            **sizes,
            KEYS=max(16, min(64, target.key_bytes // (dims * itemsize))),
            DIMS=dims,
            num_warps=2 * itemsize,  # float32 products stay in registers, off the tensor cores
        )
        launch(
            _select,
            (some,),
            *(scores, stride, first, selected, batch.positions),
            COUNT=count,
            RATIO=block or keys.ratio,
            LEAD=int(not block),
            CHUNK=min(CHUNK, chunk),
            num_warps=8,
        )
    return selected


def ungroup(selected: Tensor, ratio: int, batch: Batch, own_apart: bool = False) -> Tensor:
    (tokens, count), lead = selected.shape, int(not own_apart)
    out = selected.new_empty(tokens, (count + 1) * ratio - lead)
    launch(_ungroup, (tokens,), selected, batch.positions, out, COUNT=count, RATIO=ratio, LEAD=lead)
    return out


@triton.jit
def _ungroup(
    selected, positions, out, COUNT: tl.constexpr, RATIO: tl.constexpr, LEAD: tl.constexpr
):
    WIDTH: tl.constexpr = (COUNT + 1) * RATIO - LEAD
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    end, groups = tl.load(positions + token) + 1, columns // RATIO
    whole = (end - 1 + LEAD) // RATIO
    taken = tl.minimum(COUNT, whole)
    entries = tl.load(selected + token * COUNT + groups, groups < taken, 0.0).to(tl.int32)
    tokens = tl.where(groups < taken, entries, whole) * RATIO + columns % RATIO
    tokens = tl.where((groups <= taken) & (tokens < end), tokens, -1)
    tl.store(out + token * WIDTH + columns, tokens.to(tl.float32), columns < WIDTH)


@triton.jit(do_not_specialize=["first_token", "num_spans"])
def _score(
    scores, stride, first_token, queries, weights, keys, step, num_spans,
    COUNT: tl.constexpr, HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    token = first_token + tl.program_id(0)
    visible = (tl.load(step.positions + token) + 1) // keys.RATIO
    if visible <= COUNT:  # all are taken, so none is scored; padding returns here too
        return
    slot, _, _ = find_span(step, num_spans, token)
    heads, dims = tl.arange(0, TILE_HEADS)[None, :], tl.arange(0, DIMS)[:, None]
    own = token.to(tl.int64) * HEADS + heads
    q = tl.load(queries + own * keys.WIDTH + dims, (heads < HEADS) & (dims < keys.WIDTH), 0.0)
    gains = 1.0 if weights is None else tl.load(weights + own, heads < HEADS, 0.0)
    for start in range(tl.program_id(1) * KEYS, visible, tl.num_programs(1) * KEYS):
        entries = start + tl.arange(0, KEYS)
        rows = entry_rows(keys, step, slot, entries, entries < visible)
        tile = load_rows(keys, rows, entries < visible, 0, keys.WIDTH, DIMS)
        dots = tl.dot(tile, q.to(tile.dtype), input_precision="ieee")
        ordered = _ordered(tl.sum(tl.maximum(dots, 0.0) * gains, axis=1))
        tl.store(scores + tl.program_id(0) * stride + entries, ordered, entries < visible)


@triton.jit(do_not_specialize=["first_token", "num_spans"])
def _score_blocks(
    scores, stride, first_token, queries, weights, keys, step, num_spans,
    COUNT: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    token = first_token + tl.program_id(0)
    visible = tl.load(step.positions + token) // BLOCK
    if visible <= COUNT:
        return
    slot, _, _ = find_span(step, num_spans, token)
    dims = tl.arange(0, DIMS)[None, :]
    q = tl.load(queries + token.to(tl.int64) * keys.WIDTH + dims, dims < keys.WIDTH, 0.0)
    for block in range(tl.program_id(1), visible, tl.num_programs(1)):
        best = tl.full((KEYS,), float("-inf"), tl.float32)
        for start in range(0, BLOCK, KEYS):
            within = start + tl.arange(0, KEYS)
            rows = entry_rows(keys, step, slot, block * BLOCK + within, within < BLOCK)
            tile = load_rows(keys, rows, within < BLOCK, 0, keys.WIDTH, DIMS)
            dots = tl.sum(tile.to(tl.float32) * q, axis=1)
            best = tl.where(within < BLOCK, tl.maximum(best, dots), best)
        tl.store(scores + tl.program_id(0) * stride + block, tl.max(_ordered(best), axis=0))


@triton.jit
def _ordered(scores):
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # and -0 ties with 0


@triton.jit(do_not_specialize=["first_token"])
def _select(
    scores, stride, first_token, selected, positions,
    COUNT: tl.constexpr, RATIO: tl.constexpr, LEAD: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    token = first_token + tl.program_id(0)
    row, out = scores + tl.program_id(0) * stride, selected + token.to(tl.int64) * COUNT
    visible = (tl.load(positions + token) + LEAD) // RATIO
    if visible <= COUNT:
        places = tl.arange(0, triton.next_power_of_2(COUNT))
        tl.store(out + places, tl.where(places < visible, places, -1), places < COUNT)
        return

    # At least COUNT scores reach `low`, and fewer exceed `high`.
    low, high = tl.full((), -(2**31) + 1, tl.int64), tl.full((), 2**31 - 1, tl.int64)
    reaching, exceeding = visible, tl.zeros_like(visible)
    while (low < high) & (reaching > COUNT):
        middle = (low + high) >> 1
        tally = tl.zeros((CHUNK,), tl.int32)
        for start in range(0, visible, CHUNK):
            tally += (_load_scores(row, start, visible, CHUNK) > middle.to(tl.int32)).to(tl.int32)
        above = tl.sum(tally, axis=0)
        if above >= COUNT:
            low, reaching = middle + 1, above
        else:
            high, exceeding = middle, above

    # All above `high` are taken, and the earliest of those between the two.
    taken, ties_left = tl.zeros_like(visible), COUNT - exceeding
    for start in range(0, visible, CHUNK):
        own = _load_scores(row, start, visible, CHUNK)
        ties = ((own >= low.to(tl.int32)) & (own <= high.to(tl.int32))).to(tl.int32)
        wins = (own > high.to(tl.int32)) | ((ties > 0) & (tl.cumsum(ties, axis=0) <= ties_left))
        ranks = taken + tl.cumsum(wins.to(tl.int32), axis=0) - 1
        tl.store(out + ranks, start + tl.arange(0, CHUNK), wins)
        taken += tl.sum(wins.to(tl.int32), axis=0)
        ties_left -= tl.sum(ties, axis=0)


@triton.jit
def _load_scores(row, start, visible, CHUNK: tl.constexpr):
    entries = start + tl.arange(0, CHUNK)
    return tl.load(row + entries, entries < visible, -(2**31))
