"""A packed model's tensor files."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from outrider.loading.packed import MARKED_BYTES, PackedFile, PackedTensor, checksum_of
from outrider.ops.pages import HUGE_PAGE_BYTES
from outrider.quant.layouts import Layout
from outrider.quant.panels import Panels

ALIGNMENT = 64  # a cache line


class TensorWriter:
    """Appends tensors to one file after another, and keeps what the manifest says of them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file, self._written, self._pending = "", 0, bytearray()
        self.tensors: dict[str, PackedTensor] = {}

    def add(self, file: str, name: str, tensor: Tensor | Panels) -> None:
        if file != self._file:
            self._write(len(self._pending))
            self._file, self._written = file, 0
        format = tensor.format if isinstance(tensor, Panels) else tensor.dtype
        values = tensor.data if isinstance(tensor, Panels) else tensor
        data = values.contiguous().view(-1).view(torch.uint8).numpy().data
        self._pending += bytes(-len(self._pending) % ALIGNMENT)
        offset = self._written + len(self._pending)
        self._pending += data
        # Written in whole huge pages, it is cached in them, and so can be mapped in them.
        self._write(len(self._pending) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES)
        layout = format if isinstance(format, Layout) else None
        dtype = "uint8" if layout else str(format).removeprefix("torch.")
        described = (tuple(tensor.shape), dtype, isinstance(tensor, Panels), layout)
        self.tensors[name] = PackedTensor(file, offset, len(data), checksum_of(data), *described)

    def files(self) -> dict[str, PackedFile]:
        self._write(len(self._pending))
        found = {}
        for file in dict.fromkeys(each.file for each in self.tensors.values()):
            with (path := self._folder / file).open("rb") as opened:
                found[file] = PackedFile(path.stat().st_size, zlib.crc32(opened.read(MARKED_BYTES)))
        return found

    def _write(self, size: int) -> None:
        if size:
            with (self._folder / self._file).open("ab") as out:
                out.write(memoryview(self._pending)[:size])
            self._pending, self._written = self._pending[size:], self._written + size
