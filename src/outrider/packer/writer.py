"""A packed model's tensor files."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from outrider.loading.packed import MARKED_BYTES, PackedFile, PackedTensor, checksum_of
from outrider.quant.layouts import Layout
from outrider.quant.panels import Panels

ALIGNMENT = 64  # a cache line


class TensorWriter:
    """Appends tensors to files, and keeps what the manifest says of them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tensors: dict[str, PackedTensor] = {}

    def add(self, file: str, name: str, tensor: Tensor | Panels) -> None:
        format = tensor.format if isinstance(tensor, Panels) else tensor.dtype
        values = tensor.data if isinstance(tensor, Panels) else tensor
        data = values.contiguous().view(-1).view(torch.uint8).numpy().data
        with (self._folder / file).open("ab") as out:
            out.write(bytes(-out.tell() % ALIGNMENT))
            offset = out.tell()
            out.write(data)
        layout = format if isinstance(format, Layout) else None
        dtype = "uint8" if layout else str(format).removeprefix("torch.")
        described = (tuple(tensor.shape), dtype, isinstance(tensor, Panels), layout)
        self.tensors[name] = PackedTensor(file, offset, len(data), checksum_of(data), *described)

    def files(self) -> dict[str, PackedFile]:
        found = {}
        for file in dict.fromkeys(each.file for each in self.tensors.values()):
            with (path := self._folder / file).open("rb") as opened:
                found[file] = PackedFile(path.stat().st_size, zlib.crc32(opened.read(MARKED_BYTES)))
        return found
