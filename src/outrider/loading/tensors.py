"""Reading a checkpoint's tensors, one at a time."""

import math
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from outrider.loading.adapter import MergedMatrix
from outrider.loading.files import Extent, Files
from outrider.loading.gguf.blocks import is_block_type
from outrider.loading.gguf.matrices import GgufTensor, SplitExpansion
from outrider.loading.index import FLOAT_TYPES, Index, StoredTensor
from outrider.loading.listing import TORCH_TYPES, list_file
from outrider.loading.quantized import Load, Nvfp4, QuantizedMatrix, cut, quantized_matrix
from outrider.loading.rows import ReadRows, open_rows
from outrider.loading.views import Shape, SomeRows, View
from outrider.quant.layouts import Layout
from outrider.quant.panels import Panels, panels_shape
from outrider.quant.schemes import Scheme
from outrider.quant.stored import Stored, columns_of, dense, is_finite


class PlainTensor:
    layout: Layout | None = None

    def __init__(self, stored: StoredTensor, shape: Shape) -> None:
        self._stored, self._shape = stored, shape

    def read(self, load: Load, *ranges: range) -> Tensor:
        return cut(load(self._stored).view(-1, *self._shape[1:]), *ranges)


class PackedMatrix:
    def __init__(self, parts: dict[str, StoredTensor]) -> None:
        self._stored = stored = parts["weight"]
        self._beside = [parts.get("order"), parts.get("gains")]
        self.layout = stored.packing.layout if stored.packing else None

    def read(self, load: Load, rows: range, columns: range) -> Stored:
        format = self.layout or getattr(torch, str(self._stored.dtype))
        outputs, inputs = self._stored.shape
        data = load(self._stored).view(panels_shape(format, outputs, inputs))
        order, gains = (load(each) if each else None for each in self._beside)
        whole = Panels(data, format, (outputs, inputs), 0, order, gains)
        return columns_of(whole[rows.start : rows.stop], columns)


Form = (
    PlainTensor
    | PackedMatrix
    | MergedMatrix
    | QuantizedMatrix
    | Nvfp4
    | GgufTensor
    | SplitExpansion
)


class Found(NamedTuple):
    """A declared tensor in a checkpoint."""

    form: Form
    view: View

    @property
    def layout(self) -> Layout | None:
        return self.form.layout if all(each.keeps_codes for each in self.view.changes) else None


def find_tensor(index: Index, name: str, shape: Shape, indices: bool = False) -> Found | None:
    """Checks a declared tensor against what is stored. None if that is on another machine."""
    view, parts = index.view(name), _parts(index, name)
    if any(part.dtype is None for part in parts.values()):
        return None
    return Found(_form(view.source, parts, view.source_shape(shape), index.scheme, indices), view)


def _parts(index: Index, name: str) -> dict[str, StoredTensor]:
    item, parts = index.view(name).item, {w: index.tensors[p] for w, p in index.parts(name).items()}
    return {w: x.unstacked(*item) if item and x.dtype else x for w, x in parts.items()}


def _form(
    name: str, parts: dict[str, StoredTensor], shape: Shape, scheme: Scheme, indices: bool
) -> Form:
    if quantized := quantized_matrix(parts, shape, scheme):
        return quantized
    stored = parts.get("weight")
    if stored is None and parts.keys() >= {"keys", "values"}:
        return SplitExpansion(parts["keys"], parts["values"], shape)
    if stored is None:
        raise ValueError(f"{name} is quantised, but config.json has no quantization_config for it")
    if len(shape) == 2 and (scale := parts.get("scale") or parts.get("weight_scale_inv")):
        raise ValueError(f"{name} has the type {stored.dtype}, which {scale.key} cannot scale")
    if stored.shape != shape and not (stored.dtype in FLOAT_TYPES and _fits(stored.shape, shape)):
        raise ValueError(
            f"{name} has shape {list(stored.shape)}, but the config implies {list(shape)}"
        )
    if stored.packing and stored.packing.in_panels:
        return PackedMatrix(parts)
    if is_block_type(stored.dtype):
        return GgufTensor(stored)
    if stored.dtype not in (TORCH_TYPES.values() if indices else FLOAT_TYPES):
        spelling = next((k for k, v in TORCH_TYPES.items() if v == stored.dtype), stored.dtype)
        raise ValueError(f"{name} has the unsupported type {spelling}")
    if any(word.startswith("lora_") for word in parts):
        return MergedMatrix(parts, shape)
    return PlainTensor(stored, shape)


