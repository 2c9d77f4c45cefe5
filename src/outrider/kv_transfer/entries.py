"""The stored format: what entries are called, and the header that vouches for each."""

import hashlib
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec

from outrider.core.spans import CacheGroup, Run

FORMAT_VERSION = 1
MAGIC = b"ORKV"
HEADER = struct.Struct("<4sI32sQI12x")  # magic, version, key, payload's length, its CRC-32

Payload = Sequence[bytes | memoryview]


def digest(*values: Any) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(values, order="deterministic")).digest()


def pointer_key(model: bytes, block_key: bytes) -> str:
    """Of the small entry that says which run holds a block."""
    return digest(model, "pointer", block_key).hex()


def entry_key(model: bytes, part: str, group: CacheGroup, run: Run) -> str:
    """Of one rank's shard of a layer. A layer has either paged or window blocks, never both."""
    if group == "state":
        return digest(model, "rings", part, run.key).hex()
    return digest(model, "pages", part, run.first, run.key).hex()


def seal(key: str, payload: Payload) -> bytes:
    checksum = 0
    for part in payload:
        checksum = zlib.crc32(part, checksum)
    return b"".join([_header(key, sum(map(len, payload)), checksum), *payload])


def unseal(key: str, entry: bytes) -> memoryview | None:
    """The payload, unless the entry is damaged or another key's."""
    payload = memoryview(entry)[HEADER.size :]
    is_sound = entry[: HEADER.size] == _header(key, len(payload), zlib.crc32(payload))
    return payload if is_sound else None


def _header(key: str, length: int, checksum: int) -> bytes:
    return HEADER.pack(MAGIC, FORMAT_VERSION, bytes.fromhex(key), length, checksum)
