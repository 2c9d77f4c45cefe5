"""ggml's block types: the layout of each, and where it keeps that layout's fields."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider.quant.arrangements import Arrangement, Places, in_planes, packed
from outrider.quant.blocks import Blocks
from outrider.quant.layouts import FP4, GROUP_SIZES, Layout

FLOAT_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
PLAIN_NAMES = FLOAT_NAMES | {"I32": "int32", "I64": "int64"}
WEIGHTS_AT_A_TIME = 1 << 18  # keeps the temporaries in the processor's cache


# These take the byte at which a field begins.


def _values(at: int, count: int, bits: int, stride: int = 0) -> Places:
    """With a `stride`, they are that many bytes apart."""
    return packed(8 * at, count, bits, 8 * stride)


def _planes(at: int, count: int, bits: int, run: int) -> Places:
    return in_planes(8 * at, count, bits, run)


def _half(at: int) -> Places:
    return _values(at, 1, 16)


def _join(*low_bits_first: Places) -> Places:
    return np.hstack(low_bits_first)


def _k_steps() -> dict[str, Places]:
    """Eight 6-bit steps and as many minima, in twelve bytes."""
    steps, minima, rest = _values(4, 12, 8).reshape(3, 4, 8)
    return {
        "steps": np.vstack([steps[:, :6], _join(rest[:, :4], steps[:, 6:])]),
        "minima": np.vstack([minima[:, :6], _join(rest[:, 4:], minima[:, 6:])]),
        "scale": _half(0),
        "offset": _half(2),
    }


def _signs_and_step(words: Places) -> dict[str, Places]:
    return {"flags": words[:, :28].reshape(-1, 1), "steps": words[:, 28:], "scale": _half(0)}


def _superblocks() -> dict[str, dict[str, Places]]:
    xs_words, s_words = _values(2, 32, 16), _values(34, 8, 16)
    m_nibbles, m_words = _values(32, 32, 4), _values(48, 4, 16)
    return {
        "Q2_K": {
            "codes": _planes(16, 256, 2, 32),
            "steps": _values(0, 16, 8)[:, :4],
            "minima": _values(0, 16, 8)[:, 4:],
            "scale": _half(80),
            "offset": _half(82),
        },
        "Q3_K": {
            "codes": _join(_planes(32, 256, 2, 32), _planes(0, 256, 1, 32)),
            "steps": _join(_planes(96, 16, 4, 8), _planes(104, 16, 2, 4)),
            "scale": _half(108),
        },
        "Q4_K": {"codes": _planes(16, 256, 4, 32)} | _k_steps(),
        "Q5_K": {"codes": _join(_planes(48, 256, 4, 32), _planes(16, 256, 1, 32))} | _k_steps(),
        "Q6_K": {
            "codes": _join(_planes(0, 256, 4, 64), _planes(128, 256, 2, 32)),
            "steps": _values(192, 16, 8),
            "scale": _half(208),
        },
        "IQ4_XS": {
            "codes": _planes(8, 256, 4, 16),
            "steps": _join(_values(4, 8, 4), _values(2, 8, 2)),
            "scale": _half(0),
        },
        "IQ3_S": {
            "codes": _join(_values(2, 64, 8), _values(66, 64, 1)),
            "flags": _values(74, 256, 1),
            "steps": _values(106, 8, 4),
            "scale": _half(0),
        },
        "IQ3_XXS": {"codes": _values(2, 64, 8)} | _signs_and_step(_values(66, 8, 32)),
        "IQ2_S": {
            "codes": _join(_values(2, 32, 8), _values(66, 32, 2)),
            "flags": _values(34, 256, 1),
            "steps": _values(74, 16, 4),
            "scale": _half(0),
        },
        "IQ2_XS": {
            "codes": xs_words[:, :9],
            "flags": xs_words[:, 9:].reshape(-1, 1),
            "steps": _values(66, 16, 4),
            "scale": _half(0),
        },
        "IQ2_XXS": {"codes": _values(2, 8, 32, stride=8).reshape(-1, 8)}
        | _signs_and_step(_values(6, 8, 32, stride=8)),
        "IQ1_M": {
            "codes": _join(_values(0, 32, 8), m_nibbles[:, :3]),
            "flags": m_nibbles[:, 3:],
            "steps": m_words[:, :12].reshape(-1, 3),
            "scale": m_words[:, 12:].reshape(1, 16),
        },
        "IQ1_S": {
            "codes": _join(_values(2, 32, 8), s_words[:, :12].reshape(-1, 3)),
            "flags": s_words[:, 15:],
            "steps": s_words[:, 12:15],
            "scale": _half(0),
        },
    }


def _arrangements() -> dict[str, Arrangement]:
    def nibbles(at: int) -> dict[str, Places]:
        return {"codes": _planes(at, 32, 4, 16), "scale": _half(0)}

    def five_bits(at: int) -> dict[str, Places]:
        return {"codes": _join(_planes(at + 4, 32, 4, 16), _values(at, 32, 1)), "scale": _half(0)}

    offset, signed_bytes = {"offset": _half(2)}, {"codes": _values(2, 32, 8), "scale": _half(0)}
    found = {
        "Q4_0": Arrangement(Layout(4, 32), nibbles(2)),
        "Q4_1": Arrangement(Layout(4, 32, True, name="Q4_1"), nibbles(4) | offset),
        "Q5_0": Arrangement(Layout(5, 32), five_bits(2)),
        "Q5_1": Arrangement(Layout(5, 32, True, name="Q5_1"), five_bits(4) | offset),
        "Q8_0": Arrangement(Layout(8, 32), signed_bytes, flipped=("codes",)),
        "IQ4_NL": Arrangement(Layout(4, 32, name="IQ4_NL"), nibbles(2)),
        "MXFP4": Arrangement(FP4, nibbles(1) | {"scale": _values(0, 1, 8)}),
    }
    for name, places in _superblocks().items():
        # ggml subtracts its minima, and Q6_K's steps are signed.
        flipped = ("offset",) if "offset" in places else ("steps",) if name == "Q6_K" else ()
        found[name] = Arrangement(Layout.of_superblock(name), places, flipped)
    return found


NATIVE = _arrangements()


def _ggml() -> Any:
    import gguf  # slow to import, and only GGUF files need it

    return gguf


def is_block_type(dtype: str | None) -> bool:
    if dtype in NATIVE or not dtype or dtype.islower():  # as PyTorch's names are
        return dtype in NATIVE
    return dtype in _ggml().GGMLQuantizationType.__members__ and block_size(dtype)[0] > 1


@functools.cache
def block_size(dtype: str) -> tuple[int, int]:
    """In weights and in bytes."""
    if dtype in PLAIN_NAMES.values():
        return 1, getattr(torch, dtype).itemsize
    return _ggml().GGML_QUANT_SIZES[_ggml().GGMLQuantizationType[dtype]]


def stored_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    weights, size = block_size(dtype)
    return math.prod(shape) // weights * size


def type_name(number: int, key: str, width: int) -> str:
    """Refuses a type that cannot be read."""
    name = _type_names().get(number, f"number {number}")
    if name in PLAIN_NAMES:
        return PLAIN_NAMES[name]
    if not (is_block_type(name) and _can_read(name)):
        raise ValueError(f"{key} has the type {name}, which is not supported; try Q4_K_M or Q8_0")
    if width % block_size(name)[0]:
        raise ValueError(f"the rows of {key} are not whole blocks of {name}")
    return name


@functools.cache
def _type_names() -> dict[int, str]:
    return {kind.value: kind.name for kind in _ggml().GGMLQuantizationType}


@functools.cache
def _can_read(dtype: str) -> bool:
    try:
        read_blocks(torch.zeros(1, block_size(dtype)[1], dtype=torch.uint8), dtype)
    except NotImplementedError:
        return False
    return True


def nearest_layout(dtype: str) -> Layout:
    """For a type with no layout of its own, the narrowest that has more bits than it."""
    if dtype in NATIVE:
        return NATIVE[dtype].layout
    weights, size = block_size(dtype)
    bits = min((bits for bits in GROUP_SIZES if bits > 8 * size / weights), default=8)
    return Layout(bits, GROUP_SIZES[bits])


def read_blocks(rows: Tensor, dtype: str) -> Tensor | Blocks:
    """From rows of whole blocks. A type with no layout of its own gives floats."""
    per_block, size = block_size(dtype)
    inputs = rows.shape[1] // size * per_block
    if dtype in NATIVE:
        return Blocks((rows.unflatten(1, (-1, size)),), NATIVE[dtype], inputs)
    values, kind = torch.empty(len(rows), inputs), _ggml().GGMLQuantizationType[dtype]
    step = max(1, WEIGHTS_AT_A_TIME // inputs)
    for source, target in zip(rows.split(step), values.split(step)):
        target.numpy()[:] = _ggml().dequantize(source.contiguous().numpy(), kind)
    return values