def _fits(stored: Shape, declared: Shape) -> bool:
    """Formats differ in whether they keep dimensions of one, and in how they fold a vector."""
    if len(declared) == 1:
        return math.prod(stored) == declared[0]
    return [each for each in stored if each != 1] == [each for each in declared if each != 1]


class TensorReader:
    """Without an index, makes up random tensors that depend on their names alone."""

    def __init__(self, index: Index | None) -> None:
        self._index = index
        self.files = Files()

    def fetch(self, names: Iterable[str]) -> None:
        """Makes sure that the files with these tensors are here and whole, or says which is not."""
        if (index := self._index) is None:
            return
        files = [file for file in index.files(names) if file not in self.files.paths]
        paths = {file: path for file in files if (path := index.origin_of(file).fetch(file))}
        if missing := [file for file in files if file not in paths]:
            raise ValueError(f"{index.origin.name} lacks the shards {', '.join(missing)}")
        if unlisted := [file for file in paths if file not in index.marks]:
            _complete(index, unlisted)
        for file, path in paths.items():
            index.marks[file].check(path)
        self.files.paths |= paths

    def expect(self, names: Iterable[str]) -> None:
        """Has the disk read ahead. They must have been fetched, as for `defer`."""
        self.files.expect(self._stored(names))

    def verify(self, names: Iterable[str], threads: int) -> None:
        self.files.verify(self._stored(names), threads)

    def defer(self, names: Iterable[str]) -> list[Extent]:
        return [self.files.defer(stored) for stored in self._stored(names)]

    def _stored(self, names: Iterable[str]) -> Iterator[StoredTensor]:
        if index := self._index:
            yield from (part for name in names for part in _parts(index, name).values())

    def read(self, name: str, shape: Shape, below: int | None = None) -> Tensor:
        """With `below`, the tensor holds indices, which kernels will trust."""
        if below and self._index is None:
            return torch.arange(math.prod(shape)).view(shape) % below
        if not below:
            return dense(self._read(name, shape, [range(size) for size in shape]))
        tensor = self.read_any(name, shape)
        if not 0 <= tensor.min() <= tensor.max() < below:
            raise ValueError(f"{name} has entries outside 0 to {below - 1}")
        return tensor

    def read_any(self, name: str, shape: Shape) -> Tensor:
        """It may hold integers."""
        return dense(self._read(name, shape, [range(size) for size in shape], indices=True))

    def read_matrix(
        self, name: str, shape: Shape, rows: range | None = None, columns: range | None = None
    ) -> Stored:
        """As it is stored. The rest of the matrix is left on disk, as far as its format allows."""
        return self._read(name, shape, [rows or range(shape[0]), columns or range(shape[1])])

    def open_rows(self, name: str, shape: Shape) -> ReadRows:
        """For a matrix that is stored whole, or as some rows of another."""
        if self._index is None:
            return _random(name, shape).__getitem__
        read = open_rows(self.files, _parts(self._index, name))
        first = sum(cast(SomeRows, each).first for each in self._index.view(name).changes)
        return lambda rows: read(rows + first)

    def _read(self, name: str, shape: Shape, ranges: list[range], indices: bool = False) -> Stored:
        if self._index is None:
            return cut(_random(name, shape), *ranges)
        self.fetch([name])
        if (found := find_tensor(self._index, name, shape, indices)) is None:
            raise ValueError(f"{name} is not in the shard where the checkpoint's index puts it")
        load = self.files.load
        tensor = found.view.read(lambda wanted: found.form.read(load, *wanted), shape, ranges)
        if not is_finite(tensor):
            key = next(iter(_parts(self._index, name).values())).key
            raise ValueError(
                f"{self._index.origin.name} is damaged: {key} has a NaN or an infinity"
            )
        return tensor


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


def _random(name: str, shape: Shape) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if len(shape) == 1:
        return torch.rand(shape, generator=generator) + 0.5
    # Drawing billions of numbers would take minutes, so rows are windows on one random strip.
    rows, width = shape
    strip = torch.randn(rows + width, generator=generator) / math.sqrt(width)
    return strip.bfloat16().unfold(0, width, 1)[:rows]
