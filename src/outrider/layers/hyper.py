"""Residuals of several streams, which each block reads a blend of."""

from dataclasses import dataclass

from torch import Tensor

from outrider.layers.scope import Scope
from outrider.layers.weights import Linear, Split
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, HyperMix


@dataclass
class HyperShape:
    width: int
    streams: int
    iterations: int
    epsilon: float
    norm_epsilon: float


class HyperConnection:
    """One that `only_reads` collapses the streams at the end of the model."""

    def __init__(
        self, scope: Scope, name: str, shape: HyperShape, only_reads: bool = False
    ) -> None:
        n, self._shape = shape.streams, shape
        size, parts = (n, 1) if only_reads else (2 * n + n * n, 3)
        outputs = {f"{scope.prefix}{name}_fn": Split.of(size)}
        self._mixer = scope.add(Linear(outputs, Split.of(n * shape.width), role="exact", suffix=""))
        self._norm = scope.norm(None, n * shape.width, shape.norm_epsilon)
        self._base = scope.table(f"{name}_base", size)
        self._scale = scope.table(f"{name}_scale", parts)

    def read(self, ops: Ops, streams: Tensor) -> tuple[Tensor, HyperMix]:
        logits, n = self._mixer(ops, streams, self._norm), self._shape.streams
        mix = HyperMix(logits, self._base.values, self._scale.values, self._shape.epsilon)
        return ops.combine(streams, n, ops.hyper_gates(mix, n)), mix

    def write(self, ops: Ops, streams: Tensor, update: Tensor, mix: HyperMix) -> Tensor:
        return ops.hyper_merge(streams, update, mix, self._shape.iterations)


class GatedResidual:
    """Qwen's: each channel of each stream has a gate, and streams are never mixed."""

    def __init__(
        self, scope: Scope, width: int, streams: int, rank: int, epsilon: float, writes: bool = True
    ) -> None:
        self._streams, whole = streams, streams * width
        self._norm = scope.norm("hc_norm", whole, epsilon)
        self._down = scope.linear(whole, "sensitive", input_mix_weight_down=rank)
        sigmoid = Activation("sigmoid", gated=False)
        self._up = scope.linear(rank, "sensitive", input_mix_weight_up=whole, activation=sigmoid)
        self._inject = scope.linear(whole, "exact", block_inject_weight=streams) if writes else None

    def read(self, ops: Ops, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The blend, and the normed streams that `write` needs."""
        normed = self._norm.in_groups(ops, streams, self._streams)
        gates = self._up(ops, ops.activate(self._down(ops, normed), "silu", 1 / self._streams))
        return ops.combine(ops.multiply(normed, gates), self._streams), normed

    def write(self, ops: Ops, streams: Tensor, update: Tensor, normed: Tensor) -> Tensor:
        assert self._inject
        gains = ops.activate(self._inject(ops, normed), "sigmoid", 1 / self._streams, outer=2)
        return ops.multiply(ops.repeat(update, self._streams), gains, addend=streams)
