"""Weights are declared first and loaded later.

A whole model can thus be built from its config for nothing, checked against the checkpoint and
cut into stages before a byte is read.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from outrider.distributed.group import Group
from outrider.layers.precision import Precision, Role
from outrider.loading.pager import ExpertPager
from outrider.loading.tensors import TensorReader
from outrider.loading.views import Shape
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, Convolution, HeadPart, Matrix, Norm, Stack
from outrider.quant.layouts import GROUP_SIZES, Layout
from outrider.quant.panels import FLOAT_GROUP, LANES
from outrider.quant.stored import Stored, alike, concatenate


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
    holds_integers = False
    stays_on_disk = False  # on any backend: a step reads a few of its rows there
    is_on_host = False  # the CPU kernels multiply it, though its stage is on a card

    @abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """Of the checkpoint's tensors that it is made from, whole."""

    @abstractmethod
    def num_bytes(self, precision: Precision) -> int:
        """Of this rank's shard, once loaded."""

    def packed_bytes(self, precision: Precision) -> int:
        return self.num_bytes(precision)

    @abstractmethod
    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None: ...

    def matrices(
        self, reader: TensorReader, ops: Ops, precision: Precision
    ) -> Iterator[tuple[str, Stored]]:
        """Those of its tensors that are multiplied, as a packed model holds them."""
        return iter(())

    def stays_mapped(self, precision: Precision) -> bool:
        """Whether the CPU kernels multiply this shard where a packed model has it."""
        return False

    def is_paged(self, precision: Precision) -> bool:
        """Whether the CPU kernels read it from its file only when a step needs it."""
        return False

    def projections(self) -> list[str]:
        """The tensors that quantisers take on. One expert stands for its layer's."""
        return []

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))


