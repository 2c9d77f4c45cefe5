"""The names under which cached blocks are found again."""

import hashlib
from array import array


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would serve the wrong text."""
    return hashlib.sha256(parent + array("q", tokens).tobytes()).digest()


def salted(parent: bytes, kind: bytes, salt: bytes | memoryview) -> bytes:
    """A parent for a first block. No choice of salt makes it the key of some other block."""
    return hashlib.sha256(b"salted by " + kind + parent + hashlib.sha256(salt).digest()).digest()
