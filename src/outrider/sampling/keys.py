"""The keys that select sampling noise.

Noise depends only on the seed, the choice and the position, never on what was sampled before or
beside it. So a position has one right token however often it is sampled, verifying a draft is
comparing it with that token, and a drafter that uses the same noise tends to agree.
"""

import hashlib


def sequence_key(seed: int, choice: int) -> int:
    return _hash(f"{seed:x}/{choice}")


def position_key(sequence: int, position: int) -> int:
    return _hash(f"{sequence:x}@{position}")


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
