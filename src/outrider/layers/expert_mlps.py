"""MLPs of one shape. Each tensor rank has a part of every one, so the ranks' loads are level
however tokens route, unless ranks are to hold whole experts."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from outrider.layers.precision import Role
from outrider.layers.scope import Scope
from outrider.layers.weights import Experts, Linear, Split
from outrider.loading.pager import ExpertPager
from outrider.ops.interface import Ops
from outrider.ops.types import SWIGLU, Activation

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
        self,
        scope_of: Callable[[int], Scope],
        shape: ExpertShape,
        used: float = 1.0,
        pager: ExpertPager | None = None,
    ) -> None:
        """Routed experts have a `pager`."""
        (gate, up, down), scope = shape.names, scope_of(0)
        role: Role = "expert" if pager else "projection"
        own = scope.split_experts(shape.count) if pager else None
        inner = shape.inner if own else scope.split_width(shape.inner)

        def gate_up_of(number: int) -> Linear:
            rows: dict[str, int | Split] = {gate: inner} if shape.activation.gated else {}
            rows[up] = inner
            return scope_of(number).matrix(
                shape.width, rows, role, bias=shape.bias, activation=shape.activation
            )

        def down_of(number: int) -> Linear:
            return scope_of(number).matrix(inner, {down: shape.width}, role, bias=shape.bias)

        self.gate_up, self.down = (
            scope.add(Experts(shape.count, each, used, pager, own))
            for each in (gate_up_of, down_of)
        )

    def __call__(self, ops: Ops, x: Tensor, choices: Tensor | None = None) -> Tensor:
        return self.down(ops, self.gate_up(ops, x, choices), choices)
