"""Weights are declared first and loaded later.

A whole model can thus be built from its config for nothing, checked against the checkpoint and
cut into stages before a byte is read.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from outrider.loading.quantized import cut
from outrider.loading.tensors import Shape, TensorReader
from outrider.ops.base import Backend, Matrix, Norm
from outrider.ops.sparse import SparseBackend, Stack
from outrider.quant.quantized import (
    GROUP_SIZES,
    Layout,
    Quantized,
    common_layout,
    concatenate,
    concatenate_alike,
    dense,
)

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

    def bytes_of(self, weights: "Iterable[Weight]") -> int:
        return sum(weight.num_bytes(self) for weight in weights)

    def bytes_read(self, weights: "Iterable[Weight]") -> int:
        """By a step with one token."""
        return int(sum(weight.num_bytes(self) * weight.share_used for weight in weights))

    def convert(
        self, weight: Tensor | Quantized, role: Role, ops: Backend, nearest: Layout | None = None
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


class Declared(ABC):
    share_used = 1.0

    @abstractmethod
    def shapes(self) -> dict[str, Shape]: ...

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))


@dataclass(eq=False)
class Linear(Declared):
    """One or more of the checkpoint's matrices, stacked so that one op multiplies by them all.

    `rows`, `columns` and `adds_bias` make it a shard. The other fields describe what is stored.
    """

    outputs: dict[str, int]  # by name
    inputs: int
    bias: bool = False
    gated: bool = False
    role: Role = "projection"
    suffix: str = ".weight"
    matrix: Matrix = None
    rows: dict[str, range] | None = None  # by name; a name that is absent keeps all its rows
    columns: range | None = None
    adds_bias: bool = True

    def shapes(self) -> dict[str, Shape]:
        shapes = {name + self.suffix: (n, self.inputs) for name, n in self.outputs.items()}
        return shapes | {f"{name}.bias": (n,) for name, n in self.outputs.items() if self.bias}

    def num_bytes(self, precision: Precision) -> int:
        layouts = [
            precision.layout(self._stored(name, precision), self.role) for name in self.outputs
        ]
        if self.gated or None in layouts:
            layouts = [common_layout(layouts)] * len(layouts)
        per_input = sum(
            len(self._rows(name)) * precision.bytes_per_weight(layout, self.role)
            for name, layout in zip(self.outputs, layouts)
        )
        return int(per_input * len(self.columns or range(self.inputs)))

    def read(self, reader: TensorReader) -> Tensor | Quantized:
        return concatenate([self._read(name, reader) for name in self.outputs])

    def load(self, reader: TensorReader, ops: Backend, precision: Precision) -> None:
        parts = [
            precision.convert(
                self._read(name, reader), self.role, ops, self._stored(name, precision)
            )
            for name in self.outputs
        ]
        if any(isinstance(part, Quantized) for part in parts):  # it may be on the device already
            parts = [part.to(ops.device) for part in parts]
        bias, runs = self._read_bias(reader), [] if self.gated else concatenate_alike(parts)
        if len(runs) > 1:
            self.matrix = ops.pack_parts(runs, bias)
        else:
            weight = runs[0] if runs else precision.convert(concatenate(parts), self.role, ops)
            self.matrix = ops.pack(weight, bias, self.gated)

    def _rows(self, name: str) -> range:
        return (self.rows or {}).get(name, range(self.outputs[name]))

    def _stored(self, name: str, precision: Precision) -> Layout | None:
        """The layout that this shard of a matrix is read in."""
        stored = precision.stored_layout(name + self.suffix)
        if not (stored and self.columns and len(self.columns) < self.inputs):
            return stored
        return (
            Layout(8, GROUP_SIZES[8]) if precision.reordered else stored.cut_at(self.columns.start)
        )

    def _read(self, name: str, reader: TensorReader) -> Tensor | Quantized:
        shape = (self.outputs[name], self.inputs)
        return reader.read_matrix(name + self.suffix, shape, self._rows(name), self.columns)

    def _read_bias(self, reader: TensorReader) -> Tensor | None:
        if not (self.bias and self.adds_bias):
            return None
        biases = {name: reader.read(f"{name}.bias", (n,)) for name, n in self.outputs.items()}
        return torch.cat([cut(bias, self._rows(name)) for name, bias in biases.items()]).float()


@dataclass(eq=False)
class Experts(Declared):
    """Matrices of one shape, of which a token uses some."""

    members: list[Linear]
    share_used: float = 1.0
    stack: Stack = None

    def shapes(self) -> dict[str, Shape]:
        return {name: shape for each in self.members for name, shape in each.shapes().items()}

    def num_bytes(self, precision: Precision) -> int:
        return len(self.members) * self.members[0].num_bytes(precision)

    def load(self, reader: TensorReader, ops: SparseBackend, precision: Precision) -> None:
        for member in self.members:
            member.load(reader, ops, precision)
        self.stack = ops.stack([member.matrix for member in self.members])


@dataclass(eq=False)
class Blocks(Declared):
    """One stored matrix that is really several, for heads or groups of them."""

    whole: Linear
    cut: Callable[[Tensor | Quantized], list[list[Any]]]  # into the members of each stack
    stacks: tuple[Stack, ...] = ()

    def shapes(self) -> dict[str, Shape]:
        return self.whole.shapes()

    def num_bytes(self, precision: Precision) -> int:
        return self.whole.num_bytes(precision)

    def load(self, reader: TensorReader, ops: SparseBackend, precision: Precision) -> None:
        self.stacks = tuple(
            ops.stack([ops.pack(precision.convert(each, self.whole.role, ops)) for each in members])
            for members in self.cut(self.whole.read(reader))
        )


@dataclass(eq=False)
class Table(Declared):
    """A small tensor, kept in float32. With no name it is not stored, but all ones."""

    name: str | None
    shape: Shape
    below: int | None = None  # if it holds indices: their bound
    rows: range | None = None  # of a shard

    def shapes(self) -> dict[str, Shape]:
        return {self.name: self.shape} if self.name else {}

    def num_bytes(self, precision: Precision) -> int:
        rows = len(self.rows) if self.rows else self.shape[0]
        return rows * math.prod(self.shape[1:]) * torch.float32.itemsize

    def load(self, reader: TensorReader, ops: Backend, precision: Precision) -> None:
        stored = (
            reader.read(self.name, self.shape, self.below) if self.name else torch.ones(self.shape)
        )
        stored = cut(stored, self.rows) if self.rows else stored
        self.values: Tensor = stored.to(ops.device, torch.float32, copy=True).contiguous()


class RMSNorm(Table):
    def __init__(self, name: str | None, width: int, epsilon: float) -> None:
        super().__init__(name and f"{name}.weight", (width,))
        self.epsilon = epsilon

    @property
    def norm(self) -> Norm:
        return Norm(self.values, self.epsilon)


Weight = Linear | Experts | Blocks | Table
