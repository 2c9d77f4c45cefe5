"""A mixture of experts: the router, the shared expert, and the sum over tensor ranks."""

from dataclasses import replace

from torch import Tensor

from outrider.core.batch import Batch
from outrider.layers.expert_mlps import ExpertMLPs, ExpertShape
from outrider.layers.routed_experts import RoutedExperts
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm, Table
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, Routing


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
        self._ranks = scope.peers.tensor
        self._router = scope.linear(shape.width, "exact", gate=shape.count, bias=shape.bias)
        narrow = replace(shape, width=shape.latent or shape.width)
        self._routed = RoutedExperts(scope, narrow, routing.chosen)
        self._shared = self._shared_gate = self._latent = self._latent_norm = None
        if shape.shared:
            activation = shape.shared_activation or shape.activation
            as_one = replace(shape, inner=shape.shared, count=1, activation=activation)
            self._shared = ExpertMLPs(lambda _: scope / shape.shared_name, as_one)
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
        narrow = self._latent[0](ops, x) if self._latent else x
        # The shared expert runs while the disk reads the routed ones, or the host multiplies them.
        finish = self._routed.begin(ops, narrow, choices, weights)
        y = residual if self._ranks.rank == 0 else None
        if self._shared:
            gate = self._shared_gate(ops, x) if self._shared_gate else None
            y = ops.combine(self._shared(ops, x), 1, gate, y)
        if not self._latent:
            return self._summed(ops, finish(y))
        up, narrow = self._latent[1], finish(None)
        if self._latent_norm:  # which has to see the whole sum
            y = self._summed(ops, y) if self._shared and y is not None else residual
            return up(ops, self._summed(ops, narrow), self._latent_norm, y)
        return self._summed(ops, up(ops, narrow, residual=y))

    def _summed(self, ops: Ops, y: Tensor) -> Tensor:
        if self._ranks.size > 1:
            ops.host(self._ranks.all_reduce, y)
        return y
