"""What each stage of a model would hold, worked out from its config alone."""

import logging
from dataclasses import dataclass

from outrider.config.options import EngineOptions
from outrider.engine.auto_drafter import affordable
from outrider.engine.fit import Fit, assess
from outrider.engine.startup import partition, place_ranks
from outrider.executor.cluster.machine import find_placements
from outrider.executor.plan import Plan, make_plan
from outrider.loading.repository import Repository
from outrider.runner.source import describe_model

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
    drafter: str | None = None


def size_up(options: EngineOptions) -> Sizes:
    source = describe_model(Repository.of(options), options)
    if source.doubt:
        logger.warning("%s", source.doubt)
    (plan, fit), stages = _here(make_plan(source, options, will_run=False)), []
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
        fit,
        plan.method,
    )


def refuse_before_download(repository: Repository, options: EngineOptions) -> None:
    """Among several machines, nothing is downloaded until all have joined and been checked."""
    is_due = repository.awaits_download and options.load_format != "dummy"
    if is_due and options.check_memory and options.num_nodes == 1:
        plan = make_plan(describe_model(repository, options), options, will_run=False)
        if refusal := _here(plan)[1].refusal:
            raise ValueError(refusal)


def _here(plan: Plan) -> tuple[Plan, Fit]:
    """Any other nodes are taken to be like this one."""
    options = plan.options
    if options.num_nodes > 1:  # which saves timing each
        options = options.replace(pipeline_layer_partition=plan.layer_counts)
    try:
        nodes = [options.replace(node_rank=node) for node in range(options.num_nodes)]
        placements = [each for node in nodes for each in find_placements(node)]
        plan = partition(affordable(plan, placements), placements)
    except ValueError as error:  # such as a card that this machine lacks
        return plan, Fit.refused(str(error))
    return plan, assess(plan, place_ranks(plan, placements), placements)
