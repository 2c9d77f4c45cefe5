"""A mixture of experts. Each tensor rank has a part of every expert, so the ranks' loads are
level however tokens route."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from outrider.core.batch import Batch
from outrider.layers.precision import Role
from outrider.layers.scope import Scope
from outrider.layers.weights import Experts, Linear, RMSNorm, Split, Table
from outrider.loading.pager import ExpertPager
from outrider.ops.interface import Ops
from outrider.ops.types import SWIGLU, Activation, Routing

# The gate, up and down matrices, as checkpoints name them.
PROJECTIONS, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


@dataclass(frozen=True)
class ExpertShape:
    width: int
    inner: int
    count: int
    activation: Activation = SWIGLU
    names: tuple[str, str, str] = PROJECTIONS
    bias: bool = False  # of the router and of the experts
    weighs_inputs: bool = False  # routing weights multiply what goes in, not what comes out
    shared: int = 0  # the inner width of the expert that every token uses
    shared_activation: Activation | None = None  # if it differs
    shared_name: str = "shared_experts"
    shared_gate: str | None = None  # a projection whose sigmoid multiplies that expert's output
    latent: int | None = None  # if the routed experts work in a narrower width than the model's
    latent_epsilon: float | None = None  # if their sum is then normed


class ExpertMLPs:
    def __init__(
        self, scope_of: Callable[[int], Scope], shape: ExpertShape, role: Role, used: float
    ) -> None:
        (gate, up, down), inner = shape.names, scope_of(0).split_width(shape.inner)

        def gate_up_of(number: int) -> Linear:
            rows: dict[str, int | Split] = {gate: inner} if shape.activation.gated else {}
            rows[up] = inner
            return scope_of(number).matrix(
                shape.width, rows, role, bias=shape.bias, activation=shape.activation
            )

        def down_of(number: int) -> Linear:
            return scope_of(number).matrix(inner, {down: shape.width}, role, bias=shape.bias)

        self.pager = ExpertPager()
        pager = self.pager if role == "expert" else None
        self._gate_up, self._down = (
            scope_of(0).add(Experts(shape.count, each, used, pager))
            for each in (gate_up_of, down_of)
        )

    def __call__(self, ops: Ops, x: Tensor, choices: Tensor | None = None) -> Tensor:
        return self._down(ops, self._gate_up(ops, x, choices), choices)


class MixtureOfExperts:
    def __init__(
        self,
        scope: Scope,
        shape: ExpertShape,
        routing: Routing,
        bias: Table | None = None,
        table: Table | None = None,
        gains: Table | None = None,
        router_norm: RMSNorm | None = None,
    ) -> None:
        """The tables are those of `Ops.route`. `router_norm` stands in for the experts' norm."""
        if routing.chosen > shape.count:
            raise ValueError(f"config.json: {routing.chosen} of {shape.count} experts are chosen")
        self._routing, self._tables, self._router_norm = routing, (bias, table, gains), router_norm
        self._ranks, self._weighs_inputs = scope.peers.tensor, shape.weighs_inputs
        self._router = scope.linear(shape.width, "exact", gate=shape.count, bias=shape.bias)
        used = routing.chosen / shape.count
        narrow = replace(shape, width=shape.latent or shape.width)
        self._routed = ExpertMLPs(lambda n: scope / f"experts.{n}", narrow, "expert", used)
        self._shared = self._shared_gate = self._latent = self._latent_norm = None
        if shape.shared:
            activation = shape.shared_activation or shape.activation
            as_one = replace(shape, inner=shape.shared, count=1, activation=activation)
            self._shared = ExpertMLPs(lambda _: scope / shape.shared_name, as_one, "projection", 1)
        if shape.shared_gate:
            sigmoid = Activation("sigmoid", gated=False)
            gate = scope.matrix(shape.width, {shape.shared_gate: 1}, "exact", activation=sigmoid)
            self._shared_gate = scope.add(gate)
        if shape.latent:
            self._latent = (
                scope.linear(shape.width, fc1_latent_proj=shape.latent),
                scope.linear(shape.latent, fc2_latent_proj=shape.width),
            )
        if shape.latent and shape.latent_epsilon:
            self._latent_norm = scope.norm("latent_norm", shape.latent, shape.latent_epsilon)

    def __call__(
        self, ops: Ops, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch
    ) -> Tensor:
        given, x = x, norm(ops, x) if norm else x
        logits = self._router(ops, given if self._router_norm else x, self._router_norm)
        tables = (each.values if each else None for each in self._tables)
        choices, weights = ops.route(logits, self._routing, batch, *tables)
        if self._routed.pager.has_experts:  # the shared expert then runs while the disk reads
            ops.host(self._routed.pager, choices)
        y = residual if self._ranks.rank == 0 else None
        if self._shared:
            gate = self._shared_gate(ops, x) if self._shared_gate else None
            y = ops.combine(self._shared(ops, x), 1, gate, y)
        chosen = self._routing.chosen
        if self._latent:
            down, up = self._latent
            narrow = ops.combine(self._routed(ops, down(ops, x), choices), chosen, weights)
            if self._latent_norm:  # which has to see the whole sum
                y = self._summed(ops, y) if self._shared and y is not None else residual
                return up(ops, self._summed(ops, narrow), self._latent_norm, y)
            y = up(ops, narrow, residual=y)
        elif self._weighs_inputs:
            outputs = self._routed(ops, ops.multiply(ops.repeat(x, chosen), weights), choices)
            y = ops.combine(ops.scale(outputs, chosen), chosen, None, y)
        else:
            y = ops.combine(self._routed(ops, x, choices), chosen, weights, y)
        return self._summed(ops, y)

    def _summed(self, ops: Ops, y: Tensor) -> Tensor:
        if self._ranks.size > 1:
            ops.host(self._ranks.all_reduce, y)
        return y
