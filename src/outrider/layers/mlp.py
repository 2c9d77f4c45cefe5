"""The gated feed-forward block."""

from torch import Tensor

from outrider.core.batch import Batch
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm
from outrider.ops.interface import Ops
from outrider.ops.types import SWIGLU, Activation


class GatedMLP:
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
        self._gate_up = scope.linear(
            width, gate_proj=inner, up_proj=inner, bias=bias, activation=activation
        )
        self._down = scope.linear(inner, down_proj=width, bias=bias, scale=output_scale)

    def __call__(self, ops: Ops, x: Tensor, norm: RMSNorm, batch: Batch) -> Tensor:
        """x + mlp(norm(x))"""
        return self._down(ops, self._gate_up(ops, x, norm), residual=x)
