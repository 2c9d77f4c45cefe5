"""What each stage of a model would hold, worked out from its config alone."""

from dataclasses import dataclass

from outrider.config.options import EngineOptions
from outrider.engine import startup
from outrider.engine.partition import partition_layers
from outrider.loading.repository import Repository
from outrider.models.part import Part
from outrider.ops.base import sixteen_bits_or_float32
from outrider.runner.runner import cache_storage
from outrider.runner.source import ModelSource, describe_model
from outrider.speculation.mtp import HeadSource


@dataclass
class StageSize:
    """If a stage has several ranks, that of the first, which holds any drafter."""

    first_layer: int
    num_layers: int
    weight_bytes: int = 0
    cache_bytes_per_token: float = 0
    cache_bytes_per_request: int = 0


@dataclass
class Sizes:
    parameters: int
    active_parameters: int  # that one token uses
    max_model_len: int
    stages: list[StageSize]
    ranks_per_stage: int


def size_up(options: EngineOptions) -> Sizes:
    source = describe_model(Repository(options.model, options.revision), options)
    draft = startup.open_drafter(source, options.replace(load_format="dummy"), None)
    if isinstance(draft, ModelSource) and (wanted := options.speculation()) and wanted.model:
        # Random weights would not be in the formats that it is stored in.
        own = options.replace(hf_overrides=None, quantization=draft.precision.quantization)
        draft = describe_model(Repository(wanted.model, wanted.revision), own)
    options = startup.settle_options(source, options)
    model, stages = Part.planned(source, options).model, []
    head = draft.declare(source, model) if isinstance(draft, HeadSource) else None
    for layers in partition_layers(source, draft, options):
        parts = [(source.precision, model.weights(layers), model.caches(layers))]
        if isinstance(draft, ModelSource):
            small = draft.declare()
            if layers.start == 0:
                parts.append(
                    (
                        draft.precision,
                        small.weights(small.all_layers),
                        small.caches(small.all_layers),
                    )
                )
        elif draft and head and model.is_last(layers):
            parts.append((draft.precision, head.scope.weights, head.scope.caches))
        stages.append(stage := StageSize(layers.start, len(layers)))
        for precision, weights, caches in parts:
            storage = cache_storage(options, sixteen_bits_or_float32(precision.dtype))
            stage.weight_bytes += precision.bytes_of(weights)
            stage.cache_bytes_per_token += sum(cache.bytes_per_token(storage) for cache in caches)
            stage.cache_bytes_per_request += sum(cache.bytes_per_slot(storage) for cache in caches)
    weights = source.declare().weights(model.all_layers)
    return Sizes(
        sum(weight.num_parameters for weight in weights),
        round(sum(weight.num_parameters * weight.share_used for weight in weights)),
        options.max_model_len or model.rope.default_context,
        stages,
        options.ranks_per_stage,
    )
