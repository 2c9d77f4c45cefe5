"""The folder that a model is packed into. It looks whole only once it is."""

import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from outrider.loading.packed import (
    MANIFEST,
    MARKED_BYTES,
    UNFINISHED,
    PackedFile,
    PackedTensor,
    checksum_of,
)
from outrider.quant.layouts import Layout
from outrider.quant.panels import Panels

ALIGNMENT = 64  # a cache line


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yields a folder to write to, whose files then move into `output`, the manifest last."""
    staging, is_new = output / UNFINISHED, not output.exists()
    if not (is_new or output.is_dir()):
        raise ValueError(f"--output: {output} is a file; name a new folder")
    was_interrupted = staging.is_dir() and not (output / MANIFEST).exists()
    if not (is_new or was_interrupted) and any(output.iterdir()):
        raise ValueError(f"--output: {output} is not empty; choose a new folder")
    staging.mkdir(parents=True, exist_ok=True)
    with _opened(output) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"--output: another process is packing into {output}") from None
        try:
            for left_over in staging.iterdir():
                left_over.unlink()
            yield staging
        except BaseException:
            shutil.rmtree(staging)
            if is_new and not any(output.iterdir()):
                output.rmdir()
            raise
        for path in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST):
            with _opened(path) as file:
                os.fsync(file)
            path.replace(output / path.name)
        staging.rmdir()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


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
