"""The feed-forward block."""

from torch import Tensor

from outrider.core.batch import Batch
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm
from outrider.ops.interface import Ops
from outrider.ops.types import SWIGLU, Activation


class MLP:
    def __init__(
        self,
        scope: Scope,
        width: int,
        inner_width: int,
        bias: bool = False,
        activation: Activation = SWIGLU,
        output_scale: float = 1.0,
    ) -> None:
        inner = scope.split_width(inner_width)
        rows = dict.fromkeys(("gate_proj", "up_proj") if activation.gated else ("up_proj",), inner)
        self._up = scope.add(scope.matrix(width, {**rows}, bias=bias, activation=activation))
        self._down = scope.linear(inner, down_proj=width, bias=bias, scale=output_scale)

    def __call__(
        self, ops: Ops, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch
    ) -> Tensor:
        return self._down(ops, self._up(ops, x, norm), residual=residual)
