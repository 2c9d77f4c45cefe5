"""Quantised weights with their bits still packed, as a file has them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from outrider.quant.arrangements import (
    Arrangement,
    for_kernels,
    moves_between,
    rearranged,
    spread_out,
    value_bytes,
)
from outrider.quant.codebooks import levels_of
from outrider.quant.layouts import Layout
from outrider.quant.quantized import Quantized, fp4_values

WEIGHTS_AT_A_TIME = 1 << 20  # bounds the temporaries


@dataclass(frozen=True)
class Blocks:
    sections: tuple[Tensor, ...]  # uint8 [outputs, blocks, bytes]
    arrangement: Arrangement
    inputs: int
    lead: int = 0  # columns of the first block that come before the inputs
    order: Tensor | None = None  # as in `Quantized`
    gains: Tensor | None = None  # float32 [outputs], for NVFP4

    @classmethod
    def of(cls, weight: "Quantized | Blocks") -> "Blocks":
        if isinstance(weight, Blocks):
            return weight
        fields = (weight.codes, weight.scales, weight.offsets)
        sections = tuple(
            each.contiguous().view(torch.uint8).unflatten(1, (weight.scales.shape[1], -1))
            for each in fields
            if each is not None
        )
        return cls(sections, spread_out(weight.layout), weight.inputs, order=weight.order)

    def __getitem__(self, rows: Tensor | slice) -> "Blocks":
        gains = None if self.gains is None else self.gains[rows]
        return replace(self, sections=tuple(each[rows] for each in self.sections), gains=gains)

    def to(self, device: torch.device) -> "Blocks":
        """A copy, which lets go of the file."""
        order, gains = (
            x if x is None else x.to(device, copy=True) for x in (self.order, self.gains)
        )
        sections = tuple(each.to(device, copy=True) for each in self.sections)
        return replace(self, sections=sections, order=order, gains=gains)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sections[0]), self.inputs

    @property
    def layout(self) -> Layout:
        return self.arrangement.layout

    def columns(self, taken: range) -> "Tensor | Quantized | Blocks":
        if taken == range(self.inputs):
            return self
        start, size = self.lead + taken.start, self.layout.group_size
        if not self.layout.name and (start % size or self.order is not None):
            return self.unpacked().columns(taken)
        kept = self.layout.blocks_over(range(start, start + len(taken)))
        sections = tuple(each[:, kept.start : kept.stop] for each in self.sections)
        return Blocks(sections, self.arrangement, len(taken), start % size, gains=self.gains)

    def words(self) -> Tensor:
        """int32 [outputs, blocks, words], in the kernels' arrangement."""
        moves = moves_between(self.arrangement, for_kernels(self.layout))
        return torch.cat([rearranged(part.sections, moves) for part in self._pieces()])

    def factors(self) -> tuple[Tensor, Tensor | None]:
        """The scales and any offsets, as [outputs, blocks]."""
        return self.field("scale"), self.field("offset") if self.layout.has_offsets else None

    def unpacked(self) -> Quantized:
        """Only for a layout without a name."""
        layout, codes, (scales, offsets) = self.layout, self.field("codes"), self.factors()
        return Quantized(
            codes, scales, layout.bits, self.inputs, layout.floating, offsets, self.order
        )

    def dequantize(self) -> Tensor:
        if not self.layout.name:
            return self.unpacked().dequantize()
        weights = torch.cat([part._weights() for part in self._pieces()])
        return weights[:, self.lead : self.lead + self.inputs]

    def _pieces(self) -> list["Blocks"]:
        rows = max(1, WEIGHTS_AT_A_TIME // self.inputs)
        return [self[start : start + rows] for start in range(0, self.shape[0], rows)]

    def field(self, name: str) -> Tensor:
        return torch.cat([part._values(name).flatten(1) for part in self._pieces()])

    def _values(self, field: str) -> Tensor:
        """[outputs, blocks, values]"""
        (count, bits), size = self.layout.fields[field], value_bytes(self.layout, field)
        moves = moves_between(self.arrangement, spread_out(self.layout, field))
        data = rearranged(self.sections, moves).view(torch.uint8)[..., : count * size]
        if count == 1:
            byte = torch.bfloat16 if size == 2 else torch.float8_e4m3fn
            return data.view({8: byte, 16: torch.float16, 32: torch.float32}[bits])
        return data.view(torch.int16) if size == 2 else data

    def _weights(self) -> Tensor:
        layout, values = self.layout, {name: self._values(name) for name in self.layout.fields}
        levels, scales, offsets = values["codes"], values["scale"].float(), values.get("offset")
        if self.gains is not None:
            return (fp4_values(levels) * (scales * self.gains[:, None, None])).flatten(1)
        if layout.has_codebook:
            levels = levels_of(layout, levels, values.get("flags"))
        if kind := layout.superblock:
            scales = scales * kind.unit * (kind.slope * values["steps"].float() + kind.intercept)
            offsets = None if offsets is None else offsets.float() * values["minima"]
        weights = (levels.float() - layout.zero).unflatten(-1, (scales.shape[-1], -1))
        weights *= scales[..., None]
        return (weights if offsets is None else weights + offsets[..., None]).flatten(1)
