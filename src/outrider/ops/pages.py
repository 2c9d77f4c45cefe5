"""Host memory straight from the operating system: zeroed or a file's, and free until touched."""

import contextlib
import ctypes
import math
import mmap
import resource
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

MADV_POPULATE_WRITE = 23  # since Linux 5.14; elsewhere the call fails, and nothing is lost
HUGE_PAGE_BYTES = 2 << 20
READ_AHEAD_BYTES = 128 << 10  # Linux reads no more for one call, unless the disk is set up for it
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
    if huge:
        _prefer_huge_pages(pages)
    return torch.frombuffer(pages, dtype=torch.uint8)[:size].view(dtype).view(shape)


def populate(rows: Tensor) -> None:
    """Takes the page faults that writing to these rows would, and changes none of their bytes."""
    _advise(rows.data_ptr(), len(rows) * rows.stride(0) * rows.itemsize, MADV_POPULATE_WRITE)


def map_file(path: Path, huge: bool = False) -> Tensor:
    """Its bytes, which must not be written to. Processes share them, and they need not fit."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of just that
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if huge:
            _prefer_huge_pages(pages)
        return torch.frombuffer(pages, dtype=torch.uint8)


def _prefer_huge_pages(pages: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # the system has none
        pages.madvise(mmap.MADV_HUGEPAGE)


def start_reading(mapped: Tensor) -> None:
    """Asks the disk for those of a file's bytes that are not in memory, and does not wait."""
    start, size = mapped.data_ptr(), len(mapped)
    for at in range(0, size, READ_AHEAD_BYTES):
        _advise(start + at, min(READ_AHEAD_BYTES, size - at), mmap.MADV_WILLNEED)


def start_reading_rows(mapped: Tensor, rows: list[int]) -> None:
    start, size = mapped.data_ptr(), mapped.stride(0) * mapped.itemsize
    for row in rows:
        _advise(start + row * size, size, mmap.MADV_WILLNEED)


def disk_reads() -> int:
    """It rises when this process has had to read from a disk. While it does not, `start_reading`
    would only be asking for pages that are there, which is not free."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


def let_go(mapped: Tensor) -> None:
    """A file's bytes stop counting towards this process's memory, until they are next read."""
    _advise(mapped.data_ptr(), len(mapped), mmap.MADV_DONTNEED)


def _advise(address: int, size: int, advice: int) -> None:
    lead = address % mmap.PAGESIZE
    _madvise(ctypes.c_void_p(address - lead), ctypes.c_size_t(lead + size), advice)


def release_freed() -> None:
    """Makes glibc give back freed blocks that lie below a live one. Other libcs lack this call."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


class Arena:
    """Lays weights end to end on huge pages, so that streaming them seldom misses the TLB.

    It has a row for each NUMA node, which that node's `attract` places. What is taken from it has
    the same place in every row, so one stride leads from a matrix's part on one node to the next.
    """

    _CHUNK, _PIECE = 256 << 20, 8 << 20

    def __init__(self, attract: Sequence[Callable[[Tensor], None]] = ()) -> None:
        self._attract, self.nodes = attract, max(1, len(attract))
        self._left = torch.empty(self.nodes, 0, dtype=torch.uint8)

    @contextlib.contextmanager
    def expecting(self, size: int, threads: int) -> Iterator[None]:
        """Has that many bytes cleared meanwhile. Clearing a page takes longer than filling it, and
        the threads that fill one would all wait for the first to touch it."""
        if (size := size // self.nodes) > self._left.shape[1]:
            self._renew(size + self._CHUNK)
        pieces = self._left[:, :size].split(self._PIECE, 1) if size > self._PIECE else ()
        pool = ThreadPoolExecutor(threads)
        try:
            pool.map(populate, (row for piece in pieces for row in piece))
            yield
        finally:
            pool.shutdown(cancel_futures=True)

    def take(self, size: int) -> Tensor:
        """[nodes, size]"""
        if size > self._left.shape[1]:
            self._renew(max(size, self._CHUNK))
        taken, self._left = self._left[:, :size], self._left[:, size:]
        return taken

    def _renew(self, size: int) -> None:
        self._left = untouched_zeros(self.nodes, size + -size % HUGE_PAGE_BYTES, huge=True)
        for attract, row in zip(self._attract, self._left):
            attract(row)
