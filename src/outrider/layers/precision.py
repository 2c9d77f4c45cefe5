"""How many bits each weight has in memory."""

import re
from typing import Literal

import msgspec
import torch
from torch import Tensor

from outrider.ops.interface import Ops
from outrider.quant.quantized import GROUP_SIZES, Layout, Quantized, dense

# What a matrix does decides how few bits it can stand. Embeddings and output heads lose more at
# 4 bits than any other; routers and stream mixers steer everything else, and are tiny.
Role = Literal["projection", "expert", "sensitive", "exact"]


def layout_key(name: str) -> str:
    """A layer's experts are stored alike."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)


class Precision(msgspec.Struct, frozen=True):
    dtype_name: str
    quantization: str | None = None  # applied at load
    layouts: dict[str, Layout] = {}  # of the matrices stored in few bits, by `layout_key`
    reordered: bool = False  # their groups are scattered over the inputs

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    def bits(self, role: Role) -> int | None:
        if self.quantization is None or role == "exact":
            return None
        return 8 if role == "sensitive" else int(self.quantization.removeprefix("int"))

    def stored_layout(self, name: str) -> Layout | None:
        return self.layouts.get(layout_key(name))

    def layout(self, stored: Layout | None, role: Role) -> Layout | None:
        """In memory. What was stored in few bits stays so, unless fewer are asked for."""
        bits = self.bits(role)
        if role == "exact":
            return None
        if bits is None or (stored and stored.bits <= (4 if stored.floating else bits)):
            return stored
        return Layout(bits, GROUP_SIZES[bits])

    def bytes_per_weight(self, layout: Layout | None, role: Role) -> float:
        return layout.bytes_per_weight if layout else self._float_type(role).itemsize

    def convert(
        self, weight: Tensor | Quantized, role: Role, ops: Ops, nearest: Layout | None = None
    ) -> Tensor | Quantized:
        """`nearest` is for floats that come from a format that no backend has."""
        stored = weight.layout if isinstance(weight, Quantized) else nearest
        layout = self.layout(stored, role)
        if isinstance(weight, Quantized) and layout == stored:
            return weight
        if layout is None or layout.floating or layout.bits not in GROUP_SIZES:
            return dense(weight).to(self._float_type(role))
        return ops.quantize(dense(weight), layout.bits)

    def _float_type(self, role: Role) -> torch.dtype:
        return torch.float32 if role == "exact" else self.dtype
