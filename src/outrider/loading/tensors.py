"""Reading a checkpoint's tensors, one at a time."""

import math
import mmap
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.loading.gguf.blocks import is_block_type, stored_bytes
from outrider.loading.gguf.matrices import GgufTensor, SplitExpansion
from outrider.loading.index import FLOAT_TYPES, Index, StoredTensor
from outrider.loading.listing import TORCH_TYPES, list_file, unpickle
from outrider.loading.quantized import Load, QuantizedMatrix, cut, quantized_matrix
from outrider.loading.views import Shape, View
from outrider.quant.quantized import Layout, Quantized, dense
from outrider.quant.schemes import Scheme


class PlainTensor:
    layout: Layout | None = None

    def __init__(self, stored: StoredTensor) -> None:
        self._stored = stored

    def read(self, load: Load, *ranges: range) -> Tensor:
        return cut(load(self._stored), *ranges)


Form = PlainTensor | QuantizedMatrix | GgufTensor | SplitExpansion


class Found(NamedTuple):
    """A declared tensor in a checkpoint."""

    form: Form
    view: View

    @property
    def layout(self) -> Layout | None:
        return self.form.layout if all(each.keeps_codes for each in self.view.changes) else None


def find_tensor(index: Index, name: str, shape: Shape, indices: bool = False) -> Found | None:
    """Checks a declared tensor against what is stored. None if that is on another machine."""
    view, parts = index.view(name), {w: index.tensors[p] for w, p in index.parts(name).items()}
    if any(part.dtype is None for part in parts.values()):
        return None
    if view.item:
        parts = {word: part.unstacked(*view.item) for word, part in parts.items()}
    return Found(_form(view.source, parts, view.source_shape(shape), index.scheme, indices), view)


def _form(
    name: str, parts: dict[str, StoredTensor], shape: Shape, scheme: Scheme, indices: bool
) -> Form:
    if quantized := quantized_matrix(name, parts, shape, scheme):
        return quantized
    stored = parts.get("weight")
    if stored is None and parts.keys() >= {"keys", "values"}:
        return SplitExpansion(parts["keys"], parts["values"], shape)
    if stored is None:
        raise ValueError(f"{name} is quantised, but config.json has no quantization_config for it")
    if len(shape) == 2 and (scale := parts.get("scale") or parts.get("weight_scale_inv")):
        raise ValueError(f"{name} has the type {stored.dtype}, which {scale.key} cannot scale")
    if stored.shape != shape:
        raise ValueError(
            f"{name} has shape {list(stored.shape)}, but the config implies {list(shape)}"
        )
    if is_block_type(stored.dtype):
        return GgufTensor(stored)
    if stored.dtype not in (TORCH_TYPES.values() if indices else FLOAT_TYPES):
        spelling = next((k for k, v in TORCH_TYPES.items() if v == stored.dtype), stored.dtype)
        raise ValueError(f"{name} has the unsupported type {spelling}")
    return PlainTensor(stored)


class TensorReader:
    """Without an index, makes up random tensors that depend on their names alone."""

    def __init__(self, index: Index | None) -> None:
        self._index = index
        self.paths: dict[str, Path] = {}
        self._unpickled: tuple[Path | None, dict[str, Tensor]] = (None, {})

    def fetch(self, names: Iterable[str]) -> None:
        """Makes sure that the files with these tensors are here and whole, or says which is not."""
        if (index := self._index) is None:
            return
        files = [file for file in index.files(names) if file not in self.paths]
        paths = {file: path for file in files if (path := index.origin.fetch(file))}
        if missing := [file for file in files if file not in paths]:
            raise ValueError(f"{index.origin.name} lacks the shards {', '.join(missing)}")
        if unlisted := [file for file in paths if file not in index.marks]:
            _complete(index, unlisted)
        for file, path in paths.items():
            index.marks[file].check(path)
        self.paths |= paths

    def read(self, name: str, shape: Shape, below: int | None = None) -> Tensor:
        """With `below`, the tensor holds indices, which kernels will trust."""
        if below and self._index is None:
            return torch.arange(math.prod(shape)).view(shape) % below
        if not below:
            return dense(self._read(name, shape, [range(size) for size in shape]))
        tensor = self.read_integers(name, shape)
        if not 0 <= tensor.min() <= tensor.max() < below:
            raise ValueError(f"{name} has entries outside 0 to {below - 1}")
        return tensor

    def read_integers(self, name: str, shape: Shape) -> Tensor:
        return dense(self._read(name, shape, [range(size) for size in shape], indices=True))

    def read_matrix(
        self, name: str, shape: Shape, rows: range | None = None, columns: range | None = None
    ) -> Tensor | Quantized:
        """As it is stored. The rest of the matrix is left on disk, as far as its format allows."""
        return self._read(name, shape, [rows or range(shape[0]), columns or range(shape[1])])

    def _read(
        self, name: str, shape: Shape, ranges: list[range], indices: bool = False
    ) -> Tensor | Quantized:
        if self._index is None:
            return cut(_random(name, shape), *ranges)
        self.fetch([name])
        if (found := find_tensor(self._index, name, shape, indices)) is None:
            raise ValueError(f"{name} is not in the shard where the checkpoint's index puts it")
        return found.view.read(lambda wanted: found.form.read(self._load, *wanted), shape, ranges)

    def _load(self, stored: StoredTensor) -> Tensor:
        path = self.paths[stored.file]
        if stored.offset is None:
            if self._unpickled[0] != path:
                self._unpickled = (path, unpickle(path))
            return self._unpickled[1][stored.key].detach().reshape(-1, *stored.shape)[stored.item]
        shape = stored.shape
        if is_block_type(stored.dtype):
            shape = (math.prod(shape[:-1]), stored_bytes(str(stored.dtype), shape[-1:]))
        elif stored.dtype not in TORCH_TYPES.values():
            raise ValueError(f"{stored.key} has the unsupported type {stored.dtype}")
        dtype = torch.uint8 if is_block_type(stored.dtype) else getattr(torch, str(stored.dtype))
        offset = stored.offset + stored.item * math.prod(shape) * dtype.itemsize
        return _map(path, offset, shape, dtype)


def _complete(index: Index, files: list[str]) -> None:
    """Fills in shards that node 0 knew only by name."""
    found = {}
    for file in files:
        listing = list_file(index.origin, file)
        assert listing is not None
        found[file], index.marks[file] = listing
    for name, stored in index.tensors.items():
        if stored.file in found:
            index.tensors[name] = found[stored.file].get(stored.key, stored)


def _map(path: Path, offset: int, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Each tensor has a mapping of its own, so that its pages leave memory when it does."""
    lead, count = offset % mmap.ALLOCATIONGRANULARITY, math.prod(shape)
    with path.open("rb") as file:
        size = lead + count * dtype.itemsize
        pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=offset - lead)
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=lead).view(shape)


def _random(name: str, shape: Shape) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if len(shape) == 1:
        return torch.rand(shape, generator=generator) + 0.5
    # Drawing billions of numbers would take minutes, so rows are windows on one random strip.
    rows, width = shape
    strip = torch.randn(rows + width, generator=generator) / math.sqrt(width)
    return strip.bfloat16().unfold(0, width, 1)[:rows]
