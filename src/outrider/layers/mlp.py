"""The SwiGLU feed-forward block."""

from torch import Tensor

from outrider.core.batch import Batch
from outrider.layers.scope import Scope
from outrider.layers.share import WHOLE, Share
from outrider.layers.weights import RMSNorm
from outrider.ops.base import Backend


class GatedMLP:
    heads, _share = None, WHOLE

    def __init__(self, scope: Scope, width: int, inner: int, bias: bool = False) -> None:
        self.gate_up = scope.linear(width, gate_proj=inner, up_proj=inner, gated=True, bias=bias)
        self.down = scope.linear(inner, down_proj=width, bias=bias)
        scope.divisible.append(self)

    def divide(self, share: Share) -> None:
        self._share = share
        share.keep_inner(self.gate_up, self.down)

    def __call__(self, ops: Backend, x: Tensor, norm: RMSNorm, batch: Batch) -> Tensor:
        """x + mlp(norm(x))"""
        inner = ops.linear(self._share.all_rows(ops, x), self.gate_up.matrix, norm.norm)
        return self._share.project(ops, inner, self.down, residual=x)
