"""A GGUF file's metadata and its list of tensors.

The `gguf` package's reader needs the whole file on disk, and makes arrays for every string of a
vocabulary, which takes seconds. This reads just the header, from wherever the file is.
"""

import math
import struct
import zlib
from dataclasses import dataclass
from typing import Any

from outrider.loading.gguf.blocks import stored_bytes, type_name
from outrider.loading.index import FileMark, StoredTensor
from outrider.loading.origin import Origin, refuse_pointer

MAGIC, VERSIONS, DEFAULT_ALIGNMENT = b"GGUF", (2, 3), 32
# By the number of a value's type
SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
FLOAT32, STRING, ARRAY = 6, 8, 9
FIRST_READ, LARGEST_HEADER = 1 << 20, 1 << 29


@dataclass
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    mark: FileMark


def read_header(origin: Origin, file: str) -> Header:
    path, start = origin.describe(file), origin.read(file, FIRST_READ)
    if start is None:
        raise ValueError(f"{origin.name} lacks the part {file}")
    refuse_pointer(start, path)
    if not start.startswith(MAGIC):
        raise ValueError(f"{path} is not a GGUF file; give one, or the folder with config.json")
    try:
        header = _Parser(origin, file, start).parse()
    except (EOFError, KeyError, RecursionError):
        raise ValueError(f"{path} is damaged or incomplete; download it again") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if found := origin.find(file):
        header.mark.check(found)
    return header


class _Parser:
    def __init__(self, origin: Origin, file: str, start: bytes) -> None:
        self._origin, self._file = origin, file
        self._bytes, self._at = start, len(MAGIC)

    def parse(self) -> Header:
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in VERSIONS:
            raise ValueError(f"its version is {version}, not little-endian 2 or 3")
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(key_count)}
        entries = [self._entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not (isinstance(alignment, int) and alignment > 0):
            raise ValueError(f"general.alignment is {alignment!r}")
        data, size, tensors = self._at + -self._at % alignment, self._at, {}
        for key, shape, dtype, offset in entries:
            tensors[key] = StoredTensor(self._file, key, shape, dtype, data + offset)
            size = max(size, data + offset + stored_bytes(dtype, shape))
        mark = FileMark(self._at, zlib.crc32(self._bytes[: self._at]), size)
        return Header(metadata, tensors, mark)

    def _entry(self) -> tuple[str, tuple[int, ...], str, int]:
        key, (rank,) = self._string(), self._numbers("I")
        shape, (kind, offset) = self._numbers("Q", rank)[::-1], self._numbers("IQ")
        if not (shape and math.prod(shape)):
            raise ValueError(f"{key} is empty")
        return key, shape, type_name(kind, key, shape[-1]), offset

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._string()
        if kind != ARRAY:
            (number,) = self._numbers(SCALARS[kind])
            return float(f"{number:.7g}") if kind == FLOAT32 else number  # 0.6, as it was written
        kind, count = self._numbers("IQ")
        if kind in SCALARS:
            return list(self._numbers(SCALARS[kind], count))
        return [self._value(kind) for _ in range(count)]

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _numbers(self, kinds: str, repeats: int = 1) -> tuple[Any, ...]:
        data = self._take(struct.calcsize(f"<{kinds}") * repeats)
        return struct.unpack(f"<{repeats}{kinds}", data)

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._bytes):
            if self._at > LARGEST_HEADER:
                raise EOFError
            have = len(self._bytes)
            self._bytes += self._origin.read(self._file, 2 * self._at - have, have) or b""
            if self._at > len(self._bytes):
                raise EOFError
        return self._bytes[start : self._at]
