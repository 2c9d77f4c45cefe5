"""A mixture of SwiGLU experts."""

import math
from dataclasses import dataclass

from torch import Tensor

from outrider.core.batch import Batch
from outrider.layers.scope import Scope
from outrider.layers.share import WHOLE, Share
from outrider.layers.weights import Experts, RMSNorm, Role, Table
from outrider.ops.sparse import Routing, SparseBackend

# The gate, up and down matrices, as checkpoints name them.
PROJECTIONS, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


@dataclass
class ExpertShape:
    width: int
    inner: int
    count: int
    shared: int = 0
    names: tuple[str, str, str] = PROJECTIONS
    limit: float = math.inf


class MixtureOfExperts:
    heads, _share = None, WHOLE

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
        self._shape, self._routing, self._bias, self._table = shape, routing, bias, table
        self._router = scope.linear(shape.width, "exact", gate=shape.count)
        routed = [scope / f"experts.{index}" for index in range(shape.count)]
        self._routed = self._declare(routed, shape.inner, "expert", routing.chosen / shape.count)
        self._shared = None
        if shape.shared:
            inner = shape.shared * shape.inner
            self._shared = self._declare([scope / "shared_experts"], inner, "projection", 1)
        scope.divisible.append(self)

    def divide(self, share: Share) -> None:
        """Each rank has a part of every expert, so their loads are level however tokens route."""
        self._share = share
        for rising, falling in filter(None, (self._routed, self._shared)):
            for pair in zip(rising.members, falling.members):
                share.keep_inner(*pair)

    def _declare(
        self, scopes: list[Scope], inner: int, role: Role, share: float
    ) -> tuple[Experts, Experts]:
        (gate, up, down), width = self._shape.names, self._shape.width
        rising = [each.matrix(width, {gate: inner, up: inner}, role, gated=True) for each in scopes]
        falling = [each.matrix(inner, {down: width}, role) for each in scopes]
        return scopes[0].add(Experts(rising, share)), scopes[0].add(Experts(falling, share))

    def __call__(self, ops: SparseBackend, x: Tensor, norm: RMSNorm, batch: Batch) -> Tensor:
        """x + experts(norm(x))"""
        return self.mix(ops, ops.join((x, norm.norm)), batch, residual=x)

    def mix(
        self, ops: SparseBackend, x: Tensor, batch: Batch, residual: Tensor | None = None
    ) -> Tensor:
        bias, table = (each.values if each else None for each in (self._bias, self._table))
        logits = self._share.all_rows(ops, ops.linear(x, self._router.matrix))
        choices, weights = ops.route(logits, self._routing, batch, bias, table)
        x = self._share.all_rows(ops, x)

        def term(onto: Tensor | None) -> Tensor:
            if self._shared:
                onto = ops.combine(self._run(ops, x, self._shared, None), 1, residual=onto)
            outputs = self._run(ops, x, self._routed, choices)
            return ops.combine(outputs, self._routing.chosen, weights, onto)

        return self._share.total(ops, term, residual)

    def _run(
        self,
        ops: SparseBackend,
        x: Tensor,
        experts: tuple[Experts, Experts],
        choices: Tensor | None,
    ) -> Tensor:
        inner = ops.routed_linear(x, experts[0].stack, choices, self._shape.limit)
        return ops.routed_linear(inner, experts[1].stack, choices)
