"""Host memory straight from the operating system: zeroed, and free until it is touched."""

import contextlib
import ctypes
import math
import mmap

import torch
from torch import Tensor

MADV_POPULATE_WRITE = 23  # since Linux 5.14; elsewhere the call fails, and nothing is lost
_libc = ctypes.CDLL(None)
_madvise = _libc.madvise  # mmap's own method would hold the GIL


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


def populate(rows: Tensor) -> None:
    """Takes the page faults that writing to these rows would, and changes none of their bytes."""
    lead = rows.data_ptr() % mmap.PAGESIZE
    size = lead + len(rows) * rows.stride(0) * rows.itemsize
    _madvise(ctypes.c_void_p(rows.data_ptr() - lead), ctypes.c_size_t(size), MADV_POPULATE_WRITE)


def release_freed() -> None:
    """Makes glibc give back freed blocks that lie below a live one. Other libcs lack this call."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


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
