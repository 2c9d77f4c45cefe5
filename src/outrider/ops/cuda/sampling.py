"""Keyed sampling, with the noise of reference/sampling.py. One program takes one row.

Nothing is sorted. A token's gap is how far its scaled logit lies under the best one, and each
filter is a bound on the gap, found by bisection.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.noise import gumbel
from outrider.ops.cuda.target import Target


def sample(
    target: Target, logits: Tensor, draws: NDArray[np.void], picks: Tensor | None = None
) -> Tensor:
    # Not blocking, so that the launch is queued while the forward pass still runs.
    fields = torch.from_numpy(draws.view(np.int32)).to(logits.device, non_blocking=True)
    if picks is not None:
        fields = fields.view(len(draws), -1)[picks]
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    constants = _row_shape(target, logits) | {"WIDE": target.wide_integers}
    launch(_sample, (len(logits),), logits, fields, tokens, **constants)
    return tokens


def log_sum_exp(target: Target, logits: Tensor) -> Tensor:
    out = logits.new_empty(len(logits))
    launch(_log_sum_exp, (len(logits),), logits, out, **_row_shape(target, logits))
    return out


def _row_shape(target: Target, logits: Tensor) -> dict[str, int]:
    chunk = min(target.logits, triton.next_power_of_2(logits.shape[1]))
    return {"VOCAB": logits.shape[1], "CHUNK": chunk, "num_warps": max(1, chunk // 512)}


@triton.jit
def _sample(logits, draws, tokens, VOCAB: tl.constexpr, CHUNK: tl.constexpr, WIDE: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    draw = draws + tl.program_id(0) * 6  # a DRAW, as 32-bit words
    temperature = tl.load(draw + 2).to(tl.float32, bitcast=True)
    best, token = _argmax(row, VOCAB, CHUNK)
    if temperature > 0:
        key = (tl.load(draw + 1), tl.load(draw))
        top_p = tl.load(draw + 3).to(tl.float32, bitcast=True)
        min_p = tl.load(draw + 4).to(tl.float32, bitcast=True)
        top_k = tl.load(draw + 5)
        scaled = (row, best, temperature)
        bound = tl.abs(tl.log(min_p))
        if top_k > 0:
            bound = _tighten(scaled, bound, top_k, False, VOCAB, CHUNK)
        if top_p < 1:
            wanted = top_p * _measure(scaled, bound, True, VOCAB, CHUNK)
            bound = _tighten(scaled, bound, wanted, True, VOCAB, CHUNK)
        token = _noisy_argmax(scaled, bound, key, VOCAB, CHUNK, WIDE)
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def _log_sum_exp(logits, out, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    best, _ = _argmax(row, VOCAB, CHUNK)
    mass = _measure((row, best, 1.0), float("inf"), True, VOCAB, CHUNK)
    tl.store(out + tl.program_id(0), best + tl.log(mass))


@triton.jit
def _argmax(row, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    leaders, ids = tl.full((CHUNK,), float("-inf"), tl.float32), tl.zeros((CHUNK,), tl.int32)
    for start in tl.range(0, VOCAB, CHUNK, loop_unroll_factor=4):
        tokens = start + tl.arange(0, CHUNK)
        logits = tl.load(row + tokens, tokens < VOCAB, float("-inf"))
        ids, leaders = tl.where(logits > leaders, tokens, ids), tl.maximum(logits, leaders)
    return _winner(leaders, ids, VOCAB)


@triton.jit
def _noisy_argmax(scaled, bound, key, VOCAB: tl.constexpr, CHUNK: tl.constexpr, WIDE: tl.constexpr):
    leaders, ids = tl.full((CHUNK,), float("-inf"), tl.float32), tl.zeros((CHUNK,), tl.int32)
    for start in range(0, VOCAB, CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        gaps = _gaps(scaled, tokens, VOCAB)
        scores = tl.where(gaps <= bound, gumbel(key, tokens, WIDE) - gaps, float("-inf"))
        ids, leaders = tl.where(scores > leaders, tokens, ids), tl.maximum(scores, leaders)
    _, token = _winner(leaders, ids, VOCAB)
    return token


@triton.jit
def _winner(scores, ids, VOCAB: tl.constexpr):
    best = tl.max(scores, axis=0)
    return best, tl.min(tl.where(scores == best, ids, VOCAB - 1), axis=0)


@triton.jit
def _tighten(
    scaled, bound, wanted, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, CHUNK: tl.constexpr
):
    """The least bound, up to `bound`, that keeps `wanted`. Gaps are ordered as their bits are."""
    high = bound.to(tl.int32, bitcast=True)
    low = tl.zeros_like(high)
    while low < high:
        middle = low + (high - low) // 2
        kept = _measure(scaled, middle.to(tl.float32, bitcast=True), BY_MASS, VOCAB, CHUNK)
        low, high = tl.where(kept < wanted, middle + 1, low), tl.where(kept < wanted, high, middle)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _measure(scaled, bound, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    """The number of tokens within a bound, or their mass as a multiple of the best token's."""
    total = tl.zeros((CHUNK,), tl.float32)
    for start in tl.range(0, VOCAB, CHUNK, loop_unroll_factor=4):
        gaps = _gaps(scaled, start + tl.arange(0, CHUNK), VOCAB)
        total += tl.where(gaps <= bound, tl.exp(-gaps) if BY_MASS else 1.0, 0.0)
    return tl.sum(total, axis=0)


@triton.jit
def _gaps(scaled, tokens, VOCAB: tl.constexpr):
    row, best, temperature = scaled
    return (best - tl.load(row + tokens, tokens < VOCAB, float("-inf"))) / temperature
