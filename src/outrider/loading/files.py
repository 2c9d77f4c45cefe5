"""A checkpoint's files, each mapped once, and the bytes of the tensors in them."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.loading.gguf.blocks import is_block_type, stored_bytes
from outrider.loading.index import StoredTensor
from outrider.loading.listing import TORCH_TYPES, unpickle
from outrider.loading.packed import checksum_of
from outrider.ops import pages

BYTES_AHEAD = 128 << 20  # that the disk is asked for while earlier ones are converted
BYTES_BEHIND = 32 << 20  # that stay mapped after they were read


class Extent(NamedTuple):
    """A tensor's bytes, in its file's pages."""

    data: Tensor
    stored: StoredTensor
    path: Path

    def verify(self) -> None:
        packing = self.stored.packing
        if packing and checksum_of(self.data.numpy().data) != packing.checksum:
            raise ValueError(
                f"{self.path} is damaged: {self.stored.key} fails its checksum; copy or pack the "
                "model again"
            )


class Files:
    def __init__(self) -> None:
        self.paths: dict[str, Path] = {}
        # Of memory. Packed tensors are then copied, so that the system cannot take them back.
        self.is_short = False
        self._mapped: dict[str, Tensor] = {}
        self._unpickled: tuple[Path | None, dict[str, Tensor]] = (None, {})
        self._deferred: set[str] = set()
        self._verified: set[str] = set()
        self._upcoming: Iterator[StoredTensor] = iter(())
        self._ahead = self._behind = 0
        self._touched: set[str] = set()
        self._disk_reads = pages.disk_reads()

    def expect(self, upcoming: Iterable[StoredTensor]) -> None:
        """These will be loaded next, in about this order."""
        self._upcoming = (each for each in upcoming if each.offset is not None)

    def verify(self, packed: Iterable[StoredTensor], threads: int) -> None:
        """All at once, which is quicker than as each is loaded."""
        extents = [*map(self._extent, packed)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(Extent.verify, extents))
        self._verified |= {each.stored.key for each in extents}

    def defer(self, stored: StoredTensor) -> Extent:
        """Loading it will not touch it. The caller verifies it before its first use."""
        self._deferred.add(stored.key)
        return self._extent(stored)

    def load(self, stored: StoredTensor) -> Tensor:
        """ggml's blocks come as rows of bytes, and panels as bytes."""
        if stored.offset is None:
            if self._unpickled[0] != (path := self.paths[stored.file]):
                self._unpickled = (path, unpickle(path))
            return self._unpickled[1][stored.key].detach().reshape(-1, *stored.shape)[stored.item]
        extent = self._extent(stored)
        data = extent.data if stored.key in self._deferred else self._take(extent)
        if stored.packing and stored.packing.in_panels:
            return data
        if is_block_type(stored.dtype):
            return data.view(math.prod(stored.shape[:-1]), -1)
        # Unlike a view, this takes any alignment.
        values = torch.frombuffer(data.numpy(), dtype=getattr(torch, str(stored.dtype)))
        return values.view(stored.shape)

    def let_go(self) -> None:
        """Of the pages that have been copied."""
        for file in self._touched:
            pages.let_go(self._mapped[file])
        self._touched, self._behind = set(), 0

    def _take(self, extent: Extent) -> Tensor:
        self._read_ahead(size := extent.data.numel())
        if extent.stored.key not in self._verified:
            extent.verify()
        if extent.stored.packing and not self.is_short:
            return extent.data
        if self._behind > BYTES_BEHIND:
            self.let_go()
        self._touched.add(extent.stored.file)
        self._behind += size
        return extent.data.clone() if extent.stored.packing else extent.data

    def _read_ahead(self, taken: int) -> None:
        self._ahead -= taken
        while self._ahead < BYTES_AHEAD and pages.disk_reads() > self._disk_reads:
            if (stored := next(self._upcoming, None)) is None:
                break
            self._ahead += _size(stored)
            if self._ahead > 0:  # or else it has been read already
                pages.start_reading(self._extent(stored).data)

    def _extent(self, stored: StoredTensor) -> Extent:
        path, size = self.paths[stored.file], _size(stored)
        if stored.file not in self._mapped:
            # Huge pages decode a fifth faster, but paging would read far more than an expert.
            huge = bool(stored.packing) and not self.is_short
            self._mapped[stored.file] = pages.map_file(path, huge)
        start = (stored.offset or 0) + stored.item * size
        return Extent(self._mapped[stored.file][start : start + size], stored, path)


def _size(stored: StoredTensor) -> int:
    if stored.packing:
        return stored.packing.size
    if is_block_type(stored.dtype):
        return stored_bytes(str(stored.dtype), stored.shape)
    if stored.dtype not in TORCH_TYPES.values():
        raise ValueError(f"{stored.key} has the unsupported type {stored.dtype}")
    return math.prod(stored.shape) * getattr(torch, str(stored.dtype)).itemsize
