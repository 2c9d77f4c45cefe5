"""Backends that keep what passes through chosen matrices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from outrider.ops.cpu.backend import CpuOps
from outrider.ops.cpu.packing import CpuMatrix
from outrider.ops.reference.backend import ReferenceMatrix, ReferenceOps, ReferenceStack
from outrider.ops.reference.formulas import normalize
from outrider.ops.types import Matrix, Norm, Stack


@dataclass
class Seen:
    """An item for each product, with a row for each token."""

    inputs: list[Tensor] = field(default_factory=list)
    # Zeros that were added before the activation, so that their gradients are the product's.
    taps: list[Tensor] = field(default_factory=list)


class InputObserver(CpuOps):
    """The native kernels, for the passes over much text."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.seen: dict[int, Seen] = defaultdict(Seen)  # by a matrix's id
        self._members: dict[int, Sequence[Matrix]] = {}  # by a stack's

    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        stack = super().stack(matrices)
        self._members[id(stack)] = matrices
        return stack

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        if seen := self.seen.get(id(weight)):
            seen.inputs.append(normalize(x, norm).clone())
        return super().linear(x, weight, norm, residual, scale)

    def routed_linear(
        self, x: Tensor, stack: Stack, choices: Tensor | None = None, first: int | None = None
    ) -> Tensor:
        members = cast(Sequence[CpuMatrix], self._members[id(stack)])
        if id(members[0]) in self.seen:
            parts, _ = _route(x, choices, len(members), members[0].native.inputs)
            for index, rows in parts.items():
                self.seen[id(members[index])].inputs.append(rows)
        return super().routed_linear(x, stack, choices, first)


class GradientObserver(ReferenceOps):
    """Slower, but gradients flow through it."""

    def __init__(self, threads: int) -> None:
        super().__init__(torch.device("cpu"), threads)
        self.seen: dict[int, Seen] = defaultdict(Seen)  # by a matrix's id

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        assert isinstance(weight, ReferenceMatrix)
        x = normalize(x, norm)
        if seen := self.seen.get(id(weight)):
            seen.inputs.append(x.detach())
            seen.taps.append(tap := torch.zeros(len(x), weight.stored.shape[0], requires_grad=True))
            weight = replace(weight, bias=tap if weight.bias is None else tap + weight.bias)
        return super().linear(x, weight, None, residual, scale)

    def routed_linear(
        self, x: Tensor, stack: Stack, choices: Tensor | None = None, first: int | None = None
    ) -> Tensor:
        """The definition's masks would each have a gradient as large as all the rows."""
        assert isinstance(stack, ReferenceStack)
        parts, order = _route(x, choices, len(stack.matrices), stack.matrices[0].shape[1])
        y = torch.cat([self.linear(rows, stack.matrices[index]) for index, rows in parts.items()])
        return y.index_select(0, order.argsort()).view(len(x), -1)


def _route(
    x: Tensor, choices: Tensor | None, members: int, width: int
) -> tuple[dict[int, Tensor], Tensor]:
    """The rows that go to each expert, and the order that this puts the choices in."""
    if choices is None:
        choices = torch.arange(members).expand(len(x), -1)
    rows = x.reshape(-1, width)  # one for each token, or for each of its choices
    experts, order = choices.flatten().long().sort(stable=True)
    chosen, counts = experts.unique_consecutive(return_counts=True)
    by_expert = rows.index_select(0, order // (len(order) // len(rows)))
    return dict(zip(chosen.tolist(), by_expert.split(counts.tolist()))), order
