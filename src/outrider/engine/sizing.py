"""What each stage of a model would hold, worked out from its config alone."""

import logging
from dataclasses import dataclass

from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.engine.fit import Fit, assess
from outrider.engine.startup import partition, place_ranks
from outrider.executor.cluster.machine import find_placements
from outrider.executor.plan import Plan, make_plan
from outrider.loading.repository import Repository
from outrider.modeling.decoder import NO_EXPORTS
from outrider.runner.source import describe_model
from outrider.speculation.suffix import Suffix

logger = logging.getLogger("outrider")


@dataclass
class StageSize:
    """If a stage has several ranks, that of the first, which holds any drafter."""

    first_layer: int
    num_layers: int
    weight_bytes: int
    cache_bytes_per_token: float
    cache_bytes_per_request: int  # state, and sliding windows once they are full


@dataclass
class Sizes:
    parameters: int
    active_parameters: int  # that one token uses
    max_model_len: int
    stages: list[StageSize]
    ranks_per_stage: int
    fit: Fit  # on this machine


def size_up(options: EngineOptions) -> Sizes:
    source = describe_model(Repository.of(options), options)
    if source.doubt:
        logger.warning("%s", source.doubt)
    plan, stages = without_a_head_that_is_too_large(make_plan(source, options, will_run=False)), []
    for layers, held in zip(plan.stages, plan.rank_models()):
        per_token, per_window_token, per_slot = held.footprint
        per_request = per_slot + round(per_window_token * plan.window)
        sizes = (held.weight_bytes, per_token, per_request)
        stages.append(StageSize(layers.start, len(layers), *sizes))
    model = source.declare()
    weights = model.weights(model.all_layers)
    return Sizes(
        sum(weight.num_parameters for weight in weights),
        round(sum(weight.num_parameters * weight.fraction_used for weight in weights)),
        plan.context,
        stages,
        options.ranks_per_stage,
        _fit_here(plan),
    )


def refuse_before_download(repository: Repository, options: EngineOptions) -> None:
    """Among several machines, nothing is downloaded until all have joined and been checked."""
    is_due = repository.awaits_download and options.load_format != "dummy"
    if is_due and options.check_memory and options.num_nodes == 1:
        plan = make_plan(describe_model(repository, options), options, will_run=False)
        if refusal := _fit_here(without_a_head_that_is_too_large(plan)).refusal:
            raise ValueError(refusal)


def without_a_head_that_is_too_large(plan: Plan) -> Plan:
    """`auto` takes a model's own head only if all of it then fits in memory."""
    config = plan.options.speculation()
    if config and config.method == "auto" and plan.drafter and plan.drafter.on_last_stage:
        fit = _fit_here(plan)
        if fit.refusal or fit.notes:
            return replace(plan, drafter=Suffix(), exports=NO_EXPORTS).partitioned()
    return plan


def _fit_here(plan: Plan) -> Fit:
    """Any other nodes are taken to be like this one."""
    options = plan.options
    if options.num_nodes > 1:  # which saves timing each
        options = options.replace(pipeline_layer_partition=plan.layer_counts)
    try:
        nodes = [options.replace(node_rank=node) for node in range(options.num_nodes)]
        placements = [each for node in nodes for each in find_placements(node)]
        plan = partition(plan, placements)
    except ValueError as error:  # such as a card that this machine lacks
        return Fit.refused(str(error))
    return assess(plan, place_ranks(plan, placements), placements)
