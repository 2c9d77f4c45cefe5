"""The Gumbel noise of reference/sampling.py, from SplitMix64.

A key is its high and its low word, as int32. Where vectors of 64-bit integers are slow, the hash
keeps to such pairs.
"""

import triton
import triton.language as tl


@triton.jit
def gumbel(key, tokens, WIDE: tl.constexpr):
    bits = _hash(key, tokens) if WIDE else _hash_in_words(key, tokens)
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _hash(key, tokens):
    """Its top 23 bits."""
    x = (_unsigned(key[0]) << 32 | _unsigned(key[1])) + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return (x >> 41).to(tl.int32)


@triton.jit
def _unsigned(word):
    return word.to(tl.uint32, bitcast=True).to(tl.uint64)


@triton.jit
def _hash_in_words(key, tokens):
    high, step = _times(tl.zeros_like(tokens), tokens, 0x9E3779B97F4A7C15)
    low = step + key[1]
    carry = _shift(step & key[1] | (step | key[1]) & ~low, 31)
    high, low = _scramble(high + key[0] + carry, low, 30, 0xBF58476D1CE4E5B9)
    high, low = _scramble(high, low, 27, 0x94D049BB133111EB)
    return _shift(high, 9)


@triton.jit
def _scramble(high, low, BITS: tl.constexpr, FACTOR: tl.constexpr):
    """(x ^ x >> BITS) * FACTOR"""
    return _times(high ^ _shift(high, BITS), low ^ (_shift(low, BITS) | high << 32 - BITS), FACTOR)


@triton.jit
def _times(high, low, FACTOR: tl.constexpr):
    """What the low words' product carries is found from their halves, whose products fit a word."""
    HIGH: tl.constexpr = (FACTOR // 2**32 + 2**31) % 2**32 - 2**31
    LOW: tl.constexpr = (FACTOR + 2**31) % 2**32 - 2**31
    UPPER: tl.constexpr = FACTOR // 2**16 % 2**16
    LOWER: tl.constexpr = FACTOR % 2**16
    upper, lower = _shift(low, 16), low & 0xFFFF
    first = upper * LOWER + _shift(lower * LOWER, 16)
    second = lower * UPPER + (first & 0xFFFF)
    carried = upper * UPPER + _shift(first, 16) + _shift(second, 16)
    return carried + high * LOW + low * HIGH, low * LOW


@triton.jit
def _shift(word, BITS: tl.constexpr):
    """To the right, as if it had no sign."""
    return word >> BITS & 2 ** (32 - BITS) - 1
