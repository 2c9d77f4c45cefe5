"""Short convolutions, and the recurrence of linear attention."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from outrider.core.batch import Batch
from outrider.ops.reference.formulas import FUNCTIONS
from outrider.ops.types import Convolution, Recurrence, RowStorage


def convolve(x: Tensor, history: RowStorage, convolution: Convolution, batch: Batch) -> Tensor:
    spans = _spans(x, batch)
    return torch.cat([_convolved(own, history, convolution, *at) for own, *at in spans])


def recur(
    x: Tensor,
    history: RowStorage,
    convolution: Convolution,
    rule: Recurrence,
    states: Tensor,
    batch: Batch,
) -> Tensor:
    outputs = []
    bounds = zip(batch.bases.tolist(), batch.settled.tolist())
    for (own, slot, start), (base, settled) in zip(_spans(x, batch), bounds):
        rows = torch.cat([_recall(history, slot, base, start), own])
        state = states[slot].clone() if base else torch.zeros_like(states[slot])
        tokens = _inputs(_convolved(rows, history, convolution, slot, base), rows, rule)
        for position, (query, key, value, decay, gain) in enumerate(zip(*tokens), base):
            state = state * decay[..., None]
            update = value - (key[:, None] @ state)[:, 0] if rule.skip is None else value
            state = state + key[..., None] * (gain * update)[:, None]
            if position + 1 == settled:
                states[slot] = state.detach()
            if position >= start:
                output = (query[:, None] @ state)[:, 0]
                outputs.append(output if rule.skip is None else output + rule.skip[:, None] * value)
    return torch.stack(outputs).flatten(1)


def _spans(x: Tensor, batch: Batch) -> Iterator[tuple[Tensor, int, int]]:
    """Each one's rows, slot and first position."""
    for slot, (begin, end) in zip(batch.slots.tolist(), pairwise(batch.span_starts.tolist())):
        yield x[begin:end], slot, int(batch.positions[begin])


def _recall(history: RowStorage, slot: int, start: int, stop: int) -> Tensor:
    positions = torch.arange(max(0, start), stop, device=history.data.device)
    rows = history.data[slot * history.ring + positions % history.ring]
    return pad(rows, (0, 0, max(0, -start), 0))


def _convolved(
    x: Tensor, history: RowStorage, convolution: Convolution, slot: int, start: int
) -> Tensor:
    taps, bias, dilation, function = convolution
    earlier = _recall(history, slot, start - (len(taps) - 1) * dilation, start)
    rows = torch.cat([earlier, x])[:, : taps.shape[1]]
    total = torch.stack([rows[n * dilation :][: len(x)] * tap for n, tap in enumerate(taps)]).sum(0)
    return FUNCTIONS[function](total if bias is None else total + bias)


def _inputs(convolved: Tensor, rows: Tensor, rule: Recurrence) -> tuple[Tensor, ...]:
    """Queries, keys, values, decays and the gains of the updates, as [tokens, heads, some]."""
    heads, width = len(rule.rates), rule.key_heads * rule.key_size
    shared = (rule.first + torch.arange(heads, device=rows.device)) // rule.run % rule.key_heads
    *both, values = convolved.tensor_split([width, 2 * width], dim=1)
    queries, keys = (each.unflatten(1, (rule.key_heads, -1))[:, shared] for each in both)
    a, b = rows[:, convolved.shape[1] :].tensor_split([len(rule.bias)], dim=1)
    a, rates = (a + rule.bias).unflatten(1, (heads, -1)), rule.rates[:, None]
    decays = (rule.floor * (rates * a).sigmoid() if rule.floor else -rates * softplus(a)).exp()
    values = values.unflatten(1, (heads, -1))
    if rule.skip is not None:
        return queries, keys, values, decays, softplus(a)
    queries, keys = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (queries, keys))
    return queries / rule.key_size**0.5, keys, values, decays, b.sigmoid()[..., None]
