"""What a cache keeps of a float32 row."""

import torch
from torch import Tensor
from torch.nn import functional

from outrider.ops.base import SCALE_DTYPE


def round_into(tensors: list[Tensor], places: Tensor, x: Tensor, group: int) -> None:
    """`tensors` are the floats, or int8 codes and a scale for each `group` of columns."""
    data = tensors[0]
    if data.dtype.is_floating_point:
        limit = torch.finfo(data.dtype).max  # one outlier must not put an infinity in a cache
        data[places] = x.clamp(-limit, limit).to(data.dtype)
        return
    groups = functional.pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1) / 127).to(SCALE_DTYPE)
    divisors = _by_column(scales.where(scales > 0, 1), group, x.shape[-1])
    data[places] = (x / divisors).round().clamp(-127, 127).to(torch.int8)
    tensors[1][places] = scales


def widened(tensors: list[Tensor], places: Tensor, group: int) -> Tensor:
    data, *scales = (tensor[places] for tensor in tensors)
    return data * _by_column(scales[0], group, data.shape[-1]) if scales else data.float()


def _by_column(scales: Tensor, group: int, width: int) -> Tensor:
    return scales.float().repeat_interleave(group, dim=-1)[..., :width]
