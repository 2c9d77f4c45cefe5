"""Moving rows: gathering, normalising and narrowing them on the way."""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="import, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.base import Norm
from outrider.ops.cuda.launch import launch

TILE = 4096  # elements that one program moves, unless a single row is longer


def gather(x: Tensor, indices: Tensor) -> Tensor:
    out = x.new_empty(len(indices), x.shape[1], dtype=torch.float32)
    place(x, out, indices=indices)
    return out


def operand_dtype(cached: Tensor) -> torch.dtype:
    """What both sides of a product with a cache are rounded to."""
    return torch.bfloat16 if cached.dtype == torch.int8 else cached.dtype


def as_operand(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    """norm(x), in the type that a matrix product wants."""
    if norm is None and x.dtype == dtype:
        return x
    out = torch.empty_like(x, dtype=dtype)
    place(x, out, norm)
    return out


def place(x: Tensor, out: Tensor, norm: Norm | None = None, indices: Tensor | None = None) -> None:
    """out = norm(x[indices]), where `out` may be some columns of a wider matrix."""
    rows, width = out.shape
    columns = triton.next_power_of_2(width)
    tile_rows = max(1, TILE // columns)
    launch(
        _place,
        (triton.cdiv(rows, tile_rows),),
        *(x, indices, *(norm or (None, 0.0)), out, out.stride(0), rows),
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=columns,
        num_warps=8,
    )


@triton.jit
def inverse_rms(x, epsilon, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + epsilon)


@triton.jit
def saturate(x, LIMIT: tl.constexpr):
    """So that one outlier cannot put an infinity in a cache."""
    return tl.minimum(tl.maximum(x, -LIMIT), LIMIT)


@triton.jit
def to_int8(x):
    """Codes, and a column with each row's scale."""
    scales = tl.div_rn(tl.max(tl.abs(x), axis=1, keep_dims=True), 127.0).to(tl.bfloat16)
    levels = tl.div_rn(x, tl.where(scales == 0, 1.0, scales.to(tl.float32)))
    # Floats of this size have no fraction, so the sum rounds to the nearest even integer.
    return ((levels + 1.5 * 2**23) - 1.5 * 2**23).to(tl.int8), scales


@triton.jit(do_not_specialize=["num_rows"])
def _place(
    source, indices, norm_weight, epsilon, out, out_stride, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    taken = rows
    if indices is not None:
        taken = tl.load(indices + rows, rows < num_rows, 0).to(tl.int64)
    x = tl.load(source + taken * WIDTH + columns, inside, 0.0).to(tl.float32)
    if norm_weight is not None:
        gains = tl.load(norm_weight + columns, columns < WIDTH, 0.0)
        x = x * inverse_rms(x, epsilon, WIDTH) * gains
    tl.store(out + rows * out_stride + columns, x, inside)
