"""The manifest of a packed model. docs/packing.md describes the format.

The structs here are what users have on their disks: a change needs a new FORMAT, and a way to read
the old one.
"""

from typing import Any

import msgspec
import xxhash

from outrider.loading.index import FileMark, Index, Packing, StoredTensor
from outrider.loading.origin import MANIFEST, UNFINISHED, Origin
from outrider.loading.repository import Repository
from outrider.quant.layouts import Layout

FORMAT = 1
MARKED_BYTES = 4096  # at the start of a file, by which nodes tell that they have the same one


class PackedFile(msgspec.Struct):
    size: int
    start_crc32: int


class PackedTensor(msgspec.Struct, array_like=True):
    file: str
    offset: int
    size: int
    checksum: int
    shape: tuple[int, ...]
    dtype: str  # "uint8" if it has a layout
    in_panels: bool
    layout: tuple[int, int, bool, bool, str] | None


class Manifest(msgspec.Struct):
    config: dict[str, Any]  # complete, so that opening it does not have to import transformers
    config_checksum: int  # of the config.json that it follows from
    overrides: dict[str, Any]
    dtype: str
    quantization: str | None
    files: dict[str, PackedFile]
    tensors: dict[str, PackedTensor]

    def index(self, origin: Origin) -> Index:
        tensors = {}
        for name, x in self.tensors.items():
            packing = Packing(x.size, x.checksum, x.in_panels, x.layout and Layout(*x.layout))
            tensors[name] = StoredTensor(x.file, name, x.shape, x.dtype, x.offset, packing=packing)
        marks = {n: FileMark(MARKED_BYTES, x.start_crc32, x.size) for n, x in self.files.items()}
        return Index(origin, tensors, marks)

    def encode(self) -> bytes:
        body = msgspec.json.encode(self)
        return msgspec.json.encode(_Sealed(FORMAT, checksum_of(body), msgspec.Raw(body)))


class _Versioned(msgspec.Struct):
    format: int


class _Sealed(_Versioned):
    checksum: int
    model: msgspec.Raw


def checksum_of(data: bytes | memoryview) -> int:
    state = xxhash.xxh3_64()
    state.update(data)  # unlike the one-call forms, this lets go of the GIL
    return state.intdigest()


def read_manifest(repository: Repository) -> Manifest | None:
    """None for a model of another kind."""
    path = repository.folder / MANIFEST
    if repository.gguf:
        return None
    if not path.is_file():
        if (repository.folder / UNFINISHED).exists():
            raise ValueError(f"{repository.name} is only partly packed; run `outrider pack` again")
        return None
    content = path.read_bytes()
    try:
        if (version := msgspec.json.decode(content, type=_Versioned).format) != FORMAT:
            raise ValueError(
                f"{repository.name} is packed in format {version}, and this Outrider reads format "
                f"{FORMAT}; upgrade it, or pack the model again"
            )
        sealed = msgspec.json.decode(content, type=_Sealed)
        if checksum_of(bytes(sealed.model)) != sealed.checksum:
            raise msgspec.DecodeError("it fails its checksum")
        return msgspec.json.decode(sealed.model, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}; copy or pack the model again") from None
