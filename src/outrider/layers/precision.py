"""How many bits each weight has in memory."""

import re
from typing import Literal

import msgspec
import torch

from outrider.ops.interface import Ops
from outrider.quant.layouts import GROUP_SIZES, Layout
from outrider.quant.stored import Stored, dense, format_of, layout_of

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
    packed_as: tuple[str, str | None] | None = None  # a packed model's dtype and quantization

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
        if bits is None:
            return stored
        # Calibration gives some matrices more bits than `quantization` names.
        is_settled = self.packed_as and self.packed_as[1] == self.quantization
        if stored and (is_settled or stored.bits <= (4 if stored.floating else bits)):
            return stored
        return Layout(bits, GROUP_SIZES[bits])

    def is_as_packed(self, stored: Layout | None, role: Role) -> bool:
        if self.packed_as is None or self.layout(stored, role) != stored:
            return False
        return bool(stored) or self.packed_as[0] == self.dtype_name

    def row_bytes(self, layout: Layout | None, role: Role, columns: range) -> int:
        if layout is None:
            return len(columns) * self._float_type(role).itemsize
        own = columns if layout.name else range(len(columns))
        return len(layout.blocks_over(own)) * layout.block_bytes

    def convert(
        self, weight: Stored, role: Role, ops: Ops, nearest: Layout | None = None
    ) -> Stored:
        """`nearest` is for floats that come from a format that no backend has."""
        layout = self.layout(layout_of(weight) or nearest, role)
        if format_of(weight) == (layout or self._float_type(role)):
            return weight
        if layout is None or layout.floating or layout.bits not in GROUP_SIZES:
            return dense(weight).to(self._float_type(role))
        return ops.quantize(dense(weight), layout.bits)

    def _float_type(self, role: Role) -> torch.dtype:
        return torch.float32 if role == "exact" else self.dtype
