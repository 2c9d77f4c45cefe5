"""Lists a checkpoint's tensors without reading, or downloading, their data."""

import math
import pickle
import zipfile
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from outrider.loading.index import FLOAT_TYPES, FileMark, Index, StoredTensor
from outrider.loading.origin import LFS_POINTER, READS_AT_A_TIME, Origin, refuse_pointer
from outrider.loading.repository import Repository
from outrider.quant.schemes import Scheme
from outrider.validation import Count

LARGEST_HEADER = 100_000_000  # that the safetensors format allows
TORCH_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
}

Listing = tuple[dict[str, StoredTensor], FileMark]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def index_tensors(repository: Repository, scheme: Scheme) -> Index:
    """Of a shard that a folder lacks, only the names are listed: another node may have it."""
    origin, files = repository.origin, _weight_files(repository)
    index = Index(origin, {}, {}, scheme)
    with ThreadPoolExecutor(READS_AT_A_TIME) as pool:
        for file, listing in zip(files, pool.map(lambda file: list_file(origin, file), files)):
            if listing:
                tensors, index.marks[file] = listing
            else:
                tensors = {key: StoredTensor(file, key) for key in files[file]}
            index.tensors |= tensors
    return index


def main_dtype(index: Index) -> str:
    plain = (stored for stored in index.tensors.values() if stored.dtype in FLOAT_TYPES)
    largest = max(plain, key=lambda stored: math.prod(stored.shape), default=None)
    return str(largest.dtype).replace("float64", "float32") if largest else "bfloat16"


def _weight_files(repository: Repository) -> dict[str, list[str]]:
    """With the tensors that each is said to hold.

    By name, never by pattern: folders also hold optimiser states and second copies.
    """
    origin, singles = repository.origin, ["model.safetensors", "pytorch_model.bin"]
    in_config = (repository.read_json("config.json") or {}).get("quantization_config")
    if gptq := repository.read_json("quantize_config.json") or in_config:
        usual = f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"
        base = gptq.get("model_file_base_name") or usual
        singles += [f"{base}.safetensors", f"{base}.bin"]
    for single in singles:
        listing = repository.read_json(f"{single}.index.json") or {}
        shards = defaultdict(list)
        for key, file in listing.get("weight_map", {}).items():
            shards[file].append(key)
        # Merging shards may leave their listing behind.
        if shards and not origin.find(single) and origin.read(min(shards), 1):
            return dict(sorted(shards.items()))
        if origin.fetch(single):
            return {single: []}
        if shards:
            return dict(sorted(shards.items()))
    raise ValueError(
        f"{repository.name} has no weights: expected model.safetensors or pytorch_model.bin, "
        f"or an index of their shards. For a GGUF file there, give {repository.name}:Q4_K_M"
        + ("" if repository.is_local else ". Is the hub reachable?")
    )


def list_file(origin: Origin, file: str) -> Listing | None:
    start = origin.read(file, len(LFS_POINTER))
    if start is None:
        return None
    refuse_pointer(start, origin.describe(file))
    if file.endswith(".safetensors"):
        return _list_safetensors(origin, file, header_bytes=8 + int.from_bytes(start[:8], "little"))
    path = origin.fetch(file)
    assert path is not None
    tensors = {
        key: StoredTensor(file, key, tuple(each.shape), str(each.dtype).removeprefix("torch."))
        for key, each in unpickle(path).items()
    }
    return tensors, FileMark(0, 0, path.stat().st_size)


def _list_safetensors(origin: Origin, file: str, header_bytes: int) -> Listing:
    header = origin.read(file, min(header_bytes, LARGEST_HEADER)) or b""
    tensors, size = {}, header_bytes
    try:
        for key, raw in msgspec.json.decode(header[8:], type=dict[str, msgspec.Raw]).items():
            if key == "__metadata__":
                continue
            entry = msgspec.json.decode(raw, type=_Entry)
            (begin, end), dtype = entry.data_offsets, TORCH_TYPES.get(entry.dtype)
            if end < begin or (
                dtype and end - begin != math.prod(entry.shape) * getattr(torch, dtype).itemsize
            ):
                raise msgspec.DecodeError(f"the size of {key} does not match its shape")
            offset, size = header_bytes + begin, max(size, header_bytes + end)
            tensors[key] = StoredTensor(file, key, entry.shape, dtype or entry.dtype, offset)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{origin.describe(file)} is damaged or incomplete: {error}") from None
    mark = FileMark(header_bytes, zlib.crc32(header), size)
    if path := origin.find(file):
        mark.check(path)
    return tensors, mark


def unpickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        tensors = None
    except (RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged or incomplete: {error}") from None
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise ValueError(f"{path} holds something other than tensors, so it is not read")
    return tensors
