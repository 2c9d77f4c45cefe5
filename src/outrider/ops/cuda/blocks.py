"""Reads weights that keep their blocks, in the arrangement of quant/arrangements.py.

A matrix is [outputs, blocks * words], with the float16 scales and offsets in tensors of their own.
All is worked out for four inputs at a time, a quad, whose codes are the bytes of one word.
"""

import triton
import triton.language as tl

from outrider.quant.arrangements import for_kernels
from outrider.quant.layouts import Layout, Superblock

Packing = tuple[int | float, ...]


def field_words(layout: Layout) -> int:
    """In a block, before its scale."""
    return -(-int(for_kernels(layout).places["scale"].min()) // 32)


def packing_of(layout: Layout) -> Packing:
    """The constants of `load_blocks`."""
    kind = layout.superblock or Superblock(layout.bits, layout.zero, 0, layout.group_size)
    places = for_kernels(layout).places
    starts = [int(places[x].min()) if x in places else 0 for x in ("flags", "steps", "minima")]
    codes = (field_words(layout), kind.code_bits, kind.zero, kind.span, kind.flag_bits)
    return (
        *codes,
        kind.step_bits,
        kind.step_inputs,
        kind.slope,
        kind.intercept,
        kind.unit,
        *starts,
    )


@triton.jit
def load_blocks(
    values, scales, offsets, codebook, rows, start,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, PACKING: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Past the end of a row, its last block repeats."""
    WORDS: tl.constexpr = PACKING[0]
    BITS: tl.constexpr = PACKING[1]
    ZERO: tl.constexpr = PACKING[2]
    SPAN: tl.constexpr = PACKING[3]
    FLAG_BITS: tl.constexpr = PACKING[4]
    STEP_BITS: tl.constexpr = PACKING[5]
    STEP_INPUTS: tl.constexpr = PACKING[6]
    SLOPE: tl.constexpr = PACKING[7]
    INTERCEPT: tl.constexpr = PACKING[8]
    UNIT: tl.constexpr = PACKING[9]
    FLAGS_AT: tl.constexpr = PACKING[10]
    STEPS_AT: tl.constexpr = PACKING[11]
    MINIMA_AT: tl.constexpr = PACKING[12]
    BLOCKS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP

    columns = start + 4 * tl.arange(0, COLUMNS // 4)[None, :]
    blocks = rows.to(tl.int64)[:, None] * BLOCKS + tl.minimum(columns // GROUP, BLOCKS - 1)
    words, quad = values + blocks * WORDS, columns % GROUP // 4
    if SPAN == 1:
        codes = _code_bytes(words, quad, 0, BITS, GROUP)
    else:
        codes = _lattice_bytes(words, codebook, quad, BITS, SPAN, GROUP // SPAN)
        codes |= _flag_bytes(words, quad, FLAGS_AT, FLAG_BITS, WORDS) << 3
    shifts = 8 * tl.arange(0, 4)[None, None, :]
    levels = codes[:, :, None] >> shifts & 255
    if codebook is not None:
        levels = tl.load(codebook + levels // 4) >> levels % 4 * 8 & 255

    scale, step_at = tl.load(scales + blocks).to(tl.float32), 4 * quad // STEP_INPUTS * STEP_BITS
    if STEP_BITS > 0:
        scale *= (_field(words, STEPS_AT + step_at, STEP_BITS, WORDS) * SLOPE + INTERCEPT) * UNIT
    weights = (levels - ZERO).to(tl.float32) * scale[:, :, None]
    if offsets is not None:
        offset = tl.load(offsets + blocks).to(tl.float32)
        if STEP_BITS > 0:
            offset *= _field(words, MINIMA_AT + step_at, STEP_BITS, WORDS)
        weights += offset[:, :, None]
    return tl.reshape(weights, (rows.shape[0], COLUMNS))


@triton.jit
def _code_bytes(words, quad, FIRST: tl.constexpr, BITS: tl.constexpr, CODES: tl.constexpr):
    """`BITS` bits, from bit `FIRST` on, of four codes."""
    found = tl.zeros(words.shape, tl.int32)
    for power in tl.static_range(4):
        if BITS & (1 << power):
            found |= _plane(
                words, quad, FIRST, BITS >> (power + 1) << (power + 1), 1 << power, CODES
            )
    return found


@triton.jit
def _plane(
    words, quad, FIRST: tl.constexpr, BELOW: tl.constexpr, WIDTH: tl.constexpr, CODES: tl.constexpr
):
    """The wider planes come first, and hold the `BELOW` lower bits."""
    stored = tl.load(words + (FIRST + BELOW) * CODES // 32 + quad * WIDTH // 8)
    if WIDTH < 8:
        stored = (stored >> quad * WIDTH % 8 & ((1 << WIDTH) - 1) * 0x01010101) << BELOW
    return stored


@triton.jit
def _lattice_bytes(
    words, codebook, quad, BITS: tl.constexpr, SPAN: tl.constexpr, CODES: tl.constexpr
):
    code = 4 * quad // SPAN
    index = _code_bytes(words, code // 4, 0, 8, CODES) >> code % 4 * 8 & 255
    index |= (_code_bytes(words, code // 4, 8, BITS - 8, CODES) >> code % 4 * 8 & 255) << 8
    return tl.load(codebook + 4 + index) >> 4 * quad % SPAN & 0x0F0F0F0F


@triton.jit
def _flag_bytes(words, quad, AT: tl.constexpr, BITS: tl.constexpr, WORDS: tl.constexpr):
    flags = _field(words, AT + quad // 8 * BITS, BITS, WORDS)
    if BITS == 28:  # the eighth sign makes the parity even
        parity = flags ^ flags >> 16
        parity ^= parity >> 8
        flags |= (parity ^ parity >> 4) << 28
    if BITS == 4:
        flags *= 0x11111111
    if BITS == 1:
        flags = -flags
    return flags >> quad % 8 // 2 + quad % 2 * 4 & 0x01010101


@triton.jit
def _field(words, at, BITS: tl.constexpr, WORDS: tl.constexpr):
    low = tl.load(words + at // 32).to(tl.int64) & 0xFFFFFFFF
    high = tl.load(words + tl.minimum(at // 32 + 1, WORDS - 1)).to(tl.int64)
    return ((low | high << 32) >> at % 32 & (1 << BITS) - 1).to(tl.int32)
