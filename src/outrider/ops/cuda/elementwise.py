"""Activation functions, and the ops that treat each element alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.cuda.launch import launch
from outrider.ops.interface import Elementwise

TILE = 4096  # elements that one program takes, unless it needs a whole row that is longer


def elementwise(x: Tensor, formula: Elementwise) -> Tensor:
    function, inner, outer, factors, addend = formula
    if (addend is not None and addend.shape != x.shape) or (
        factors is not None and (len(factors) != len(x) or x.shape[1] % factors.shape[1])
    ):
        raise ValueError(f"an operand does not match the shape {tuple(x.shape)}")
    out = torch.empty_like(x, dtype=torch.float32)
    launch(
        _elementwise,
        (triton.cdiv(x.numel(), TILE),),
        *(x, inner, outer, factors, addend, out, len(x)),
        FUNCTION=function,
        WIDTH=x.shape[1],
        PER_FACTOR=1 if factors is None else x.shape[1] // factors.shape[1],
        TILE=TILE,
        num_warps=8,
    )
    return out


@triton.jit
def activate(x, FUNCTION: tl.constexpr):
    if FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        x = x * tl.sigmoid(1.5957691 * x * (1 + 0.044715 * x * x))
    elif FUNCTION == "relu2":
        x = tl.maximum(x, 0.0) * tl.maximum(x, 0.0)
    elif FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif FUNCTION == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    elif FUNCTION == "tanh":  # near zero the difference cancels, so the Taylor series takes over
        square = x * x
        series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
        x = tl.where(tl.abs(x) < 0.2, x * series, 2 * tl.sigmoid(2 * x) - 1)
    elif FUNCTION == "signed_root":
        root = tl.sqrt(tl.maximum(tl.abs(x), 1e-6))
        x = tl.where(x > 0, root, tl.where(x < 0, -root, 0.0))
    else:
        tl.static_assert(FUNCTION == "identity", "there is no kernel for " + FUNCTION)
    return x


@triton.jit(do_not_specialize=["num_rows"])
def _elementwise(
    source, inner, outer, factors, addend, out, num_rows,
    FUNCTION: tl.constexpr, WIDTH: tl.constexpr, PER_FACTOR: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = places < num_rows.to(tl.int64) * WIDTH
    x = activate(tl.load(source + places, inside, 0.0).to(tl.float32) * inner, FUNCTION) * outer
    if factors is not None:
        x *= tl.load(factors + places // PER_FACTOR, inside, 0.0).to(tl.float32)
    if addend is not None:
        x += tl.load(addend + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, x, inside)
