"""Multi-token prediction: the draft layer that a model was trained with. Its family declares it."""

from typing import Self

from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.layers.precision import Precision
from outrider.layers.weights import Weight
from outrider.loading.repository import Repository
from outrider.modeling.decoder import Decoder, Exports
from outrider.modeling.draft_head import DraftHead
from outrider.quant.schemes import read_scheme
from outrider.runner.families import stored_config
from outrider.runner.source import (
    ModelSource,
    WeightSource,
    check_tensors,
    open_index,
    planned_layouts,
)
from outrider.speculation.head import HeadDrafter, HeadMethod
from outrider.speculation.method import DraftWorker, Target


class Mtp(HeadMethod, frozen=True, tag="mtp"):
    """Of several draft layers, the first serves for every step."""

    is_beside: bool = False  # it was found in a file beside its model's

    @classmethod
    def open(cls, config: SpeculativeConfig, target: Target) -> Self:
        try:
            own, is_beside = _find(config, target)
        except ValueError as error:
            raise ValueError(f"speculative_config: {error}") from None
        precision = own.precision
        precision = replace(precision, quantization=config.quantization or precision.quantization)
        return cls(replace(own, precision=precision), is_beside)

    @property
    def exports(self) -> Exports:
        return Exports(output=True)

    def declare(self, target: Decoder, options: EngineOptions) -> DraftWorker:
        return HeadDrafter(self.source, _declare(target), target.vocab_size, options)

    def on_this_machine(self, model: str) -> Self:
        name = Repository(model).drafter_beside() if self.is_beside else model
        if name is None:
            raise ValueError(f"there is no mtp-*.gguf file beside {model}, as there is on node 0")
        return super().on_this_machine(name)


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


def _find(config: SpeculativeConfig, target: Target) -> tuple[WeightSource, bool]:
    """In the model that the config names, or in the target, or else beside that."""
    source, options, prefix = target.source, target.options, _declare(target.model).scope.prefix
    name, revision = config.model, config.revision
    if name is None:
        if found := stored_draft_layer(source, target.model):
            return found[0], False
        repository, revision = Repository(options.model, options.revision), options.revision
        if (name := repository.drafter_beside()) is None:
            is_denied = source.config.get("num_nextn_predict_layers") == 0
            raise ValueError(
                (
                    "the model has no MTP layer, as its config says"
                    if is_denied
                    else f"the checkpoint has no MTP layer ({prefix}*)"
                )
                + "; if one comes apart from it, give that as 'model'"
            )
    if not (found := stored_draft_layer(_apart(Repository(name, revision), target), target.model)):
        raise ValueError(f"{name} has no MTP layer ({prefix}*)")
    return found[0], config.model is None


def _apart(repository: Repository, target: Target) -> ModelSource:
    """Another checkpoint of the target's family, which may be in another format."""
    config = {} if repository.gguf else stored_config(repository)
    scheme, own = read_scheme(config), target.source.precision
    precision = Precision(own.dtype_name, own.quantization, reordered=scheme.reordered)
    is_listed = target.will_run or repository.gguf
    index = open_index(repository, target.model.config, scheme) if is_listed else None
    return ModelSource(index, precision, config)


def _declare(target: Decoder) -> DraftHead:
    if head := target.config.declare_mtp(target):
        return head
    raise ValueError(f"{target.config.model_type} models have no MTP layer")
