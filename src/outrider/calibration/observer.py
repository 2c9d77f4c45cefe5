"""A backend that keeps what passes through chosen matrices."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from outrider.ops.reference.backend import ReferenceMatrix, ReferenceOps, ReferenceStack
from outrider.ops.reference.formulas import normalize
from outrider.ops.types import Matrix, Norm, Stack


@dataclass
class Seen:
    """An item for each product, with a row for each token."""

    inputs: list[Tensor] = field(default_factory=list)
    # Zeros that were added before the activation, so that their gradients are the product's.
    taps: list[Tensor] = field(default_factory=list)


class Observer(ReferenceOps):
    def __init__(self, threads: int) -> None:
        super().__init__(torch.device("cpu"), threads)
        self._watched: dict[int, Seen] = {}

    def watch(self, matrix: Matrix) -> Seen:
        return self._watched.setdefault(id(matrix), Seen())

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
        if seen := self._watched.get(id(weight)):
            seen.inputs.append(x.detach())
            if torch.is_grad_enabled():
                seen.taps.append(tap := torch.zeros(len(x), weight.stored.shape[0]))
                tap.requires_grad_()
                weight = replace(weight, bias=tap if weight.bias is None else tap + weight.bias)
        return super().linear(x, weight, None, residual, scale)

    def routed_linear(self, x: Tensor, stack: Stack, choices: Tensor | None = None) -> Tensor:
        """Sorts the rows by expert. The definition's masks would each have a gradient as large as
        all the rows."""
        assert isinstance(stack, ReferenceStack)
        if choices is None:
            return super().routed_linear(x, stack)
        width = stack.matrices[0].shape[1]
        rows = x.unflatten(1, (-1, width)).expand(*choices.shape, width).flatten(0, 1)
        experts, order = choices.flatten().long().sort(stable=True)
        chosen, counts = experts.unique_consecutive(return_counts=True)
        parts = rows.index_select(0, order).split(counts.tolist())
        y = torch.cat([self.linear(part, stack.matrices[i]) for i, part in zip(chosen, parts)])
        return y.index_select(0, order.argsort()).view(len(x), -1)