@dataclass(eq=False)
class Linear(Weight):
    """One or more of the checkpoint's matrices, stacked so that one op multiplies by them all.
    Those that a file stores in different formats keep them, and take an op each."""

    outputs: dict[str, Split]  # by name
    inputs: Split
    bias: bool = False
    activation: Activation | None = None
    role: Role = "projection"
    scale: float = 1.0  # on the result
    ranks: Group | None = None  # that divide its inputs, so that each has one term of the result
    suffix: str = ".weight"
    pieces: list[Matrix] = field(init=False, repr=False)

    @property
    def matrix(self) -> Matrix:
        [only] = self.pieces
        return only

    def __call__(
        self, ops: Ops, x: Tensor, norm: "RMSNorm | None" = None, residual: Tensor | None = None
    ) -> Tensor:
        residual, before = residual if self._is_first else None, norm.norm if norm else None
        if len(self.pieces) == 1:
            y = ops.linear(x, self.matrix, before, residual, self.scale)
        else:
            y = self.merge(ops, [ops.linear(x, piece, before) for piece in self.pieces])
            y = y if self.scale == 1 else ops.scale(y, self.scale)
            y = y if residual is None else ops.add(y, residual)
        if self.ranks:
            ops.host(self.ranks.all_reduce, y)
        return y

    def merge(self, ops: Ops, products: list[Tensor]) -> Tensor:
        """Of its pieces."""
        if len(products) == 1:
            return products[0]
        return (
            ops.multiply(*products) if self._is_gated else ops.join(*((y, None) for y in products))
        )

    def shapes(self) -> dict[str, Shape]:
        rows = {name: each.total for name, each in self.outputs.items()}
        shapes = {name + self.suffix: (n, self.inputs.total) for name, n in rows.items()}
        return shapes | {f"{name}.bias": (n,) for name, n in rows.items() if self.bias}

    def projections(self) -> list[str]:
        is_projection = self.role in ("projection", "expert")
        return [name + self.suffix for name in self.outputs if is_projection]

    def num_bytes(self, precision: Precision) -> int:
        total = 0
        for name, rows in self.outputs.items():
            layout = precision.layout(self._stored(name, precision), self.role)
            total += len(rows.own) * precision.row_bytes(layout, self.role, self.inputs.own)
        return total

    def read(self, reader: TensorReader) -> Stored:
        parts = [self._read(name, reader) for name in self.outputs]
        return parts[0] if len(parts) == 1 else concatenate(parts)

    def matrices(
        self, reader: TensorReader, ops: Ops, precision: Precision
    ) -> Iterator[tuple[str, Stored]]:
        for name in self.outputs:
            stored, nearest = self._read(name, reader), self._stored(name, precision)
            yield name + self.suffix, precision.convert(stored, self.role, ops, nearest)

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        runs: list[list[Stored]] = []
        for _, part in self.matrices(reader, ops, precision):
            if not (runs and alike(runs[-1][0], part)):
                runs.append([])
            runs[-1].append(part)
        bias, sizes = self._read_bias(reader), [sum(x.shape[0] for x in run) for run in runs]
        biases = [None] * len(runs) if bias is None else bias.split(sizes)
        activations = [self.activation] * len(runs)
        if self.activation and self.activation.gated and len(runs) > 1:
            activations = [Activation(name, False, limit) for name, limit in self.activation.curves]
        self.pieces = [ops.pack_parts(*each) for each in zip(runs, biases, activations)]

    def stays_mapped(self, precision: Precision) -> bool:
        for name, rows in self.outputs.items():
            stored = precision.stored_layout(name + self.suffix)
            if not precision.is_as_packed(stored, self.role) or rows.own.start % LANES:
                return False
            if self._stored(name, precision) != stored or (
                not stored and self.inputs.own.start % FLOAT_GROUP
            ):
                return False
        return True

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

    def _read(self, name: str, reader: TensorReader) -> Stored:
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

    count: int
    declare: Callable[[int], Linear]  # the member of that number
    fraction_used: float = 1.0
    pager: ExpertPager | None = None  # if they are routed
    own: range | None = None  # the members that this rank has, if not all
    stacks: list[Stack] = field(init=False, repr=False)
    ops: Ops = field(init=False, repr=False)  # that it was loaded with

    @cached_property
    def members(self) -> list[Linear]:
        """A model may have 100,000. Sizing it, or running another stage, takes only the first."""
        return [self._first, *map(self.declare, range(1, self.count))]

    @cached_property
    def _first(self) -> Linear:
        return self.declare(0)

    def __call__(self, ops: Ops, x: Tensor, choices: Tensor | None = None) -> Tensor:
        first = None if self.own is None else self.own.start
        products = [ops.routed_linear(x, stack, choices, first) for stack in self.stacks]
        return self._first.merge(ops, products)

    @property
    def held(self) -> range:
        return self.own or range(self.count)

    def shapes(self) -> dict[str, Shape]:
        return {name: shape for each in self.members for name, shape in each.shapes().items()}

    def projections(self) -> list[str]:
        return self._first.projections()

    def num_bytes(self, precision: Precision) -> int:
        return len(self.held) * self._first.num_bytes(precision)

    @property
    def num_parameters(self) -> int:
        return self.count * self._first.num_parameters

    def matrices(
        self, reader: TensorReader, ops: Ops, precision: Precision
    ) -> Iterator[tuple[str, Stored]]:
        for member in self.members:
            yield from member.matrices(reader, ops, precision)

    def stays_mapped(self, precision: Precision) -> bool:
        return self._first.stays_mapped(precision)

    def is_paged(self, precision: Precision) -> bool:
        return bool(self.pager) and self.stays_mapped(precision)

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        pager = self.pager if ops.maps_panels and self.is_paged(precision) else None
        if pager:
            pager.is_short = reader.files.is_short
        self.ops, members = ops, [self.members[number] for number in self.held]
        for number, member in zip(self.held, members):
            if pager:
                pager.add(number, reader.defer(member.shapes()))
            member.load(reader, ops, precision)
        if len({len(member.pieces) for member in members}) > 1:
            raise ValueError(f"{min(self.shapes())} is stored unlike its layer's other experts")
        self.stacks = [ops.stack(each) for each in zip(*(x.pieces for x in members))]


