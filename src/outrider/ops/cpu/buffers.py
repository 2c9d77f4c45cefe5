"""Activations for passes that are not recorded."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor

from outrider.ops.pages import untouched_zeros

SMALLEST_KEPT = 1 << 16  # floats; malloc reuses smaller blocks by itself


class Buffers:
    """malloc gives large blocks back to the system, so every op would fault its pages in anew.

    Sizes are powers of two, so that what is kept does not grow with the variety of steps.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[Tensor]] = defaultdict(list)

    def lease(self, rows: int, width: int) -> Tensor:
        """A tensor whose memory is reused once it and its views have been dropped."""
        if rows * width < SMALLEST_KEPT:
            return torch.empty(rows, width, dtype=torch.float32)
        size = 1 << (rows * width - 1).bit_length()
        spare = self._spare[size]
        memory = spare.pop() if spare else untouched_zeros(size, dtype=torch.float32)
        lease = memory[: rows * width].view(rows, width).numpy()
        weakref.finalize(lease, spare.append, memory)
        return torch.from_numpy(lease)
