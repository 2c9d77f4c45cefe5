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
    shared: int = 0  # the inner width of the expert that every token uses
    shared_name: str = "shared_experts"
    shared_gate: str | None = None  # a projection whose sigmoid multiplies that expert's output
    latent: int | None = None  # if the routed experts work in a narrower width than the model's


class ExpertMLPs:
    def __init__(
        self, scope_of: Callable[[int], Scope], shape: ExpertShape, role: Role, used: float
    ) -> None:
        (gate, up, down), inner = shape.names, scope_of(0).split_width(shape.inner)

        def gate_up_of(number: int) -> Linear:
            rows: dict[str, int | Split] = {gate: inner} if shape.activation.gated else {}
            rows[up] = inner
            return scope_of(number).matrix(shape.width, rows, role, activation=shape.activation)

        def down_of(number: int) -> Linear:
            return scope_of(number).matrix(inner, {down: shape.width}, role)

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
    ) -> None:
        if routing.chosen > shape.count:
            raise ValueError(f"config.json: {routing.chosen} of {shape.count} experts are chosen")
        self._routing, self._bias, self._table = routing, bias, table
        self._ranks = scope.peers.tensor
        self._router = scope.linear(shape.width, "exact", gate=shape.count)
        used = routing.chosen / shape.count
        narrow = replace(shape, width=shape.latent or shape.width)
        self._routed = ExpertMLPs(lambda n: scope / f"experts.{n}", narrow, "expert", used)
        self._shared = self._shared_gate = self._latent = None
        if shape.shared:
            as_one = replace(shape, inner=shape.shared, count=1)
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

    def __call__(
        self, ops: Ops, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch
    ) -> Tensor:
        x = norm(ops, x) if norm else x
        bias, table = (each.values if each else None for each in (self._bias, self._table))
        choices, weights = ops.route(self._router(ops, x), self._routing, batch, bias, table)
        if self._routed.pager.has_experts:  # the shared expert then runs while the disk reads
            ops.host(self._routed.pager, choices)
        y = residual if self._ranks.rank == 0 else None
        if self._shared:
            gate = self._shared_gate(ops, x) if self._shared_gate else None
            y = ops.combine(self._shared(ops, x), 1, gate, y)
        if self._latent:
            down, up = self._latent
            narrow = self._routed(ops, down(ops, x), choices)
            y = up(ops, ops.combine(narrow, self._routing.chosen, weights), residual=y)
        else:
            y = ops.combine(self._routed(ops, x, choices), self._routing.chosen, weights, y)
        if self._ranks.size > 1:
            ops.host(self._ranks.all_reduce, y)
        return y
