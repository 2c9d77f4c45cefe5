"""What an engine says of itself once it has started."""

from collections import Counter

from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity
from outrider.engine.fit import size
from outrider.executor.cluster.machine import Placement
from outrider.executor.messages import RankSpec
from outrider.executor.plan import Plan, RankModel, name_layers
from outrider.layers.routed_experts import least_streamed_tokens
from outrider.layers.weights import total_bytes
from outrider.ops.cpu.instruction_sets import instruction_set
from outrider.runner.families import parse_family

DRAFTERS = {
    "ngram": "n-grams",
    "suffix": "n-grams and earlier replies",
    "mtp": "an MTP head",
    "dspark": "a DSpark head",
}


def summary(
    plan: Plan, ranks: list[RankSpec], placements: list[Placement], capacity: Capacity
) -> str:
    options, held = plan.options, plan.rank_models()
    family = parse_family(plan.source.config).model_type
    rows = {"Model": f"{options.model} ({family}), in {weight_format(plan)}"}
    firsts = [each for each in ranks if each.rank == 0]
    for spec, layers, own, placement in zip(firsts, plan.stages, held, placements):
        where = _device(spec, placement, options)
        rows[f"Stage {spec.stage}"] = f"{name_layers(layers)}, {size(own.card_bytes)} on {where}"
    if plan.host_layers:
        rows["Experts"] = _host_experts(plan, held)
    tokens = capacity.blocks * capacity.block_size
    cache = round(tokens * sum(each.footprint.per_token for each in held))
    rows["Context"] = (
        f"{capacity.context:,} tokens; the cache may grow to {tokens:,} ({size(cache)})"
    )
    rows["Drafter"] = "none"
    if (method := plan.method) and (config := options.speculation()):
        rows["Drafter"] = (
            f"{config.model or DRAFTERS[method]}, up to {config.num_speculative_tokens} tokens"
        )
    return "\n".join(f"{name:<8} {text}" for name, text in rows.items())


def _host_experts(plan: Plan, held: list[RankModel]) -> str:
    experts = [weight for each in held for weight in each.target.on_host]
    taken = size(total_bytes(experts, plan.source.precision))
    least = least_streamed_tokens(experts[0].fraction_used)
    hint = f"; with --max-num-batched-tokens {4 * least}, long prompts stream them to the card"
    is_short = plan.options.max_num_batched_tokens < least
    return f"of {len(plan.host_layers)} layers, {taken} in RAM" + hint * is_short


def _device(spec: RankSpec, placement: Placement, options: EngineOptions) -> str:
    details = placement.arithmetic
    if spec.device == "cpu":
        is_known = spec.node == 0 and options.backend != "reference"
        details = f"{instruction_set()}, " * is_known + f"{spec.threads} thread"
        details += "s" * (spec.threads > 1)
    node, others = f" of node {spec.node}" * (options.num_nodes > 1), options.ranks_per_stage - 1
    return f"{spec.device} ({details}){node}" + f", and {others} more ranks like it" * bool(others)


def weight_format(plan: Plan) -> str:
    precision = plan.source.precision
    layouts = Counter(
        x.name or f"{'FP' if x.floating else 'int'}{x.bits}" for x in precision.layouts.values()
    )
    stored = " and ".join(name for name, _ in layouts.most_common(2))
    return precision.quantization or stored or precision.dtype_name
