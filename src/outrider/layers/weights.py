"""Weights are declared first and loaded later.

A whole model can thus be built from its config for nothing, checked against the checkpoint and
cut into stages before a byte is read.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.distributed.group import Group
from outrider.layers.precision import Precision, Role
from outrider.loading.tensors import TensorReader
from outrider.loading.views import Shape
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, Matrix, Norm, Stack
from outrider.quant.quantized import (
    GROUP_SIZES,
    Layout,
    Quantized,
    common_layout,
    concatenate,
    concatenate_alike,
)


class Split(NamedTuple):
    """A dimension that tensor ranks divide, and the part that this rank has."""

    total: int
    own: range

    @classmethod
    def of(cls, size: "int | Split") -> "Split":
        return size if isinstance(size, Split) else cls(size, range(size))

    def times(self, width: int) -> "Split":
        """The rows or columns of items that have `width` each."""
        return Split(self.total * width, range(self.own.start * width, self.own.stop * width))


class Weight(ABC):
    fraction_used = 1.0  # by one token

    @abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """Of the checkpoint's tensors that it is made from, whole."""

    @abstractmethod
    def num_bytes(self, precision: Precision) -> int:
        """Of this rank's shard, once loaded."""

    @abstractmethod
    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None: ...

    def projections(self) -> list[str]:
        """The tensors that quantisers take on. One expert stands for its layer's."""
        return []

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))


@dataclass(eq=False)
class Linear(Weight):
    """One or more of the checkpoint's matrices, stacked so that one op multiplies by them all."""

    outputs: dict[str, Split]  # by name
    inputs: Split
    bias: bool = False
    activation: Activation | None = None
    role: Role = "projection"
    scale: float = 1.0  # on the result
    ranks: Group | None = None  # that divide its inputs, so that each has one term of the result
    suffix: str = ".weight"
    matrix: Matrix = field(init=False, repr=False)

    def __call__(
        self, ops: Ops, x: Tensor, norm: "RMSNorm | None" = None, residual: Tensor | None = None
    ) -> Tensor:
        residual = residual if self._is_first else None
        y = ops.linear(x, self.matrix, norm.norm if norm else None, residual, self.scale)
        if self.ranks:
            ops.host(self.ranks.all_reduce, y)
        return y

    def shapes(self) -> dict[str, Shape]:
        rows = {name: each.total for name, each in self.outputs.items()}
        shapes = {name + self.suffix: (n, self.inputs.total) for name, n in rows.items()}
        return shapes | {f"{name}.bias": (n,) for name, n in rows.items() if self.bias}

    def projections(self) -> list[str]:
        is_projection = self.role in ("projection", "expert")
        return [name + self.suffix for name in self.outputs if is_projection]

    def num_bytes(self, precision: Precision) -> int:
        layouts = [
            precision.layout(self._stored(name, precision), self.role) for name in self.outputs
        ]
        if self._is_gated or None in layouts:
            layouts = [common_layout(layouts)] * len(layouts)
        per_input = sum(
            len(rows.own) * precision.bytes_per_weight(layout, self.role)
            for rows, layout in zip(self.outputs.values(), layouts)
        )
        return int(per_input * len(self.inputs.own))

    def read(self, reader: TensorReader) -> Tensor | Quantized:
        return concatenate([self._read(name, reader) for name in self.outputs])

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        parts = [
            precision.convert(
                self._read(name, reader), self.role, ops, self._stored(name, precision)
            )
            for name in self.outputs
        ]
        if any(isinstance(part, Quantized) for part in parts):  # it may be on the device already
            parts = [part.to(ops.device) for part in parts]
        bias, runs = self._read_bias(reader), [] if self._is_gated else concatenate_alike(parts)
        if len(runs) > 1:
            self.matrix = ops.pack_parts(runs, bias)
        else:
            weight = runs[0] if runs else precision.convert(concatenate(parts), self.role, ops)
            self.matrix = ops.pack(weight, bias, self.activation)

    @property
    def _is_gated(self) -> bool:
        return bool(self.activation and self.activation.gated)

    @property
    def _is_first(self) -> bool:
        """Whether it adds the bias and the residual, which must count once."""
        return self.ranks is None or self.ranks.rank == 0

    def _stored(self, name: str, precision: Precision) -> Layout | None:
        """The layout that this shard of a matrix is read in."""
        stored, (total, columns) = precision.stored_layout(name + self.suffix), self.inputs
        if not stored or len(columns) == total:
            return stored
        return Layout(8, GROUP_SIZES[8]) if precision.reordered else stored.cut_at(columns.start)

    def _read(self, name: str, reader: TensorReader) -> Tensor | Quantized:
        rows, columns = self.outputs[name], self.inputs
        shape = (rows.total, columns.total)
        return reader.read_matrix(name + self.suffix, shape, rows.own, columns.own)

    def _read_bias(self, reader: TensorReader) -> Tensor | None:
        if not (self.bias and self._is_first):
            return None
        parts = self.outputs.items()
        return torch.cat(
            [reader.read(f"{name}.bias", (n,))[own] for name, (n, own) in parts]
        ).float()


