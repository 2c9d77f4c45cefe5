"""What the attention kernels share: a context may be split among programs, and merged after.

Scores are in base 2. Each split leaves its weighted mean of values and its log-sum-exp.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.cuda.launch import launch
from outrider.ops.types import Attended

MAX_SPLITS = 32
LOG2_E = math.log2(math.e)


class Splits(NamedTuple):
    """Where a kernel leaves its results. With no `log_weights`, they are final."""

    parts: Tensor  # [tokens, heads, splits, size]
    log_weights: Tensor | None

    @classmethod
    def allocate(
        cls, like: Tensor, heads: int, size: int, splits: int, for_shard: bool
    ) -> "Splits":
        shape = (len(like), heads, splits)
        if splits == 1 and not for_shard:
            return cls(like.new_empty(*shape, size), None)
        parts = like.new_empty(*shape, size, dtype=torch.float32)
        return cls(parts, parts.new_empty(shape))

    def merge(self, dtype: torch.dtype, for_shard: bool) -> Attended:
        """A shard's results stay in float32, as they have yet to be merged with the others."""
        tokens, heads, splits, size = self.parts.shape
        if self.log_weights is None:
            return Attended(self.parts.flatten(1), None)
        dtype = torch.float32 if for_shard else dtype
        out = self.parts.new_empty(tokens, heads * size, dtype=dtype)
        log_sum_exp = self.parts.new_empty(tokens, heads) if for_shard else None
        launch(
            _merge,
            (tokens * heads,),
            *(*self, out, log_sum_exp, splits),
            SIZE=size,
            SPLITS=MAX_SPLITS,
            DIMS=max(16, triton.next_power_of_2(size)),
        )
        return Attended(out, log_sum_exp)


def count_splits(programs: int, busy: int) -> int:
    """`programs` would fill the device, and `busy` have work if no context is split."""
    return max(1, min(MAX_SPLITS, programs // busy))


@triton.jit
def start_softmax(sinks, heads, live, split, SIZE: tl.constexpr):
    """A running softmax's largest score, sum of weights and weighted sum of values. A finite start
    keeps a row that sees no key free of NaN. Only the first split counts the sinks."""
    peak, mass = tl.full(heads.shape, -1e30, tl.float32), tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        logits = tl.load(sinks + heads, live, 0.0) * 1.4426950408889634
        peak = tl.where(split == 0, tl.maximum(logits, peak), peak)
        mass = tl.where(split == 0, 1.0, mass)
    return peak, mass, tl.zeros((heads.shape[0], SIZE), tl.float32)


@triton.jit
def weigh(scores, visible, peak, mass, mixed):
    """The weights of a tile of scores, and the running softmax rescaled to take in their values."""
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    return weights, new_peak, mass * fade + tl.sum(weights, axis=1), mixed * fade[:, None]


@triton.jit
def store_split(out, log_weights, parts, live, peak, mass, mixed, SIZE: tl.constexpr):
    if log_weights is not None:
        tl.store(log_weights + parts, peak + tl.log2(mass), live)
    mixed *= tl.where(mass > 0, 1 / mass, 0.0)[:, None]
    dims = tl.arange(0, mixed.shape[1])[None, :]
    tl.store(out + parts[:, None] * SIZE + dims, mixed, live[:, None] & (dims < SIZE))


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    parts, log_weights, out, log_sum_exp, num_splits,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)  # with a long prompt chunk, offsets outgrow int32
    splits, dims = tl.arange(0, SPLITS)[:, None], tl.arange(0, DIMS)
    own, used = head * num_splits + splits, splits < num_splits
    logs = tl.load(log_weights + own, used, float("-inf"))
    mixed = tl.load(parts + own * SIZE + dims[None, :], used & (dims[None, :] < SIZE), 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(mixed * weights, axis=0) / tl.sum(weights)
    if log_sum_exp is not None:
        saw_any = tl.max(logs) > float("-inf")  # in a shard, a query may see nothing
        total = tl.max(logs) * 0.6931471805599453 + tl.log(tl.sum(weights))
        tl.store(log_sum_exp + head, tl.where(saw_any, total, float("-inf")))
        merged = tl.where(saw_any, merged, 0.0)
    tl.store(out + head * SIZE + dims, merged, dims < SIZE)
