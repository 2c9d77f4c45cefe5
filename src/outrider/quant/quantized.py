"""Quantised weights with a byte for each code: what quantisers make, and arithmetic works on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.quant.layouts import Layout


@dataclass(frozen=True)
class Quantized:
    """weight = (code - 2^(bits - 1)) * scale + offset, with the inputs padded to whole groups.

    Floating codes have no offsets. They are FP8 with float32 scales, or FP4 with bfloat16 ones.
    """

    codes: Tensor  # uint8 [outputs, groups * group size]
    scales: Tensor  # float16 [outputs, groups]
    bits: int
    inputs: int
    floating: bool = False
    offsets: Tensor | None = None  # like the scales
    order: Tensor | None = None  # int32 [inputs]: the input that each column of codes multiplies

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        return self._map(lambda each: each[rows])

    def to(self, device: torch.device) -> "Quantized":
        order = None if self.order is None else self.order.to(device)
        return replace(self._map(lambda each: each.to(device)), order=order)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def group_size(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    @property
    def layout(self) -> Layout:
        return Layout(self.bits, self.group_size, self.offsets is not None, self.floating)

    def in_layout(self, layout: Layout) -> "Quantized":
        """The same values, in at least as many bits and in groups that divide the present ones."""
        if layout == self.layout:
            return self
        repeats, groups = self.group_size // layout.group_size, -(-self.inputs // layout.group_size)

        def regroup(values: Tensor) -> Tensor:
            return values.repeat_interleave(repeats, dim=1)[:, :groups].contiguous()

        codes, scales = self.codes[:, : groups * layout.group_size], regroup(self.scales)
        offsets = None
        if layout.has_offsets:
            offsets = torch.zeros_like(scales) if self.offsets is None else regroup(self.offsets)
        codes = (codes + (2 ** (layout.bits - 1) - 2 ** (self.bits - 1))).contiguous()
        return replace(self, codes=codes, scales=scales, bits=layout.bits, offsets=offsets)

    def columns(self, taken: range) -> "Tensor | Quantized":
        """Floats, if no layout has groups that begin there."""
        if taken == range(self.inputs):
            return self
        layout = self.layout.cut_at(taken.start)
        if layout is None or self.order is not None:
            return self.dequantize()[:, taken.start : taken.stop]
        whole, size = self.in_layout(layout), layout.group_size
        groups = slice(taken.start // size, -(-taken.stop // size))
        part = whole._map(
            lambda each: each.unflatten(1, (whole.scales.shape[1], -1))[:, groups].flatten(1)
        )
        return replace(part._map(Tensor.contiguous), inputs=len(taken))

    def dequantize(self) -> Tensor:
        groups = self._levels().unflatten(1, (-1, self.group_size)) * self.scales[..., None]
        if self.offsets is not None:
            groups += self.offsets[..., None]
        values = groups.flatten(1)[:, : self.inputs]
        return values if self.order is None else values[:, self.order.argsort()]

    def _levels(self) -> Tensor:
        if not self.floating:
            return self.codes.float() - 2 ** (self.bits - 1)
        if self.bits == 8:
            return self.codes.view(torch.float8_e4m3fn).float()
        return fp4_values(self.codes)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        offsets = None if self.offsets is None else change(self.offsets)
        return replace(self, codes=change(self.codes), scales=change(self.scales), offsets=offsets)


def fp4_values(codes: Tensor) -> Tensor:
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
    return torch.cat([sizes, -sizes])[codes.int()]


def from_groups(codes: Tensor, scales: Tensor, layout: Layout, offsets: Tensor | None) -> Quantized:
    """From unpadded codes. The last group may be partial."""
    inputs = codes.shape[1]
    padded = pad(codes, (0, -inputs % layout.group_size))
    return Quantized(padded, scales, layout.bits, inputs, layout.floating, offsets)