@dataclass(eq=False)
class Experts(Weight):
    """Matrices of one shape, of which a token uses some."""

    members: list[Linear]
    fraction_used: float = 1.0
    stack: Stack = field(init=False, repr=False)

    def shapes(self) -> dict[str, Shape]:
        return {name: shape for each in self.members for name, shape in each.shapes().items()}

    def projections(self) -> list[str]:
        return self.members[0].projections()

    def num_bytes(self, precision: Precision) -> int:
        return len(self.members) * self.members[0].num_bytes(precision)

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        for member in self.members:
            member.load(reader, ops, precision)
        self.stack = ops.stack([member.matrix for member in self.members])


@dataclass(eq=False)
class Stacked(Weight):
    """One stored matrix that is really several, for heads or groups of them."""

    whole: Linear
    unstack: Callable[[Tensor | Quantized], Sequence[Sequence[Tensor | Quantized]]]
    stacks: tuple[Stack, ...] = ()

    def shapes(self) -> dict[str, Shape]:
        return self.whole.shapes()

    def projections(self) -> list[str]:
        return self.whole.projections()

    def num_bytes(self, precision: Precision) -> int:
        return self.whole.num_bytes(precision)

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        self.stacks = tuple(
            ops.stack([ops.pack(precision.convert(each, self.whole.role, ops)) for each in members])
            for members in self.unstack(self.whole.read(reader))
        )


@dataclass(eq=False)
class Table(Weight):
    """A small tensor, kept in float32. With no name it is not stored, but all ones."""

    name: str | None
    rows: Split
    row_shape: Shape = ()
    below: int | None = None  # if it holds indices: their bound
    values: Tensor = field(init=False, repr=False)

    def shapes(self) -> dict[str, Shape]:
        return {self.name: (self.rows.total, *self.row_shape)} if self.name else {}

    def num_bytes(self, precision: Precision) -> int:
        return len(self.rows.own) * math.prod(self.row_shape) * torch.float32.itemsize

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        shape, own = (self.rows.total, *self.row_shape), self.rows.own
        stored = reader.read(self.name, shape, self.below) if self.name else torch.ones(shape)
        shard = stored[own.start : own.stop]
        self.values = shard.to(ops.device, torch.float32, copy=True).contiguous()


class RMSNorm(Table):
    def __init__(self, name: str | None, width: Split, epsilon: float) -> None:
        super().__init__(name and f"{name}.weight", width)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.norm)

    @property
    def norm(self) -> Norm:
        return Norm(self.values, self.epsilon)


def total_bytes(weights: Iterable[Weight], precision: Precision) -> int:
    return sum(weight.num_bytes(precision) for weight in weights)


def bytes_read(weights: Iterable[Weight], precision: Precision) -> int:
    """By a step with one token."""
    return int(sum(weight.num_bytes(precision) * weight.fraction_used for weight in weights))
