"""Where in a block each bit of each field is.

A file has its arrangement of a layout, and the kernels have theirs. Going from one to the other
only permutes bits, so one routine loads every type, and it can neither grow nor round anything.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from outrider.quant.layouts import FP4, RUN_INPUTS, Layout

Places = NDArray[np.int64]  # [value, bit]: the number of that bit in the block, lowest first


@dataclass(frozen=True, eq=False)
class Arrangement:
    """A block may come in several sections. Each then counts as padded to whole 32-bit words."""

    layout: Layout
    places: dict[str, Places]
    flipped: tuple[str, ...] = ()  # fields whose top bit is inverted: signed, or negated


class Moves(NamedTuple):
    """Each row of `steps` is (source, target, left, right, mask), and says of 32-bit words that
    target ^= source << left >> right & mask. The targets start as `flips`."""

    steps: NDArray[np.uint32]
    flips: NDArray[np.uint32]


def packed(at: int, count: int, bits: int, stride: int | None = None) -> Places:
    """Values one after another, from bit `at` on."""
    return at + np.arange(count)[:, None] * (stride or bits) + np.arange(bits)


def in_planes(at: int, count: int, bits: int, run: int) -> Places:
    """From bit `at` on, each `run` bytes hold a run of values in their lowest bits, the next run
    above those, and so on. So a shift and a mask take out a whole run."""
    index, depth = np.arange(count)[:, None], 8 // bits
    byte = index // (run * depth) * run + index % run
    return at + 8 * byte + index // run % depth * bits + np.arange(bits)


@functools.cache
def for_kernels(layout: Layout) -> Arrangement:
    """The fields in turn, with no gaps. Packed models store this, so it must never change.

    Codes are cut into planes of 8, 4, 2 and 1 bits, in which a word gives four neighbours at once.
    """
    places, at = {}, 0
    for name, (count, bits) in layout.fields.items():
        if name == "codes":
            widths = [width for width in (8, 4, 2, 1) if bits & width]
            starts = at + count * np.cumsum([0, *widths])
            places[name] = np.hstack([in_planes(s, count, w, 4) for s, w in zip(starts, widths)])
        elif name == "flags" and (signs := count // RUN_INPUTS) > 1:
            # Each eight weights of a run have one bit of every nibble, in a codebook's order.
            run, eighth, weight = np.indices((count // 4 // signs, 4, signs)).reshape(3, -1, 1)
            places[name] = at + 4 * signs * run + 4 * (weight % 4 * 2 + weight // 4) + eighth
        else:
            places[name] = packed(at, count, bits)
        at += count * bits
    return Arrangement(layout, places)


def value_bytes(layout: Layout, field: str) -> int:
    return 2 if _is_exponent(layout, field) else -(-layout.fields[field][1] // 8)


@functools.cache
def spread_out(layout: Layout, only: str | None = None) -> Arrangement:
    """A section for each field, or for only one, in which each value has whole bytes to itself."""
    places, at = {}, 0
    for name in [only] if only else layout.fields:
        count, bits = layout.fields[name]
        stride, first = 8 * value_bytes(layout, name), 7 * _is_exponent(layout, name)
        places[name] = packed(at + first, count, bits, stride)
        at += -(-count * stride // 32) * 32
    return Arrangement(layout, places)


def _is_exponent(layout: Layout, field: str) -> bool:
    """FP4's scales are spread out as bfloat16."""
    return field == "scale" and layout == FP4


@functools.cache
def moves_between(source: Arrangement, target: Arrangement) -> Moves:
    """Bits that go the same distance between the same two words move together."""
    starts, ends = (
        np.concatenate([each.places[name].ravel() for name in target.places])
        for each in (source, target)
    )
    ways = np.stack([ends // 32, starts // 32, ends % 32 - starts % 32], axis=1)
    ways, way_of_bit = np.unique(ways, axis=0, return_inverse=True)
    (targets, sources, rise), masks = ways.T, np.zeros(len(ways), np.int64)
    np.add.at(masks, way_of_bit.ravel(), 1 << ends % 32)
    flips = np.zeros(targets.max() + 1, np.int64)
    for name in target.places.keys() & (set(source.flipped) ^ set(target.flipped)):
        tops = target.places[name][:, -1]
        np.add.at(flips, tops // 32, 1 << tops % 32)
    steps = np.stack([sources, targets, rise.clip(min=0), (-rise).clip(min=0), masks], axis=1)
    return Moves(steps.astype(np.uint32), flips.astype(np.uint32))


def rearranged(sections: tuple[Tensor, ...], moves: Moves) -> Tensor:
    """From [..., bytes] to int32 [..., words]. csrc/kernels/interleave.h does the same."""
    padded = torch.cat([pad(each, (0, -each.shape[-1] % 4)) for each in sections], dim=-1)
    steps, flips = (torch.from_numpy(each.view(np.int32)).to(padded.device) for each in moves)
    sources, targets, left, right, masks = steps.T
    moved = padded.view(torch.int32).index_select(-1, sources) << left >> right & masks
    words = moved.new_zeros(*moved.shape[:-1], len(flips))
    return words.index_add_(-1, targets, moved) ^ flips  # no two moves set the same bit
