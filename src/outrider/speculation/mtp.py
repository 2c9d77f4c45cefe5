"""Multi-token prediction: the drafter that a model was trained with. Its family declares it."""

from typing import Self

from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.core.batch import Capacity
from outrider.kv_transfer.identity import Fingerprints
from outrider.layers.precision import Precision
from outrider.layers.weights import Weight
from outrider.loading.repository import Repository
from outrider.modeling.decoder import Decoder, Exports
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config, Family
from outrider.quant.schemes import read_scheme
from outrider.runner.families import parse_family, resolve_config, stored_config
from outrider.runner.source import (
    ModelSource,
    WeightSource,
    check_tensors,
    open_index,
)
from outrider.speculation.head import HeadDrafter, HeadMethod
from outrider.speculation.head_files import weights_among
from outrider.speculation.method import DraftWorker, Target


class Mtp(HeadMethod, frozen=True, tag="mtp"):
    """Of several draft layers, the first serves for every step."""

    is_beside: bool = False  # it was found in a file beside its model's
    own: Config | None = None  # if it is a model of its own, which reads the target's caches

    @classmethod
    def open(cls, config: SpeculativeConfig, target: Target) -> Self:
        try:
            source, is_beside, own = _find(config, target)
        except ValueError as error:
            raise ValueError(f"speculative_config: {error}") from None
        precision = source.precision
        precision = replace(precision, quantization=config.quantization or precision.quantization)
        return cls(replace(source, precision=precision), is_beside, own)

    @property
    def exports(self) -> Exports:
        return Exports(output=True)

    def declare(self, target: Decoder, options: EngineOptions) -> DraftWorker:
        return HeadDrafter(self.source, _declare(target, self.own), target.vocab_size, options)

    def store_id(self, target: bytes, own: Fingerprints, capacity: Capacity) -> bytes | None:
        return None if self.own else super().store_id(target, own, capacity)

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
        raise ValueError("this model's drafter is not MTP; its method is 'dspark'")
    head = model.config.declare_mtp(model)
    if head is None or source.config.get("num_nextn_predict_layers") == 0:
        return None
    weights = weights_among(source, model, head.scope, "the MTP layer")
    return (weights, head.scope.weights) if weights else None


def _find(config: SpeculativeConfig, target: Target) -> tuple[WeightSource, bool, Config | None]:
    """In the model that the config names, or in the target, or else beside that."""
    source, options, model = target.source, target.options, target.model
    name, revision = config.model, config.revision
    if name is None:
        if found := stored_draft_layer(source, model):
            return found[0], False, None
        repository, revision = Repository.of(options), options.revision
        if (name := repository.drafter_beside()) is None:
            prefix = _declare(model).scope.prefix
            is_denied = source.config.get("num_nextn_predict_layers") == 0
            raise ValueError(
                (
                    "the model has no MTP layer, as its config says"
                    if is_denied
                    else f"the checkpoint has no MTP layer ({prefix}*)"
                )
                + "; if one comes apart from it, give that as 'model'"
            )
    repository = Repository(name, revision)
    own = resolve_config(repository, {})
    if (family := parse_family(own)).is_drafter:
        return _whole(repository, family, own, target), config.model is None, own
    if not (found := stored_draft_layer(_apart(repository, model.config, target), model)):
        raise ValueError(f"{name} has no MTP layer ({_declare(model).scope.prefix}*)")
    return found[0], config.model is None, None


def _whole(repository: Repository, family: Family, config: Config, target: Target) -> WeightSource:
    """A checkpoint that is nothing but a drafter."""
    scope, source = _declare(target.model, config).scope, _apart(repository, family, target)
    if (index := source.index) is None:
        return WeightSource(None, source.precision)
    layouts = check_tensors(repository.name, scope.weights, index, scope.spare_prefixes)
    return WeightSource(index, replace(source.precision, layouts=layouts))


def _apart(repository: Repository, family: Family, target: Target) -> ModelSource:
    """It may be in another format than the target."""
    config = {} if repository.gguf else stored_config(repository)
    scheme, own = read_scheme(config), target.source.precision
    precision = Precision(own.dtype_name, own.quantization, reordered=scheme.reordered)
    is_listed = repository.gguf or (target.will_run and target.source.index)
    index = open_index(repository, family, scheme) if is_listed else None
    return ModelSource(index, precision, config)


def _declare(target: Decoder, own: Config | None = None) -> DraftHead:
    if head := (parse_family(own) if own else target.config).declare_mtp(target):
        return head
    raise ValueError(
        f"{target.config.model_type} models have no MTP layer that Outrider runs; if the "
        "drafter is a model of its own, give that as 'model'"
    )
