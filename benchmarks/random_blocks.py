"""Random blocks of ggml's K and IQ types, which the `gguf` package can read but not write."""

import gguf
import numpy as np
from numpy.typing import NDArray

# Where a block keeps its float16 scale. Its other bytes may be anything.
SCALES_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
# The types whose scale is followed by another for the minima, and the middle of their codes
MIDDLES = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5, "Q4_1": -7.5, "Q5_1": -15.5}
SAMPLE = 64  # blocks that are read back to find the deviation


def random_blocks(
    kind: str, shape: tuple[int, ...], deviation: float, random: np.random.Generator
) -> NDArray[np.uint8]:
    """The weights have a mean of about 0, and about this deviation."""
    width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = bytearray(random.bytes(int(np.prod(shape)) // width * size))
    blocks = np.frombuffer(data, np.uint8).reshape(-1, size)
    _set_scale(blocks[:SAMPLE], kind, 1)
    found = gguf.dequantize(blocks[:SAMPLE], gguf.GGMLQuantizationType[kind]).std()
    _set_scale(blocks, kind, deviation / found)
    return blocks.reshape(*shape[:-1], -1)


def _set_scale(blocks: NDArray[np.uint8], kind: str, scale: float) -> None:
    if kind == "IQ1_M":  # a nibble at the top of each of the last four 16-bit words
        nibbles = np.float16(scale).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles.astype(np.uint8) << 4
        return
    scales = np.float16([scale, scale * MIDDLES[kind]] if kind in MIDDLES else [scale])
    at = SCALES_AT.get(kind, 0)
    blocks[:, at : at + scales.nbytes] = scales.view(np.uint8)
