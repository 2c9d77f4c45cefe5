"""How weights are quantised at load."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.quant.layouts import GROUP_SIZES
from outrider.quant.quantized import Quantized


def quantize(weight: Tensor, bits: int) -> Quantized:
    size, inputs = GROUP_SIZES[bits], weight.shape[1]
    groups = pad(weight.float(), (0, -inputs % size)).unflatten(1, (-1, size))
    high, low = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    # The scale takes the sign that puts this weight on the longer, negative, side of the range.
    extreme = torch.where(high >= -low, high, low)
    scales = (extreme / -128 if bits == 8 else _searched_scales(groups, extreme, bits)).half()
    codes = _levels(groups, _inverse(scales.float()), bits) + 2 ** (bits - 1)
    return Quantized(codes.flatten(1).to(torch.uint8), scales[..., 0], bits, inputs)


def _searched_scales(groups: Tensor, extreme: Tensor, bits: int) -> Tensor:
    """Tries several levels for the extreme weight; keeps the least-squares scale that fits best."""
    best_fit, best_scale = torch.zeros_like(extreme), torch.zeros_like(extreme)
    for level in (torch.linspace(1, -1, 9) - 2 ** (bits - 1)).tolist():
        levels = _levels(groups, level * _inverse(extreme), bits)
        product = (levels * groups).sum(-1, keepdim=True)
        scale = product * _inverse(levels.square().sum(-1, keepdim=True))
        best_scale = torch.where(scale * product > best_fit, scale, best_scale)
        best_fit = torch.maximum(scale * product, best_fit)
    return best_scale


def _levels(groups: Tensor, inverse_scale: Tensor, bits: int) -> Tensor:
    return (groups * inverse_scale).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).round()


def _inverse(x: Tensor) -> Tensor:
    return torch.where(x.abs() > 1e-30, 1 / x, 0)
