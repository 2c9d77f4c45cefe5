"""Weights in few bits, as they pass from a checkpoint to a backend.

Every file format is mapped onto the few layouts here, so that no backend knows of file formats.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# Inputs that share a scale, by the bits of a weight that is quantised at load.
GROUP_SIZES = {8: 64, 5: 32, 4: 32}
# The bits and group sizes that backends run, from the cheapest up.
INTEGER_LAYOUTS = ((4, 64), (4, 32), (5, 32), (6, 16), (8, 64), (8, 32), (8, 16))
FLOATING_LAYOUTS = ((4, 32), (8, 128), (8, 32))


class Layout(NamedTuple):
    bits: int
    group_size: int
    has_offsets: bool = False
    floating: bool = False

    @property
    def bytes_per_weight(self) -> float:
        scale_bytes = 4 if self.floating and self.bits == 8 else 2
        return self.bits / 8 + (scale_bytes + 2 * self.has_offsets) / self.group_size

    def runnable(self) -> "Layout | None":
        """The cheapest layout that backends run and that holds this one's values, if any does."""
        for bits, size in FLOATING_LAYOUTS if self.floating else INTEGER_LAYOUTS:
            holds = bits == self.bits if self.floating else bits >= self.bits
            if holds and self.group_size % size == 0:
                return self._replace(bits=bits, group_size=size)
        return None

    def cut_at(self, column: int) -> "Layout | None":
        """For the inputs from `column` on."""
        return self._replace(group_size=math.gcd(self.group_size, column)).runnable()


def common_layout(layouts: Sequence[Layout | None]) -> Layout | None:
    """One that holds the values of all. None stands for floats."""
    known = [layout for layout in layouts if layout]
    if len(set(layouts)) == 1:
        return layouts[0]
    if len(known) < len(layouts) or any(layout.floating for layout in known):
        return None
    bits, sizes, offsets, _ = zip(*known)
    return Layout(max(bits), math.gcd(*sizes), any(offsets)).runnable()


@dataclass(frozen=True)
class Quantized:
    """weight = (code - 2^(bits - 1)) * scale + offset, with the inputs padded to whole groups.

    Floating codes have no offsets. They are FP8 (E4M3) with float32 scales, or FP4 (E2M1). FP4
    with bfloat16 scales is multiplied exactly; with float16 ones it counts as an integer format,
    for which a backend may round the activations.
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
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=self.codes.device)
        return torch.cat([sizes, -sizes])[self.codes.int()]

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        offsets = None if self.offsets is None else change(self.offsets)
        return replace(self, codes=change(self.codes), scales=change(self.scales), offsets=offsets)


def from_groups(codes: Tensor, scales: Tensor, layout: Layout, offsets: Tensor | None) -> Quantized:
    """From unpadded codes. The last group may be partial."""
    inputs = codes.shape[1]
    padded = pad(codes, (0, -inputs % layout.group_size))
    return Quantized(padded, scales, layout.bits, inputs, layout.floating, offsets)


def dense(weight: Tensor | Quantized) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def _share_inputs(first: Quantized, second: Quantized) -> bool:
    """Whether their columns are in the same order."""
    if first.order is None or second.order is None:
        return first.order is second.order
    return torch.equal(first.order, second.order)


def concatenate(parts: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    """Stacks rows, in a layout that keeps the values of all."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    layout = (
        common_layout([part.layout for part in quantized]) if len(quantized) == len(parts) else None
    )
    if layout is None or not all(_share_inputs(quantized[0], part) for part in quantized):
        return torch.cat([dense(part) for part in parts])
    return _stack([part.in_layout(layout) for part in quantized])


def concatenate_alike(parts: Sequence[Tensor | Quantized]) -> list[Quantized]:
    """Stacks only the neighbours that need no widening. Gives nothing if a part is floats."""
    runs: list[list[Quantized]] = []
    for part in parts:
        if not isinstance(part, Quantized):
            return []
        if not (runs and runs[-1][0].layout == part.layout and _share_inputs(runs[-1][0], part)):
            runs.append([])
        runs[-1].append(part)
    return [_stack(run) for run in runs]


def _stack(parts: list[Quantized]) -> Quantized:
    if len(parts) == 1:
        return parts[0]
    offsets = [part.offsets for part in parts if part.offsets is not None]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        offsets=torch.cat(offsets) if offsets else None,
    )
