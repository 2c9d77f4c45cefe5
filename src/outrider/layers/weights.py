"""Weights are declared first and loaded later.

A whole model can thus be built from its config for nothing, checked against the checkpoint and
cut into stages before a byte is read.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from outrider.backends.base import Backend, Matrix, Norm
from outrider.backends.quantized import GROUP_SIZES, Quantized
from outrider.backends.sparse import SparseBackend, Stack
from outrider.checkpoint.tensors import Shape, TensorReader

# What a matrix does decides how few bits it can stand. Embeddings and output heads lose more at
# 4 bits than any other; routers and stream mixers steer everything else, and are tiny.
Role = Literal["projection", "expert", "delicate", "exact"]


class Precision(msgspec.Struct, frozen=True):
    dtype_name: str
    quantization: str | None = None  # applied at load
    stored: tuple[str | None, str | None] = (None, None)  # the projections' format, the experts'

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    def bits(self, role: Role) -> int | None:
        if self.quantization is None or role == "exact":
            return None
        return 8 if role == "delicate" else int(self.quantization.removeprefix("int"))

    def bytes_per_weight(self, role: Role) -> float:
        stored = dict(zip(("projection", "expert"), self.stored)).get(role)
        if stored == "fp4":
            return 1 / 2 + 2 / 32
        if bits := self.bits(role):
            return bits / 8 + 2 / GROUP_SIZES[bits]
        return 1 + 4 / 128 if stored else 4 if role == "exact" else self.dtype.itemsize

    def bytes_of(self, weights: "Iterable[Weight]") -> int:
        return sum(weight.num_bytes(self) for weight in weights)

    def bytes_read(self, weights: "Iterable[Weight]") -> int:
        """By a step with one token."""
        return int(sum(weight.num_bytes(self) * weight.share_used for weight in weights))

    def convert(self, weight: Tensor | Quantized, role: Role, ops: Backend) -> Tensor | Quantized:
        """What was stored in few bits stays so, and is quantised anew only if that was asked."""
        bits = self.bits(role)
        if isinstance(weight, Quantized):
            if role != "exact" and (bits is None or weight.bits == 4):
                return weight
            weight = weight.dequantize()
        if bits:
            return ops.quantize(weight, bits)
        return weight.to(torch.float32 if role == "exact" else self.dtype)


class Declared(ABC):
    share_used = 1.0

    @abstractmethod
    def shapes(self) -> dict[str, Shape]: ...

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))


@dataclass(eq=False)
class Linear(Declared):
    """One or more of the checkpoint's matrices, stacked so that one op multiplies by them all."""

    outputs: dict[str, int]  # by name
    inputs: int
    bias: bool = False
    gated: bool = False
    role: Role = "projection"
    suffix: str = ".weight"
    matrix: Matrix = None

    def shapes(self) -> dict[str, Shape]:
        return self._shapes(self.suffix, self.inputs) | (self._shapes(".bias") if self.bias else {})

    def num_bytes(self, precision: Precision) -> int:
        return int(sum(self.outputs.values()) * self.inputs * precision.bytes_per_weight(self.role))

    def read(self, reader: TensorReader) -> Tensor | Quantized:
        shapes = self._shapes(self.suffix, self.inputs)
        return _concatenate([reader.read_matrix(*entry) for entry in shapes.items()])

    def load(self, reader: TensorReader, ops: Backend, precision: Precision) -> None:
        biases = [reader.read(*entry) for entry in self._shapes(".bias").items() if self.bias]
        weight = precision.convert(self.read(reader), self.role, ops)
        self.matrix = ops.pack(weight, torch.cat(biases).float() if biases else None, self.gated)

    def _shapes(self, suffix: str, *rest: int) -> dict[str, Shape]:
        return {name + suffix: (rows, *rest) for name, rows in self.outputs.items()}


def _concatenate(parts: list[Any]) -> Tensor | Quantized:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, Quantized) and part.bits == parts[0].bits for part in parts):
        codes, scales = zip(*((part.codes, part.scales) for part in parts))
        return replace(parts[0], codes=torch.cat(codes), scales=torch.cat(scales))
    return torch.cat([dense(part) for part in parts])


def dense(weight: Tensor | Quantized) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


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

    def shapes(self) -> dict[str, Shape]:
        return {self.name: self.shape} if self.name else {}

    def num_bytes(self, precision: Precision) -> int:
        return math.prod(self.shape) * torch.float32.itemsize

    def load(self, reader: TensorReader, ops: Backend, precision: Precision) -> None:
        stored = (
            reader.read(self.name, self.shape, self.below) if self.name else torch.ones(self.shape)
        )
        self.values: Tensor = stored.to(ops.device, torch.float32, copy=True).contiguous()


class RMSNorm(Table):
    def __init__(self, name: str | None, width: int, epsilon: float) -> None:
        super().__init__(name and f"{name}.weight", (width,))
        self.epsilon = epsilon

    @property
    def norm(self) -> Norm:
        return Norm(self.values, self.epsilon)


Weight = Linear | Experts | Blocks | Table
