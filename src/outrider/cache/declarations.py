"""What a layer says that it must remember. Memory is sized from these alone."""

from dataclasses import dataclass

import torch

from outrider.backends.base import Backend, Cache


@dataclass(eq=False)
class PagedCache:
    """A key and a value for each token and head, kept for as long as the request lives."""

    heads: int
    head_size: int
    storage: Cache = None

    def bytes_per_token(self, dtype: torch.dtype, alignment: int = 1) -> int:
        return 2 * self.heads * (self.head_size + -self.head_size % alignment) * dtype.itemsize

    def allocate(self, ops: Backend, slots: int, dtype: torch.dtype) -> None:
        self.storage = ops.allocate_cache(slots, self.heads, self.head_size, dtype)
