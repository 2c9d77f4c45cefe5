"""Rounding in which each weight's error is passed on to those not yet rounded, as in GPTQ.

With H = U diag(costs) U', a row's error e costs sum(costs * (e U)^2). U is unit upper triangular,
so term j depends only on the weights up to j, and is least at the level nearest to a target.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.calibration.moments import BLOCK, Factors
from outrider.quant.layouts import Layout
from outrider.quant.quantized import Quantized

# The levels to try for a group's extreme weight, as multiples of the last level.
STRETCHES = torch.linspace(0.86, 1.14, 9).tolist()


def round_matrix(weight: Tensor, factors: Factors, layout: Layout) -> Quantized:
    """Works on the transpose, in which an input's weights are adjacent."""
    (outputs, inputs), size, half = weight.shape, layout.group_size, 2 ** (layout.bits - 1)
    order, feedback = factors.order, factors.feedback
    # These hold the weights, until they are rounded.
    errors = pad(weight, (0, -inputs % BLOCK)).T.contiguous().index_select(0, order)
    codes = torch.empty(len(order), outputs, dtype=torch.uint8)
    scales = torch.empty(len(order) // size, outputs)
    for start in range(0, len(order), BLOCK):
        block = slice(start, start + BLOCK)
        own, columns = feedback[block, block], order[block]
        owed = feedback[block, :start] @ errors[:start]
        # What the block's weights would best be, if they did not have to be rounded
        ideal = errors[block] + torch.linalg.inv(own) @ owed
        places = columns.argsort().view(-1, size)
        scales[columns[places[:, 0]] // size] = _scales(
            ideal[places], factors.costs[block][places, None], half
        )
        steps = scales[columns // size]
        levels = _round_in_turn(ideal, own, steps, half)
        errors[block] -= levels * steps
        codes[columns] = (levels + half).to(torch.uint8)
    groups = -(-inputs // size)
    halves = scales[:groups].T.to(torch.float16, memory_format=torch.contiguous_format)
    return Quantized(codes[: groups * size].T.contiguous(), halves, layout.bits, inputs)


def _round_in_turn(ideal: Tensor, feedback: Tensor, steps: Tensor, half: int) -> Tensor:
    """Each row of `levels` holds its targets until its turn comes."""
    levels, shares = ideal.clone(), feedback.T[..., None].contiguous()
    rows = zip(levels, ideal, shares, steps, _inverse(steps))
    for later, (level, weight, share, step, inverse) in enumerate(rows, 1):
        level.mul_(inverse).round_().clamp_(-half, half - 1)
        levels[later:].addcmul_(share[later:], weight.addcmul(level, step, value=-1))
    return levels


def _scales(groups: Tensor, costs: Tensor, half: int) -> Tensor:
    """Of several least-squares scales for [groups, inputs, outputs], those that cost least."""
    high, low = groups.amax(1, keepdim=True), groups.amin(1, keepdim=True)
    # The scale takes the sign that puts the extreme weight on the longer, negative, side.
    plain = torch.where(high >= -low, high, low) / -half
    scaled, weighted = groups * _inverse(plain), groups * costs
    products, squares = [], []
    for stretch in STRETCHES:
        levels = (scaled * stretch).round_().clamp_(-half, half - 1)
        products.append((levels * weighted).sum(1))
        squares.append(levels.mul_(levels).mul_(costs).sum(1))
    scales = torch.stack(products) * _inverse(torch.stack(squares))
    best = (scales * torch.stack(products)).max(0, keepdim=True).indices
    return scales.gather(0, best)[0].half().float()


def _inverse(x: Tensor) -> Tensor:
    return torch.where(x.abs() > 1e-30, 1 / x, 0)
