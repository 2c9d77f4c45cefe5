"""Short convolutions, and the recurrence of linear attention.

A program keeps some columns of one head's state in registers, and takes a span token by token.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.cuda.elementwise import activate
from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.lookup import describe_step, find_span
from outrider.ops.types import Convolution, Recurrence, RowStorage

CHANNELS = 1024  # that one program convolves
VALUES = 32  # columns of a state for each program


class Rows(NamedTuple):
    """A step's rows and the ring of those before, with their convolution, as one argument."""

    x: Tensor
    ring: Tensor
    taps: Tensor
    WIDTH: Any
    RING: Any
    TAPS: Any
    CHANNELS: Any
    DILATION: Any


def _describe(x: Tensor, history: RowStorage, convolution: Convolution) -> Rows:
    constants = (history.width, history.ring, *convolution.taps.shape, convolution.dilation)
    return Rows(x, history.data, convolution.taps, *map(tl.constexpr, constants))


def convolve(x: Tensor, history: RowStorage, convolution: Convolution, batch: Batch) -> Tensor:
    out = torch.empty_like(x, dtype=torch.float32)
    columns = min(CHANNELS, triton.next_power_of_2(x.shape[1]))
    launch(
        _convolve,
        (len(x), triton.cdiv(x.shape[1], columns)),
        *(out, _describe(x, history, convolution), convolution.bias, *describe_step(batch)),
        FUNCTION=convolution.function,
        COLUMNS=columns,
    )
    return out


def recur(
    x: Tensor,
    history: RowStorage,
    convolution: Convolution,
    rule: Recurrence,
    states: Tensor,
    batch: Batch,
) -> Tensor:
    heads = len(rule.rates)
    out = x.new_zeros(len(x), heads * rule.value_size, dtype=torch.float32)  # padding stays finite
    launch(
        _recur,
        (len(batch.slots), heads, triton.cdiv(rule.value_size, VALUES)),
        *(out, _describe(x, history, convolution), convolution.bias, states),
        *(rule.rates, rule.bias, rule.skip, describe_step(batch)[0], batch.bases, batch.settled),
        FUNCTION=convolution.function,
        HEADS=heads,
        KEY_HEADS=rule.key_heads,
        KEY_SIZE=rule.key_size,
        VALUE_SIZE=rule.value_size,
        FIRST=rule.first,
        RUN=rule.run,
        DECAYS=len(rule.bias) // heads,
        FLOOR=rule.floor,
        VALUES=VALUES,
    )
    return out


@triton.jit
def _load(rows, span, position, columns, inside):
    """`span` is its slot, its first row and that row's position."""
    slot, first, start = span
    own = rows.x + (first + position - start).to(tl.int64) * rows.WIDTH
    kept = rows.ring + (slot * rows.RING + position % rows.RING).to(tl.int64) * rows.WIDTH
    x = tl.load(own + columns, inside & (position >= start), 0.0)
    return x + tl.load(kept + columns, inside & (position < start) & (position >= 0), 0.0)


@triton.jit
def _convolved(rows, bias, span, position, columns, inside, FUNCTION: tl.constexpr):
    total = tl.zeros(columns.shape, tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0)
    for tap in tl.static_range(rows.TAPS):
        x = _load(rows, span, position - (rows.TAPS - 1 - tap) * rows.DILATION, columns, inside)
        total += x * tl.load(rows.taps + tap * rows.CHANNELS + columns, inside, 0.0)
    return tl.where(inside, activate(total, FUNCTION), 0.0)


@triton.jit
def _softplus(x):
    y = tl.exp(-tl.abs(x))  # 1 + y would lose a small one
    return tl.maximum(x, 0.0) + tl.where(y < 0.01, y * (1 - y * (0.5 - y / 3)), tl.log(1 + y))


@triton.jit(do_not_specialize=["num_spans"])
def _convolve(out, rows, bias, step, num_spans, FUNCTION: tl.constexpr, COLUMNS: tl.constexpr):
    token, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    slot, first, end = find_span(step, num_spans, token)
    position, inside = tl.load(step.positions + token), columns < rows.WIDTH
    span = (slot, first, position - (token - first))
    y = _convolved(rows, bias, span, position, columns, inside & (token < end), FUNCTION)
    tl.store(out + token.to(tl.int64) * rows.WIDTH + columns, y, inside)


@triton.jit
def _recur(
    out, rows, bias, states, rates, decay_bias, skip, step, bases, settled_before,
    FUNCTION: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, FIRST: tl.constexpr, RUN: tl.constexpr, DECAYS: tl.constexpr,
    FLOOR: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    number, head = tl.program_id(0), tl.program_id(1)
    first, last = tl.load(step.span_starts + number), tl.load(step.span_starts + number + 1)
    if first == last:  # padding
        return
    slot, start = tl.load(step.slots + number), tl.load(step.positions + first)
    base, settled = tl.load(bases + number), tl.load(settled_before + number)
    span = (slot, first, start)

    keys = tl.arange(0, triton.next_power_of_2(KEY_SIZE))[:, None]
    values = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
    query_columns = (FIRST + head) // RUN % KEY_HEADS * KEY_SIZE + keys
    key_columns = KEY_HEADS * KEY_SIZE + query_columns
    value_columns = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + values
    decays = head * DECAYS + keys % DECAYS
    beta = rows.CHANNELS + HEADS * DECAYS + head
    rate, offsets = tl.load(rates + head), tl.load(decay_bias + decays)

    stored = states + ((slot.to(tl.int64) * HEADS + head) * KEY_SIZE + keys) * VALUE_SIZE + values
    state = tl.load(stored, is_key & is_value & (base > 0), 0.0)
    for each in range(start + last - first - base):
        position = base + each
        q = _convolved(rows, bias, span, position, query_columns, is_key, FUNCTION)
        k = _convolved(rows, bias, span, position, key_columns, is_key, FUNCTION)
        v = _convolved(rows, bias, span, position, value_columns, is_value, FUNCTION)
        a = _load(rows, span, position, rows.CHANNELS + decays, is_key) + offsets
        state *= tl.exp(-rate * _softplus(a) if FLOOR is None else FLOOR * tl.sigmoid(rate * a))
        if skip is None:
            q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE)
            k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
            gain = tl.sigmoid(_load(rows, span, position, beta, head < HEADS))
            state += k * (gain * (v - tl.sum(k * state, axis=0, keep_dims=True)))
            y = tl.sum(q * state, axis=0, keep_dims=True)
        else:
            state += k * _softplus(a) * v
            y = tl.sum(q * state, axis=0, keep_dims=True) + tl.load(skip + head) * v
        if position + 1 == settled:
            tl.store(stored, state, is_key & is_value)
        row = (first + position - start).to(tl.int64)
        tl.store(
            out + (row * HEADS + head) * VALUE_SIZE + values, y, is_value & (position >= start)
        )
