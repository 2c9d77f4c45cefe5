"""Host memory straight from the operating system: zeroed, and free until it is touched."""

import contextlib
import math
import mmap

import torch
from torch import Tensor


def untouched_zeros(*shape: int, dtype: torch.dtype = torch.uint8, huge: bool = False) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    try:
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except OSError:
        raise ValueError(
            f"there is no room for {size:,} more bytes; lower kv_cache_memory_bytes or "
            "max_num_batched_tokens, or set quantization"
        ) from None
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the kernel was built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)[:size].view(dtype).view(shape)


class Arena:
    """Lays weights end to end on huge pages, so that streaming them seldom misses the TLB."""

    _CHUNK = 256 << 20

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def take(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if size > len(self._left):
            self._left = untouched_zeros(max(size, self._CHUNK), huge=True)
        taken, self._left = self._left[:size], self._left[size:]
        return taken.view(shape)
