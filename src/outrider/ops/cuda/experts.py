"""Choosing experts, sorting the choices by expert, and adding up the experts' outputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.target import Target
from outrider.ops.types import Routing


def route(
    logits: Tensor,
    routing: Routing,
    batch: Batch,
    bias: Tensor | None = None,
    table: Tensor | None = None,
    gains: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Padding chooses expert -1, so that no weights are read for it."""
    tokens, experts = logits.shape
    choices, weights = (logits.new_empty(tokens, routing.chosen, dtype=torch.float32) for _ in "cw")
    launch(
        _route,
        (tokens,),
        *(logits, bias, table, gains, batch.tokens, batch.kv_slots),
        *(choices, weights, float(routing.scale)),
        SCORING=routing.scoring,
        NORMALIZE=routing.normalize,
        CHOSEN=routing.chosen,
        GROUPS=routing.groups,
        MEMBERS=experts // routing.groups,
        GROUPS_KEPT=routing.groups_kept,
        RANKED_BY=routing.ranked_by,
        num_warps=1,  # so that no reduction goes through shared memory
    )
    return choices, weights


def combine(
    target: Target,
    x: Tensor,
    count: int,
    weights: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // count, dtype=torch.float32)
    columns = min(1024, triton.next_power_of_2(out.shape[1]))
    rows = target.summed // columns
    launch(
        _combine,
        (triton.cdiv(len(x), rows), triton.cdiv(out.shape[1], columns)),
        *(x, weights, residual, out, len(x)),
        COUNT=count,
        WIDTH=out.shape[1],
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8,
    )
    return out


def list_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The choices' indices in order of expert, and where each expert's begin."""
    listed = choices.new_empty(choices.numel(), dtype=torch.int32)
    starts = choices.new_empty(experts + 1, dtype=torch.int32)
    each = 8
    grid = (triton.cdiv(experts + 1, each),)
    launch(_list, grid, choices, listed, starts, len(listed), EXPERTS=experts, EACH=each, CHUNK=256)
    return listed, starts


@triton.jit
def _route(
    logits, bias, table, gains, token_ids, kv_slots, choices, weights, scale,
    SCORING: tl.constexpr, NORMALIZE: tl.constexpr, CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, GROUPS_KEPT: tl.constexpr, RANKED_BY: tl.constexpr,
):  # fmt: skip
    """One program takes one token, with its scores as [group, expert in the group]."""
    token, places = tl.program_id(0), tl.arange(0, triton.next_power_of_2(CHOSEN))
    picks, shares = tl.full(places.shape, -1, tl.int32), tl.zeros(places.shape, tl.float32)
    if tl.load(kv_slots + token) >= 0:
        EXPERTS: tl.constexpr = GROUPS * MEMBERS
        groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
        members = tl.arange(0, triton.next_power_of_2(MEMBERS))[None, :]
        real = (groups < GROUPS) & (members < MEMBERS)
        experts = tl.where(real, groups * MEMBERS + members, EXPERTS)
        scores = _score(tl.load(logits + token * EXPERTS + experts, real, float("-inf")), SCORING)
        merits = tl.where(real, scores, float("-inf"))
        if bias is not None:
            merits += tl.load(bias + experts, real, 0.0)
        if GROUPS > 1:
            kept = _rank_groups(merits, groups, members, RANKED_BY) < GROUPS_KEPT
            merits = tl.where(kept, merits, float("-inf"))
        free = real
        for place in range(CHOSEN):
            if table is None:
                best = free & (merits == tl.max(merits))
                pick = tl.min(tl.where(best, experts, EXPERTS - 1))
                free &= experts != pick
                merits = tl.where(free, merits, float("-inf"))
            else:
                pick = tl.load(table + tl.load(token_ids + token) * CHOSEN + place).to(tl.int32)
            share = tl.sum(tl.where(experts == pick, scores, 0.0))
            picks = tl.where(places == place, pick, picks)
            shares = tl.where(places == place, share, shares)
        if NORMALIZE:
            shares /= tl.sum(shares, axis=0) + 1e-20
        if gains is not None:
            shares *= tl.load(gains + picks, places < CHOSEN, 0.0)
    tl.store(choices + token * CHOSEN + places, picks, places < CHOSEN)
    tl.store(weights + token * CHOSEN + places, shares * scale, places < CHOSEN)


@triton.jit
def _score(logits, SCORING: tl.constexpr):
    if SCORING == "softmax":
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        # log(1 + small), corrected for what the sum rounded away.
        small = tl.exp(-tl.abs(logits))
        rounded = (1 + small) - 1
        log1p = tl.where(rounded == 0, small, tl.log(1 + small) * small / rounded)
        scores = tl.sqrt(tl.maximum(logits, 0.0) + log1p)
    return scores


@triton.jit
def _rank_groups(merits, groups, members, RANKED_BY: tl.constexpr):
    """For each group, how many beat it. Ties go to the lower one."""
    totals = tl.zeros(groups.shape, tl.float32)
    for _ in range(RANKED_BY):
        best = tl.max(merits, axis=1, keep_dims=True)
        leader = tl.min(tl.where(merits == best, members, members.shape[1]), 1, keep_dims=True)
        merits = tl.where(members == leader, float("-inf"), merits)
        totals += best
    rivals = tl.trans(totals)
    beats = (rivals > totals) | ((rivals == totals) & (tl.trans(groups) < groups))
    return tl.sum(beats.to(tl.int32), axis=1, keep_dims=True)


@triton.jit(do_not_specialize=["num_pairs"])
def _list(
    choices, listed, starts, num_pairs,
    EXPERTS: tl.constexpr, EACH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A counting sort. Each program reads all choices, which takes the place of atomics."""
    experts = tl.program_id(0) * EACH + tl.arange(0, EACH)[:, None]
    earlier = tl.zeros((EACH, CHUNK), tl.int32)
    for start in range(0, num_pairs, CHUNK):
        pairs = start + tl.arange(0, CHUNK)[None, :]
        chosen = tl.load(choices + pairs, pairs < num_pairs, -1.0).to(tl.int32)
        earlier += ((chosen >= 0) & (chosen < experts)).to(tl.int32)
    place = tl.sum(earlier, axis=1, keep_dims=True)
    tl.store(starts + experts, place, experts <= EXPERTS)
    for start in range(0, num_pairs, CHUNK):
        pairs = start + tl.arange(0, CHUNK)[None, :]
        chosen = tl.load(choices + pairs, pairs < num_pairs, -1.0).to(tl.int32)
        own = (chosen == experts).to(tl.int32)
        tl.store(listed + place + tl.cumsum(own, axis=1) - 1, pairs, own > 0)
        place += tl.sum(own, axis=1, keep_dims=True)


@triton.jit(do_not_specialize=["num_rows"])
def _combine(
    x, weights, residual, out, num_rows,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.static_range(COUNT):
        part = tl.load(x + (rows * COUNT + index) * WIDTH + columns, inside, 0.0).to(tl.float32)
        if weights is None:
            total += part / COUNT
        else:
            total += part * tl.load(weights + rows * COUNT + index, rows < num_rows, 0.0)
    if residual is not None:
        total += tl.load(residual + rows * WIDTH + columns, inside, 0.0)
    tl.store(out + rows * WIDTH + columns, total, inside)
