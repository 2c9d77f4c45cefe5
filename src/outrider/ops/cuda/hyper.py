"""Hyper-connections. One kernel makes each token's few weights, and another applies them."""

import triton
import triton.language as tl
from torch import Tensor

from outrider.ops.cuda.launch import launch
from outrider.ops.types import HyperMix

ROWS = 32  # one for each thread of a warp
COLUMNS = 512


def hyper_gates(mix: HyperMix, streams: int) -> Tensor:
    rows, width = mix.mix.shape
    gates = mix.mix.new_empty(rows, streams)
    constants = {"STREAMS": streams, "MIX_WIDTH": width, "ROWS": ROWS, "num_warps": 1}
    launch(_gates, (triton.cdiv(rows, ROWS),), *mix, gates, rows, **constants)
    return gates


def hyper_merge(streams: Tensor, update: Tensor, mix: HyperMix, iterations: int) -> Tensor:
    rows, width = update.shape
    count = streams.shape[1] // width
    gates, matrices = mix.mix.new_empty(rows, count), mix.mix.new_empty(rows, count, count)
    constants = {"STREAMS": count, "ITERATIONS": iterations, "ROWS": ROWS}
    launch(_sinkhorn, (triton.cdiv(rows, ROWS),), *mix, gates, matrices, rows, **constants)
    out = streams.new_empty(streams.shape)
    launch(
        _mix_streams,
        (rows, triton.cdiv(width, COLUMNS)),
        *(streams, update, gates, matrices, out),
        STREAMS=count,
        WIDTH=width,
        COLUMNS=COLUMNS,
    )
    return out


@triton.jit
def _logits(mix, base, scale, rows, columns, live, real, MIX_WIDTH: tl.constexpr):
    raw = tl.load(mix + rows * MIX_WIDTH + columns, live & real, 0.0)
    return raw * tl.load(scale) + tl.load(base + columns, real, 0.0)


@triton.jit(do_not_specialize=["num_rows"])
def _gates(
    mix, base, scale, epsilon, gates, num_rows,
    STREAMS: tl.constexpr, MIX_WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    streams = tl.arange(0, triton.next_power_of_2(STREAMS))[None, :]
    live, real = rows < num_rows, streams < STREAMS
    logits = _logits(mix, base, scale, rows, streams, live, real, MIX_WIDTH)
    tl.store(gates + rows * STREAMS + streams, tl.sigmoid(logits) + epsilon, live & real)


@triton.jit(do_not_specialize=["num_rows"])
def _sinkhorn(
    mix, base, scale, epsilon, gates, matrices, num_rows,
    STREAMS: tl.constexpr, ITERATIONS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    MIX_WIDTH: tl.constexpr = (2 + STREAMS) * STREAMS
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    streams = tl.arange(0, triton.next_power_of_2(STREAMS))
    sources, targets = streams[None, :, None], streams[None, None, :]
    live, real = rows < num_rows, targets < STREAMS
    logits = _logits(mix, base, scale + 1, rows, STREAMS + targets, live, real, MIX_WIDTH)
    tl.store(gates + rows * STREAMS + targets, 2 * tl.sigmoid(logits), live & real)

    cells, real = sources * STREAMS + targets, real & (sources < STREAMS)
    logits = _logits(mix, base, scale + 2, rows, 2 * STREAMS + cells, live, real, MIX_WIDTH)
    logits = tl.where(real, logits, float("-inf"))
    matrix = tl.exp(logits - tl.max(logits, axis=2, keep_dims=True))
    matrix = tl.where(real, matrix / tl.sum(matrix, axis=2, keep_dims=True) + epsilon, 0.0)
    for iteration in range(ITERATIONS):
        if iteration > 0:
            matrix /= tl.sum(matrix, axis=2, keep_dims=True) + epsilon
        matrix /= tl.sum(matrix, axis=1, keep_dims=True) + epsilon
    tl.store(matrices + rows * (STREAMS * STREAMS) + cells, matrix, live & real)


@triton.jit
def _mix_streams(
    streams, update, gates, matrices, out,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    targets = tl.arange(0, triton.next_power_of_2(STREAMS))[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, real, inside = token * STREAMS, targets < STREAMS, columns < WIDTH
    gate = tl.load(gates + first + targets, real, 0.0)
    total = gate * tl.load(update + token * WIDTH + columns, inside, 0.0)
    for source in tl.static_range(STREAMS):
        shares = tl.load(matrices + (first + source) * STREAMS + targets, real, 0.0)
        total += shares * tl.load(streams + (first + source) * WIDTH + columns, inside, 0.0)
    tl.store(out + (first + targets) * WIDTH + columns, total, real & inside)
