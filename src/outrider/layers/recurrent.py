"""Layers that keep a fixed state in place of keys and values: Gated DeltaNet, KDA and Mamba-2."""

from dataclasses import dataclass

from torch import Tensor

from outrider.cache.ring import History
from outrider.cache.state import State
from outrider.core.batch import Batch, Intermediates
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm, Split
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, Function, HeadPart, Recurrence


@dataclass(frozen=True)
class RecurrentShape:
    width: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    epsilon: float
    # Head j has key head j % key_heads, not j // (heads / key_heads). GGUF files are so, and
    # undoing it would cut through the blocks of the output matrix.
    tiled: bool = False


class Recurrent:
    """Projects queries, keys and values, and runs the recurrence. Tensor ranks divide the heads."""

    def __init__(
        self,
        scope: Scope,
        shape: RecurrentShape,
        *,
        decays: int = 1,
        floor: float | None = None,
        is_mamba: bool = False,
        bias: bool = False,
        conv_bias: bool = False,
    ) -> None:
        self.heads, key_heads = scope.split_heads(shape.heads, shape.key_heads)
        run = shape.heads // shape.key_heads
        if shape.tiled:  # a rank's heads may have any key head
            key_heads, run = Split.of(shape.key_heads), 1
        first = self.heads.own.start - key_heads.own.start * run
        self._sizes = (len(key_heads.own), shape.key_size, shape.value_size, first, run)
        keys, self.values = key_heads.times(shape.key_size), self.heads.times(shape.value_size)
        self._qkv = scope.linear(
            shape.width, q_proj=keys, k_proj=keys, v_proj=self.values, bias=bias
        )
        self._taps = scope.taps(
            shape.taps, q_conv1d=keys, k_conv1d=keys, v_conv1d=self.values, bias=conv_bias
        )
        self._rates, self._floor = scope.table("decay_rate.weight", self.heads), floor
        self._bias = scope.table("dt_bias", self.heads.times(decays))
        self._skip = scope.table("D", self.heads) if is_mamba else None
        own = len(self.heads.own)
        gates = own * (decays if is_mamba else decays + 1)
        self._history = scope.cache(History(self._taps.width + gates, self._taps.reach))
        self._state = scope.cache(State(own, shape.key_size, shape.value_size))

    def __call__(
        self, ops: Ops, x: Tensor, norm: RMSNorm | None, gates: list[Tensor], batch: Batch
    ) -> Tensor:
        """`gates` are the inputs of the decays, and then those of the delta rule's betas."""
        skip = self._skip.values if self._skip else None
        rule = Recurrence(*self._sizes, self._rates.values, self._bias.values, self._floor, skip)
        fixed = (self._history.storage, self._taps.convolution, rule, self._state.storage)
        rows = ops.join(*((each, None) for each in (self._qkv(ops, x, norm), *gates)))
        return self._history.run(ops, rows, batch, lambda own, part: ops.recur(own, *fixed, part))


class GatedDeltaNet:
    """Qwen's: one decay for each head."""

    def __init__(self, scope: Scope, shape: RecurrentShape, gate: Function) -> None:
        self._recur = Recurrent(scope, shape)
        heads, values, width = self._recur.heads, self._recur.values, shape.width
        self._gates = scope.linear(width, "sensitive", in_proj_a=heads, in_proj_b=heads)
        self._gate = scope.linear(width, in_proj_z=values, activation=Activation(gate, gated=False))
        self._norm = scope.norm("norm", shape.value_size, shape.epsilon)
        self._output = scope.linear(values, out_proj=width)

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
        carried: Intermediates,
    ) -> Tensor:
        y = self._recur(ops, x, norm, [self._gates(ops, x, norm)], batch)
        y = ops.join_heads(batch, len(self._recur.heads.own), HeadPart(y, norm=self._norm.norm))
        return self._output(ops, ops.multiply(y, self._gate(ops, x, norm)), residual=residual)


class KimiDeltaAttention:
    """KDA: a decay for each key channel. That has a low rank, as the output's gate may."""

    def __init__(
        self, scope: Scope, shape: RecurrentShape, floor: float | None, full_gate: bool = False
    ) -> None:
        self._recur = Recurrent(scope, shape, decays=shape.key_size, floor=floor)
        heads, values, width = self._recur.heads, self._recur.values, shape.width
        rank, sigmoid = shape.key_size, Activation("sigmoid", gated=False)
        self._decay_down = scope.linear(width, "sensitive", f_a_proj=rank)
        self._decay = scope.linear(rank, "sensitive", f_b_proj=heads.times(shape.key_size))
        self._beta = scope.linear(width, "sensitive", b_proj=heads)
        if full_gate:
            self._gate = [scope.linear(width, g_proj=values, activation=sigmoid)]
        else:
            self._gate = [
                scope.linear(width, "sensitive", g_a_proj=rank),
                scope.linear(rank, "sensitive", g_b_proj=values, activation=sigmoid),
            ]
        self._norm = scope.norm("o_norm", shape.value_size, shape.epsilon)
        self._output = scope.linear(values, o_proj=width)

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
        carried: Intermediates,
    ) -> Tensor:
        gates = [self._decay(ops, self._decay_down(ops, x, norm)), self._beta(ops, x, norm)]
        y = self._recur(ops, x, norm, gates, batch)
        y = ops.join_heads(batch, len(self._recur.heads.own), HeadPart(y, norm=self._norm.norm))
        gate = self._gate[0](ops, x, norm)
        for up in self._gate[1:]:
            gate = up(ops, gate)
        return self._output(ops, ops.multiply(y, gate), residual=residual)


class Mamba2:
    """Its B, C and x are the key, the query and the value, and its groups the key heads."""

    def __init__(self, scope: Scope, shape: RecurrentShape, bias: bool, conv_bias: bool) -> None:
        groups, _ = scope.split_heads(shape.key_heads)  # each is normed as one, so by one rank
        self._groups = len(groups.own)
        self._recur = Recurrent(scope, shape, is_mamba=True, bias=bias, conv_bias=conv_bias)
        values, width, silu = self._recur.values, shape.width, Activation(gated=False)
        self._steps = scope.linear(width, "sensitive", dt_proj=self._recur.heads, bias=bias)
        self._gate = scope.linear(width, z_proj=values, bias=bias, activation=silu)
        self._norm = scope.norm("norm", values, shape.epsilon)
        self._output = scope.linear(values, out_proj=width, bias=bias)

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
        carried: Intermediates,
    ) -> Tensor:
        y = self._recur(ops, x, norm, [self._steps(ops, x, norm)], batch)
        gated = ops.multiply(y, self._gate(ops, x, norm))
        normed = self._norm.in_groups(ops, gated, self._groups)
        return self._output(ops, normed, residual=residual)
