"""Which layers of a stage on a card keep their routed experts in RAM."""

from msgspec.structs import replace

from outrider.engine.fit import assess
from outrider.executor.cluster.machine import Placement
from outrider.executor.messages import RankSpec
from outrider.executor.plan import Plan
from outrider.layers.weights import bytes_read, routed, total_bytes

CONTEXT = 32_768  # that a card keeps room for, unless max_model_len is set
HAND_OVER_BYTES = 8 << 20  # that RAM gives in the time of one layer's round trip; an estimate


def asked_for(plan: Plan) -> frozenset[int]:
    count = sum(plan.layer_counts) if plan.options.cpu_moe else plan.options.n_cpu_moe or 0
    if not count:  # as at most starts, which need not declare the model for this
        return frozenset()
    return frozenset(index for index in expert_layers(plan) if index < count)


def expert_layers(plan: Plan) -> frozenset[int]:
    scopes = plan.source.declare().scopes
    return frozenset(index for index, scope in enumerate(scopes) if routed(scope.weights))


def may_choose(plan: Plan, placements: list[Placement]) -> bool:
    is_unset = not plan.options.cpu_moe and plan.options.n_cpu_moe is None
    return is_unset and any(each.devices[0] != "cpu" for each in placements)


def place_experts(plan: Plan, specs: list[RankSpec], placements: list[Placement]) -> Plan:
    """For a plan that has its partition."""
    backend, layers = plan.options.backend, asked_for(plan)
    for stage, placement in zip(plan.stages, placements):
        if placement.devices[0] == "cpu" and backend in ("auto", "cpu"):
            layers -= set(stage)  # they run on those kernels anyway
    plan = replace(plan, host_layers=layers)
    if not (may_choose(plan, placements) and assess(plan, specs, placements).refusal):
        return plan
    fitted = replace(plan, host_layers=_fewest_that_fit(plan, specs, placements))
    return fitted if _beats_the_cpu_alone(fitted) else plan


def _fewest_that_fit(
    plan: Plan, specs: list[RankSpec], placements: list[Placement]
) -> frozenset[int]:
    """The first layers of each card. Their experts free the most memory for what a token reads."""
    options = plan.options.replace(
        max_model_len=plan.options.max_model_len or min(plan.context, CONTEXT)
    )
    moved, precision = set[int](), plan.source.precision
    for card in assess(replace(plan, options=options), specs, placements).devices:
        missing = 0 if card.device == "cpu" else -card.spare_bytes
        for spec in (x for x in specs if (x.node, x.device) == (card.node, card.device)):
            scopes = plan.declare(spec.rank).scopes
            for index in plan.stages[spec.stage]:
                if missing > 0 and (experts := routed(scopes[index].weights)):
                    moved.add(index)
                    missing -= total_bytes(experts, precision)
    return frozenset(moved)


def _beats_the_cpu_alone(plan: Plan) -> bool:
    """Whether what the cards spare RAM for each token outweighs the hand-overs."""
    model = plan.declare()
    weights = [*(x for scope in model.scopes for x in scope.weights), model.lm_head.shard]
    spared = bytes_read((x for x in weights if not x.is_on_host), plan.source.precision)
    return spared > HAND_OVER_BYTES * len(plan.host_layers)
