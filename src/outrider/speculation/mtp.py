"""Multi-token prediction: the draft layer that a model was trained with. Its family declares it."""

from typing import Self

from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.modeling.decoder import Decoder, Exports
from outrider.modeling.draft_head import DraftHead
from outrider.quant.schemes import read_scheme
from outrider.runner.source import WeightSource, check_tensors, planned_layouts
from outrider.speculation.head import HeadDrafter, HeadMethod
from outrider.speculation.method import DraftWorker, Target


class Mtp(HeadMethod, frozen=True, tag="mtp"):
    """Of several draft layers, the first serves for every step."""

    @classmethod
    def open(cls, config: SpeculativeConfig, target: Target) -> Self:
        source, scope = target.source, _declare(target.model).scope
        if any(key.startswith("dspark_") for key in source.config):
            raise ValueError("speculative_config: this model's drafter is DSpark, not MTP")
        if source.config.get("num_nextn_predict_layers") == 0:
            raise ValueError("speculative_config: the model has no MTP layer, as its config says")
        index, precision, layouts = None, source.precision, {}
        if source.index is not None:
            index = source.index.renamed(lambda n: n if n.startswith(scope.prefix) else None)
            if not index.tensors:
                raise ValueError(
                    f"speculative_config: the checkpoint has no MTP layer ({scope.prefix}*)"
                )
            layouts = check_tensors("the MTP layer", scope.weights, index, scope.spare_prefixes)
        elif precision.layouts:  # it is only being sized up
            layouts = planned_layouts(read_scheme(source.config), scope.weights)
        quantization = config.quantization or precision.quantization
        own = replace(precision, quantization=quantization, layouts=precision.layouts | layouts)
        return cls(WeightSource(index, own))

    @property
    def exports(self) -> Exports:
        return Exports(output=True)

    def declare(self, target: Decoder, options: EngineOptions) -> DraftWorker:
        return HeadDrafter(self.source, _declare(target), target.vocab_size, options)


def _declare(target: Decoder) -> DraftHead:
    if head := target.config.declare_mtp(target):
        return head
    raise ValueError(f"speculative_config: {target.config.model_type} models have no MTP layer")
