"""A checkpoint that has been found and checked, in a form that can be sent to a stage."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import torch

from outrider.checkpoint.config import read_config
from outrider.checkpoint.repository import Repository
from outrider.checkpoint.tensors import Index, TensorReader, index_tensors, main_dtype, pair_scales
from outrider.layers.weights import Precision, Table, Weight
from outrider.models import MODEL_TYPES, family_config
from outrider.models.decoder import Decoder
from outrider.options import EngineOptions
from outrider.validation import Positive, checked

# Kimi-K2.5 and K2.6 wrap a text model, beside a vision tower.
TEXT_PREFIX, VISION_PREFIXES = "language_model.", ("vision_tower.", "mm_projector.")


class ModelSource(msgspec.Struct):
    config: dict[str, Any]
    index: Index | None  # None stands for random weights
    precision: Precision
    # What a drafter on the last stage needs of the model
    taps: list[int] = []
    lends_embedding: bool = False
    lends_output: bool = False

    @property
    def needs_sparse_ops(self) -> bool:
        return family_config(self.config).needs_sparse_ops or any(self.precision.stored)

    def declare(self) -> Decoder:
        model = family_config(self.config).declare()
        model.taps, model.lends_embedding = self.taps, self.lends_embedding
        model.lends_output = self.lends_output
        return model

    def weight_bytes(self, layers: range | None = None) -> int:
        model = self.declare()
        return self.precision.bytes_of(model.weights(layers or model.all_layers))


def describe_model(repository: Repository, options: EngineOptions) -> ModelSource:
    """From the config alone."""
    config = read_config(repository, options.hf_overrides or {}, MODEL_TYPES)
    family_config(config).declare()  # a bad config is refused before any weights are downloaded
    dtype = (config.get("dtype") or "bfloat16") if options.dtype == "auto" else options.dtype
    stored = "fp8" if config.get("quantization_config") else None
    experts = "fp4" if config.get("expert_dtype") == "fp4" else stored
    return ModelSource(config, None, Precision(dtype, options.quantization, (stored, experts)))


def open_model(repository: Repository, options: EngineOptions) -> ModelSource:
    source = describe_model(repository, options)
    if options.load_format == "dummy":
        source.precision = msgspec.structs.replace(source.precision, stored=(None, None))
        return source
    family, scheme = family_config(source.config), source.config.get("quantization_config") or {}
    index = {
        family.canonical_name(name.removeprefix(TEXT_PREFIX)): stored
        for name, stored in index_tensors(repository).items()
        if not name.startswith(VISION_PREFIXES)
    }
    block = checked(
        "weight_block_size", scheme.get("weight_block_size", (128, 128)), tuple[Positive, Positive]
    )
    source.index = index = pair_scales(index, block)
    _resolve_tying(source.config, source.declare(), index)
    model = source.declare()
    own = {
        name: each
        for name, each in index.items()
        if not _is_draft_layer(name, model, source.config)
    }
    check_tensors(repository.name, model.weights(model.all_layers), own, model.spare_prefixes)
    formats = {each.dtype for each in index.values()}
    fp8 = "fp8" if "fp8" in formats else None
    dtype = main_dtype(index) if options.dtype == "auto" else options.dtype
    source.precision = Precision(
        dtype, options.quantization, (fp8, "fp4" if "fp4" in formats else fp8)
    )
    return source


def _is_draft_layer(name: str, model: Decoder, config: dict[str, Any]) -> bool:
    layer, count = re.match(r"model\.layers\.(\d+)\.", name), config.get("num_nextn_predict_layers")
    beyond = int(layer[1]) - len(model.all_layers) if layer else -1
    return name.startswith("mtp.") or 0 <= beyond < (count or 0)


def _resolve_tying(config: dict[str, Any], model: Decoder, index: Index) -> None:
    """A tied matrix may be stored under either name, or both. Two that differ are not tied."""
    embedding, head = f"{model.embedding_name}.weight", f"{model.head_name}.weight"
    if not config["tie_word_embeddings"] or head not in index:
        return
    index.setdefault(embedding, index[head])
    reader = TensorReader(index)
    if torch.equal(*(reader.read(name, index[name].shape) for name in (embedding, head))):
        del index[head]
    else:
        config["tie_word_embeddings"] = False


def check_tensors(
    owner: str, weights: list[Weight], index: Index, spare_prefixes: Sequence[str] = ()
) -> None:
    expected = {name: shape for weight in weights for name, shape in weight.shapes().items()}
    if missing := expected.keys() - index.keys():
        raise ValueError(f"{owner} is missing tensors: {_some(missing)}")
    # Older checkpoints store RoPE's frequencies, which follow from the config.
    if unused := [
        name
        for name in index.keys() - expected.keys()
        if not (name.startswith(tuple(spare_prefixes)) or name.endswith(".rotary_emb.inv_freq"))
    ]:
        raise ValueError(f"{owner} has tensors that its config leaves unused: {_some(unused)}")
    indices = {each.name for each in weights if isinstance(each, Table) and each.below}
    for name, shape in expected.items():
        if index[name].shape != shape:
            raise ValueError(
                f"{owner}: {name} has shape {list(index[name].shape)}, "
                f"but the config implies {list(shape)}"
            )
        if not (index[name].is_float or name in indices):
            raise ValueError(f"{owner}: {name} has the unsupported type {index[name].dtype}")


def _some(names: Collection[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + rest
