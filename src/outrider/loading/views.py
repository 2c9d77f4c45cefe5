"""A declared tensor as a lazy view of a stored one.

A view holds no data. Reading some rows through it reads only what they need of the stored tensor,
and quantised weights stay quantised wherever their groups survive.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import msgspec
import torch
from torch import Tensor

from outrider.quant.stored import Stored, dense

Shape = tuple[int, ...]
Read = Callable[[Sequence[range]], Stored]  # takes a range for each dimension


class Change(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """One step from a source towards the declared tensor."""

    @property
    def keeps_codes(self) -> bool:
        return True

    def source_shape(self, shape: Shape) -> Shape:
        return shape

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Stored:
        raise NotImplementedError


class SomeRows(Change, frozen=True):
    first: int
    total: int

    def source_shape(self, shape: Shape) -> Shape:
        return self.total, *shape[1:]

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Stored:
        rows, *rest = ranges
        return source([range(self.first + rows.start, self.first + rows.stop), *rest])


class RowsOfGroups(Change, frozen=True):
    """The source has `total` rows for each of some groups, such as heads."""

    groups: int
    first: int
    total: int

    def source_shape(self, shape: Shape) -> Shape:
        return self.groups * self.total, *shape[1:]

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Stored:
        (rows, *rest), size = ranges, shape[0] // self.groups
        whole = range(rows.start // size * self.total, -(-rows.stop // size) * self.total)
        wanted = torch.arange(rows.start, rows.stop)
        places = wanted // size * self.total + self.first + wanted % size
        return source([whole, *rest])[places - whole.start]


class SomeColumns(Change, frozen=True):
    first: int
    total: int

    def source_shape(self, shape: Shape) -> Shape:
        return shape[0], self.total

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Stored:
        rows, columns = ranges
        return source([rows, range(self.first + columns.start, self.first + columns.stop)])


class Deinterleaved(Change, frozen=True):
    """RoPE pairs each head's two halves. The source has the two rows of each pair side by side."""

    heads: int

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Stored:
        (rows, *rest), size = ranges, shape[0] // self.heads
        whole = range(rows.start // size * size, -(-rows.stop // size) * size)
        order = torch.arange(len(whole)).view(-1, size // 2, 2).mT.flatten()
        return source([whole, *rest])[order[rows.start - whole.start : rows.stop - whole.start]]


class Transposed(Change, frozen=True):
    @property
    def keeps_codes(self) -> bool:
        return False

    def source_shape(self, shape: Shape) -> Shape:
        return shape[::-1]

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Tensor:
        return dense(source(ranges[::-1])).transpose(0, -1)


class Offset(Change, frozen=True):
    amount: float

    @property
    def keeps_codes(self) -> bool:
        return False

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Tensor:
        return dense(source(ranges)).float() + self.amount  # 16 bits would lose a small weight


class Scaled(Change, frozen=True):
    factor: float

    @property
    def keeps_codes(self) -> bool:
        return False

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Tensor:
        return dense(source(ranges)).float() * self.factor


class Mapped(Change, frozen=True):
    function: Literal["exp", "neg"]

    @property
    def keeps_codes(self) -> bool:
        return False

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Tensor:
        # In float64, so that all machines round to the same floats.
        return getattr(dense(source(ranges)).double(), self.function)().float()


AnyChange = (
    SomeRows | RowsOfGroups | SomeColumns | Deinterleaved | Transposed | Offset | Scaled | Mapped
)


class View(msgspec.Struct, frozen=True, array_like=True):
    source: str
    item: tuple[int, int] | None = None  # if the source is a stack: which one, of how many
    changes: tuple[AnyChange, ...] = ()

    def then(self, change: AnyChange) -> "View":
        return View(self.source, self.item, (*self.changes, change))

    def source_shape(self, shape: Shape) -> Shape:
        for change in reversed(self.changes):
            shape = change.source_shape(shape)
        return shape

    def read(self, source: Read, shape: Shape, ranges: Sequence[range]) -> Stored:
        if not self.changes:
            return source(ranges)
        earlier, last = View(self.source, self.item, self.changes[:-1]), self.changes[-1]
        inner = last.source_shape(shape)
        return last.read(lambda wanted: earlier.read(source, inner, wanted), shape, ranges)
