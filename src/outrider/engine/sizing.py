"""What each stage of a model would hold, worked out from its config alone."""

from dataclasses import dataclass

from outrider.config.options import EngineOptions
from outrider.executor.plan import make_plan
from outrider.loading.repository import Repository
from outrider.runner.source import describe_model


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


def size_up(options: EngineOptions) -> Sizes:
    source = describe_model(Repository(options.model, options.revision), options)
    plan, stages = make_plan(source, options, will_run=False), []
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
    )
