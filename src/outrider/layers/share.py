"""What a layer needs in order to run as one of several tensor ranks.

A divided layer keeps some rows of the matrices that lead into it, and the matching columns of the
one that leads out. Each rank then has one term of the layer's result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from outrider.layers.weights import Linear
from outrider.ops.base import Matrix

# Matrices are cut between groups of quantised weights, if they are wide enough for that.
CUTS = (64, 32, 1)

# Computes this rank's term, and adds to it the residual that it is given.
Term = Callable[[Tensor | None], Tensor]


class Heads(NamedTuple):
    """Attention heads, in groups that have something in common, such as their keys."""

    total: int
    groups: int = 1

    def divide_among(self, ranks: int) -> bool:
        """A rank has whole groups, or an equal part of one."""
        return self.total % ranks == 0 and (self.groups % ranks == 0 or ranks % self.groups == 0)


class Share:
    """One rank's part of a model. This one is the whole; parallel/tensor.py has the other."""

    rank, size = 0, 1

    # Declaring

    def of_heads(self, heads: Heads) -> tuple[range, range]:
        """Its heads, and the groups that they are in."""
        each, per_group = heads.total // self.size, heads.total // heads.groups
        own = range(self.rank * each, (self.rank + 1) * each)
        return own, range(own.start // per_group, -(-own.stop // per_group))

    def of_width(self, width: int) -> range:
        unit = next((cut for cut in CUTS if width >= cut * self.size), 1)
        units = -(-width // unit)
        start, stop = (units * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, width))

    def keep_rows(self, weight: Linear, *rows: range) -> None:
        """Of each matrix that `weight` stacks."""
        weight.rows = dict(zip(weight.outputs, rows, strict=True))

    def keep_columns(self, weight: Linear, columns: range) -> None:
        weight.columns, weight.adds_bias = columns, self.rank == 0

    def keep_inner(self, rising: Linear, falling: Linear) -> None:
        """Of a SwiGLU block."""
        inner = self.of_width(falling.inputs)
        self.keep_rows(rising, inner, inner)
        self.keep_columns(falling, inner)

    # The forward pass

    def embed(self, ops: Any, tokens: Tensor, table: Matrix) -> Tensor:
        return ops.embed(tokens, table)

    def total(self, ops: Any, term: Term, residual: Tensor | None = None) -> Tensor:
        """The residual, plus every rank's term."""
        return term(residual)

    def project(self, ops: Any, x: Tensor, weight: Linear, residual: Tensor | None) -> Tensor:
        """The total, where the term is a product."""
        return self.total(ops, lambda onto: ops.linear(x, weight.matrix, residual=onto), residual)

    def average(self, x: Tensor) -> None:
        """Over the ranks, in place. For a host op."""

    # In a large step, a rank may hold only its own tokens' rows from `total` to `all_rows`.

    def own_rows(self, ops: Any, x: Tensor) -> Tensor:
        return x

    def all_rows(self, ops: Any, x: Tensor) -> Tensor:
        return x


WHOLE = Share()


class Divisible(Protocol):
    @property
    def heads(self) -> Heads | None: ...

    def divide(self, share: Share) -> None:
        """Narrows its declared weights and caches, and runs as that share from then on."""


def scaled(items: range, width: int) -> range:
    """The rows or columns of items that have `width` each."""
    return range(items.start * width, items.stop * width)
