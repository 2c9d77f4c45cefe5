"""What the attention kernels share: a context may be split among programs, and merged after.

Scores are in base 2. Each split leaves its normalised mix, and the logarithm of its mass.
"""

# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="import, no-untyped-def, untyped-decorator"

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.cuda.launch import launch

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

    def merge(self, dtype: torch.dtype, log_mass: Tensor | None = None) -> Tensor:
        """Also fills in `log_mass`, as natural logarithms."""
        tokens, heads, splits, size = self.parts.shape
        if self.log_weights is None:
            return self.parts.flatten(1)
        out = self.parts.new_empty(tokens, heads * size, dtype=dtype)
        launch(
            _merge,
            (tokens * heads,),
            *(*self, out, log_mass, splits),
            SIZE=size,
            SPLITS=MAX_SPLITS,
            DIMS=max(16, triton.next_power_of_2(size)),
        )
        return out


def count_splits(programs: int, busy: int) -> int:
    """`programs` would fill the device, and `busy` have work if no context is split."""
    return max(1, min(MAX_SPLITS, programs // busy))


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    parts, log_weights, out, log_mass, num_splits,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)  # a shard's whole prompt chunk passes through here
    splits, dims = tl.arange(0, SPLITS)[:, None], tl.arange(0, DIMS)
    own, used = head * num_splits + splits, splits < num_splits
    logs = tl.load(log_weights + own, used, float("-inf"))
    mixed = tl.load(parts + own * SIZE + dims[None, :], used & (dims[None, :] < SIZE), 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(mixed * weights, axis=0) / tl.sum(weights)
    if log_mass is not None:
        saw_any = tl.max(logs) > float("-inf")  # in a shard, a query may see nothing
        total = tl.max(logs) * 0.6931471805599453 + tl.log(tl.sum(weights))
        tl.store(log_mass + head, tl.where(saw_any, total, float("-inf")))
        merged = tl.where(saw_any, merged, 0.0)
    tl.store(out + head * SIZE + dims, merged, dims < SIZE)
