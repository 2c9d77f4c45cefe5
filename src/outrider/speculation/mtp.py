"""A head that has been found and checked, in a form that can be sent to the last stage."""

import msgspec

from outrider.config.speculative import SpeculativeConfig
from outrider.layers.weights import Precision
from outrider.loading.tensors import Index
from outrider.modeling.decoder import Decoder
from outrider.modeling.draft_head import Head
from outrider.models import family_config
from outrider.models.mtp import declare_mtp
from outrider.quant.schemes import read_scheme
from outrider.runner.source import ModelSource, check_tensors, planned_layouts
from outrider.speculation.eagle3_head import Eagle3Config, Eagle3Head


class HeadSource(msgspec.Struct):
    index: Index | None
    precision: Precision
    eagle3: Eagle3Config | None = None  # without it, the target's own MTP layer
    target_ids: list[int] | None = None  # of each row of a reduced vocabulary

    def relocate(self, model: str) -> None:
        """As for a model. An MTP layer is in the target's files, an EAGLE-3 head in its own."""
        if self.index:
            self.index.origin = self.index.origin.on_this_machine(model)

    def declare(self, target: ModelSource, model: Decoder | None = None) -> Head:
        """`model` is the target's declaration, if its weights are to be borrowed."""
        model = model or target.declare()
        if self.eagle3:
            return Eagle3Head(self.eagle3, model)
        if head := declare_mtp(family_config(target.config), model):
            return head
        raise ValueError(
            f"speculative_config: {target.config['model_type']} models have no MTP layer"
        )


def open_mtp(wanted: SpeculativeConfig, target: ModelSource) -> HeadSource:
    """Of several draft layers, the first serves for every step."""
    quantization = wanted.quantization or target.precision.quantization
    source = HeadSource(None, msgspec.structs.replace(target.precision, quantization=quantization))
    scope = source.declare(target).scope
    if any(key.startswith("dspark_") for key in target.config):
        raise ValueError("speculative_config: this model's drafter is DSpark, not MTP")
    if target.config.get("num_nextn_predict_layers") == 0:
        raise ValueError("speculative_config: the model has no MTP layer, as its config says")
    layouts = {}
    if target.index is not None:
        source.index = target.index.renamed(lambda n: n if n.startswith(scope.prefix) else None)
        if not source.index.tensors:
            raise ValueError(
                f"speculative_config: the checkpoint has no MTP layer ({scope.prefix}*)"
            )
        layouts = check_tensors("the MTP layer", scope.weights, source.index, scope.spare_prefixes)
    elif target.precision.layouts:  # it is only being sized up
        layouts = planned_layouts(read_scheme(target.config), scope.weights)
    source.precision = msgspec.structs.replace(
        source.precision, layouts=target.precision.layouts | layouts
    )
    target.lends_embedding = target.lends_output = True
    return source
