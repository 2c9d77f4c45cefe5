"""Weights in few bits, as they pass from a checkpoint to a backend."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

# Inputs that share a scale, by the bits of a weight.
GROUP_SIZES = {8: 64, 4: 32}


@dataclass(frozen=True)
class Quantized:
    """weight = (code - 2^(bits - 1)) * scale, with the inputs padded to whole groups.

    Floating codes are FP8 (E4M3) with float32 scales, or FP4 (E2M1) with bfloat16 ones.
    """

    codes: Tensor  # uint8 [outputs, groups * group size]
    scales: Tensor  # float16 [outputs, groups]
    bits: int
    inputs: int
    floating: bool = False

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def group_size(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def dequantize(self) -> Tensor:
        groups = self._levels().unflatten(1, (-1, self.group_size))
        return (groups * self.scales[..., None]).flatten(1)[:, : self.inputs]

    def _levels(self) -> Tensor:
        if not self.floating:
            return self.codes.float() - 2 ** (self.bits - 1)
        if self.bits == 8:
            return self.codes.view(torch.float8_e4m3fn).float()
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=self.codes.device)
        return torch.cat([sizes, -sizes])[self.codes.int()]