@dataclass(eq=False)
class Stacked(Weight):
    """One stored matrix that is really several, for heads or groups of them."""

    whole: Linear
    unstack: Callable[[Stored], Sequence[Sequence[Stored]]]
    stacks: tuple[Stack, ...] = ()

    def shapes(self) -> dict[str, Shape]:
        return self.whole.shapes()

    def projections(self) -> list[str]:
        return self.whole.projections()

    def num_bytes(self, precision: Precision) -> int:
        return self.whole.num_bytes(replace(precision, packed_as=None))

    def matrices(
        self, reader: TensorReader, ops: Ops, precision: Precision
    ) -> Iterator[tuple[str, Stored]]:
        """Not yet converted, since its members' groups may run across the stored rows."""
        [name] = self.shapes()
        yield name, self.whole.read(reader)

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        precision = replace(precision, packed_as=None)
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

    def __post_init__(self) -> None:
        self.holds_integers = bool(self.below)

    def shapes(self) -> dict[str, Shape]:
        return {self.name: (self.rows.total, *self.row_shape)} if self.name else {}

    def num_bytes(self, precision: Precision) -> int:
        return len(self.rows.own) * math.prod(self.row_shape) * torch.float32.itemsize

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        shape, own = (self.rows.total, *self.row_shape), self.rows.own
        stored = reader.read(self.name, shape, self.below) if self.name else torch.ones(shape)
        shard = stored[own.start : own.stop]
        self.values = shard.to(ops.device, torch.float32, copy=True).contiguous()


class Constant(Table):
    """Values that follow from the config."""

    def __init__(self, values: list[float]) -> None:
        super().__init__(None, Split.of(len(values)))
        self._given = values

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        self.values = torch.tensor(self._given, dtype=torch.float32, device=ops.device)


class Scalar(Table):
    """On the host, as the argument of an op."""

    def __init__(self, name: str) -> None:
        super().__init__(name, Split.of(1))

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        super().load(reader, ops, precision)
        self.value = float(self.values)


class RMSNorm(Table):
    def __init__(self, name: str | None, width: Split, epsilon: float) -> None:
        super().__init__(name and f"{name}.weight", width)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.norm)

    @property
    def norm(self) -> Norm:
        return Norm(self.values, self.epsilon)

    def in_groups(self, ops: Ops, x: Tensor, groups: int) -> Tensor:
        """Each is normed alone, and has its own part of the weight."""
        size = len(self.values) // groups
        parts = (slice(first, first + size) for first in range(0, len(self.values), size))
        return ops.join_parts(
            *(HeadPart(x, each, Norm(self.values[each], self.epsilon)) for each in parts)
        )


@dataclass(eq=False)
class Taps(Weight):
    """The weights of one or more short convolutions, with their channels side by side."""

    channels: dict[str, Split]  # by name
    size: int
    bias: bool = False
    dilation: int = 1
    convolution: Convolution = field(init=False, repr=False)

    @property
    def width(self) -> int:
        return sum(len(each.own) for each in self.channels.values())

    @property
    def reach(self) -> int:
        """How many earlier rows it reads."""
        return (self.size - 1) * self.dilation

    def shapes(self) -> dict[str, Shape]:
        totals = {name: each.total for name, each in self.channels.items()}
        shapes: dict[str, Shape] = {f"{name}.weight": (n, self.size) for name, n in totals.items()}
        return shapes | {f"{name}.bias": (n,) for name, n in totals.items() if self.bias}

    def num_bytes(self, precision: Precision) -> int:
        return self.width * (self.size + self.bias) * torch.float32.itemsize

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        def read(kind: str, *shape: int) -> Tensor:
            parts = [
                reader.read(f"{name}.{kind}", (total, *shape))[own.start : own.stop].float()
                for name, (total, own) in self.channels.items()
            ]
            return torch.cat(parts).to(ops.device)

        bias = read("bias") if self.bias else None
        taps = read("weight", self.size).T.contiguous()
        self.convolution = Convolution(taps, bias, self.dilation)


def total_bytes(weights: Iterable[Weight], precision: Precision) -> int:
    return sum(weight.num_bytes(precision) for weight in weights)


def bytes_read(weights: Iterable[Weight], precision: Precision) -> int:
    """By a step with one token."""
    return int(sum(weight.num_bytes(precision) * weight.fraction_used for weight in weights))


def routed(weights: Iterable[Weight]) -> list[Experts]:
    return [each for each in weights if isinstance(each, Experts) and each.pager]
