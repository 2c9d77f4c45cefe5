"""Multi-token prediction: the draft layer that a model was trained with. Its family declares it."""

from typing import Self

from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.layers.weights import Weight
from outrider.modeling.decoder import Decoder, Exports
from outrider.modeling.draft_head import DraftHead
from outrider.quant.schemes import read_scheme
from outrider.runner.source import ModelSource, WeightSource, check_tensors, planned_layouts
from outrider.speculation.head import HeadDrafter, HeadMethod
from outrider.speculation.method import DraftWorker, Target


class Mtp(HeadMethod, frozen=True, tag="mtp"):
    """Of several draft layers, the first serves for every step."""

    @classmethod
    def open(cls, config: SpeculativeConfig, target: Target) -> Self:
        source, scope = target.source, _declare(target.model).scope
        try:
            found = stored_draft_layer(source, target.model)
        except ValueError as error:
            raise ValueError(f"speculative_config: {error}") from None
        if source.config.get("num_nextn_predict_layers") == 0:
            raise ValueError("speculative_config: the model has no MTP layer, as its config says")
        if not found:
            raise ValueError(
                f"speculative_config: the checkpoint has no MTP layer ({scope.prefix}*)"
            )
        own, _ = found
        quantization = config.quantization or own.precision.quantization
        return cls(replace(own, precision=replace(own.precision, quantization=quantization)))

    @property
    def exports(self) -> Exports:
        return Exports(output=True)

    def declare(self, target: Decoder, options: EngineOptions) -> DraftWorker:
        return HeadDrafter(self.source, _declare(target), target.vocab_size, options)


def stored_draft_layer(
    source: ModelSource, model: Decoder
) -> tuple[WeightSource, list[Weight]] | None:
    """The MTP layer's weights and where they are, if the checkpoint has one."""
    if any(key.startswith("dspark_") for key in source.config):
        raise ValueError("this model's drafter is DSpark, not MTP")
    head = model.config.declare_mtp(model)
    if head is None or source.config.get("num_nextn_predict_layers") == 0:
        return None
    index, precision, layouts, scope = None, source.precision, {}, head.scope
    if source.index is not None:
        index = source.index.renamed(lambda n: n if n.startswith(scope.prefix) else None)
        if not index.tensors:
            return None
        layouts = check_tensors("the MTP layer", scope.weights, index, scope.spare_prefixes)
    elif precision.layouts:  # it is only being sized up
        layouts = planned_layouts(read_scheme(source.config), scope.weights)
    return WeightSource(
        index, replace(precision, layouts=precision.layouts | layouts)
    ), scope.weights


def _declare(target: Decoder) -> DraftHead:
    if head := target.config.declare_mtp(target):
        return head
    raise ValueError(f"speculative_config: {target.config.model_type} models have no MTP layer")
