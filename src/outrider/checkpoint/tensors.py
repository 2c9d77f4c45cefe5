"""Finding and reading a checkpoint's tensors, one at a time."""

import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from outrider.backends.quantized import Quantized
from outrider.checkpoint.minifloats import FP4_GROUP, from_fp4, from_fp8
from outrider.checkpoint.repository import Repository

Shape = tuple[int, ...]

LFS_POINTER = b"version https://git-lfs"
FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
# What may be codes, by the name that safetensors or PyTorch gives the type
CODE_TYPES = {"F8_E4M3": "fp8", "float8_e4m3fn": "fp8", "I8": "fp4", "U8": "fp4", "int8": "fp4"}


class StoredTensor(msgspec.Struct, array_like=True):
    path: str
    key: str
    shape: Shape
    dtype: str
    scales: "StoredTensor | None" = None
    block: tuple[int, int] = (1, 1)  # of weights with one FP8 scale

    @property
    def is_float(self) -> bool:
        return self.scales is not None or self.dtype in FLOAT_TYPES.values()


Index = dict[str, StoredTensor]


def index_tensors(repository: Repository) -> Index:
    """Lists every tensor without reading its data."""
    index: Index = {}
    for path in _weight_files(repository):
        with _naming(path):
            for key, shape, dtype in _list(path):
                index[key] = StoredTensor(str(path), key, shape, dtype)
    return index


def pair_scales(index: Index, block: tuple[int, int]) -> Index:
    """Makes one entry of each FP8 or FP4 matrix and its scales, under either spelling."""
    paired = dict(index)
    for name, stored in index.items():
        stem = name.removesuffix("weight")
        partner = next((n for n in (f"{stem}weight_scale_inv", f"{stem}scale") if n in index), None)
        if partner is None or stored.dtype not in CODE_TYPES:
            continue
        kind, (rows, columns), scales = CODE_TYPES[stored.dtype], stored.shape, paired.pop(partner)
        shape, each = (
            ((rows, 2 * columns), (1, FP4_GROUP)) if kind == "fp4" else (stored.shape, block)
        )
        expected = tuple(-(-size // step) for size, step in zip(shape, each))
        if scales.shape != expected:
            raise ValueError(f"{partner} has shape {list(scales.shape)}, not {list(expected)}")
        paired[name] = StoredTensor(stored.path, stored.key, shape, kind, scales, each)
    return paired


def main_dtype(index: Index) -> str:
    plain = (stored for stored in index.values() if stored.dtype in FLOAT_TYPES.values())
    largest = max(plain, key=lambda stored: math.prod(stored.shape))
    return largest.dtype.replace("float64", "float32")


def _weight_files(repository: Repository) -> list[Path]:
    """By name, never by pattern: folders also hold optimiser states and second copies."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if (repository.folder / single).is_file():  # merging shards may leave them behind
            return [repository.folder / single]
        if listing := repository.read_json(f"{single}.index.json"):
            names = sorted(set(listing.get("weight_map", {}).values()))
            shards = {name: repository.file(name) for name in names}
            if shards and None not in shards.values():
                return [path for path in shards.values() if path]
            if not repository.file(single):
                missing = [name for name, path in shards.items() if path is None]
                raise ValueError(f"{repository.name} lacks the shards {', '.join(missing)}")
        if path := repository.file(single):
            return [path]
    raise ValueError(
        f"{repository.name} has no weights: expected model.safetensors or pytorch_model.bin, "
        "or an index of their shards" + ("" if repository.is_local else ". Is the hub reachable?")
    )


def _list(path: Path) -> Iterator[tuple[str, Shape, str]]:
    if path.suffix != ".safetensors":
        for key, tensor in _unpickle(path).items():
            yield key, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        return
    with safe_open(path, "pt") as file:
        for key in file.offset_keys():
            header = file.get_slice(key)
            dtype = header.get_dtype()
            yield key, tuple(header.get_shape()), FLOAT_TYPES.get(dtype, dtype)


def _unpickle(path: Path) -> dict[str, Tensor]:
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise pickle.UnpicklingError
    return tensors


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError(f"{path} is only a Git LFS pointer; run `git lfs pull` there")
    try:
        yield
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds something other than tensors, so it is not read") from None
    except (SafetensorError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged or incomplete: {error}") from None


class TensorReader:
    """Without an index, makes up random tensors that depend on their names alone."""

    def __init__(self, index: Index | None) -> None:
        self._index = index
        self._unpickled: tuple[Path | None, dict[str, Tensor]] = (None, {})

    def read(self, name: str, shape: Shape, below: int | None = None) -> Tensor:
        """With `below`, the tensor holds indices, which kernels will trust."""
        if below and self._index is None:
            return torch.arange(math.prod(shape)).view(shape) % below
        tensor = self.read_matrix(name, shape)
        if isinstance(tensor, Quantized):
            return tensor.dequantize()
        if below and not 0 <= tensor.min() <= tensor.max() < below:
            raise ValueError(f"{name} has entries outside 0 to {below - 1}")
        return tensor

    def read_matrix(self, name: str, shape: Shape) -> Tensor | Quantized:
        """As it is stored."""
        if self._index is None:
            return _random(name, shape)
        stored = self._index[name]
        if stored.scales is None:
            return self._read(stored)
        codes, scales = self._read(stored), self._read(stored.scales)
        return (
            from_fp4(codes, scales)
            if stored.dtype == "fp4"
            else from_fp8(codes, scales, stored.block)
        )

    def _read(self, stored: StoredTensor) -> Tensor:
        path = Path(stored.path)
        with _naming(path):
            if path.suffix == ".safetensors":
                # Mapped anew for each tensor, so that its pages leave memory when it does.
                with safe_open(path, "pt") as file:
                    return file.get_tensor(stored.key)
            if self._unpickled[0] != path:
                self._unpickled = (path, _unpickle(path))
            return self._unpickled[1][stored.key].detach()


def _random(name: str, shape: Shape) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if len(shape) == 1:
        return torch.rand(shape, generator=generator) + 0.5
    # Drawing billions of numbers would take minutes, so rows are windows on one random strip.
    rows, width = shape
    strip = torch.randn(rows + width, generator=generator) / math.sqrt(width)
    return strip.bfloat16().unfold(0, width, 1)[:rows]
