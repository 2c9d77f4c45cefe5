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

from outrider.checkpoint.repository import Repository

Shape = tuple[int, ...]

FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}


class StoredTensor(msgspec.Struct, array_like=True):
    path: str
    key: str
    shape: Shape
    dtype: str


Index = dict[str, StoredTensor]


def index_tensors(repository: Repository) -> Index:
    """Lists every tensor without reading its data."""
    index: Index = {}
    for path in _weight_files(repository):
        with _naming(path):
            for key, shape, dtype in _list(path):
                index[key] = StoredTensor(str(path), key, shape, dtype)
    return index


def main_dtype(index: Index) -> str:
    largest = max(index.values(), key=lambda stored: math.prod(stored.shape))
    return largest.dtype.replace("float64", "float32")


def _weight_files(repository: Repository) -> list[Path]:
    """By name, never by pattern: folders also hold optimiser states and second copies."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if listing := repository.read_json(f"{single}.index.json"):
            names = sorted(set(listing.get("weight_map", {}).values()))
            shards = {name: repository.file(name) for name in names}
            if shards and None not in shards.values():
                return [path for path in shards.values() if path]
            if not repository.file(single):  # merging shards often leaves their index behind
                missing = [name for name, path in shards.items() if path is None]
                raise ValueError(f"{repository.name} lacks the shards {', '.join(missing)}")
        if path := repository.file(single):
            return [path]
    raise ValueError(
        f"{repository.name} has no weights: expected model.safetensors or pytorch_model.bin, "
        "or an index of their shards"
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

    def read(self, name: str, shape: Shape) -> Tensor:
        if self._index is None:
            return _random(name, shape)
        stored = self._index[name]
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
