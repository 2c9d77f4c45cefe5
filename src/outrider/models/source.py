"""A checkpoint that has been found and checked, in a form that can be sent to a stage."""

from collections.abc import Collection
from typing import Any

import msgspec
import torch

from outrider.checkpoint.config import read_config
from outrider.checkpoint.repository import Repository
from outrider.checkpoint.tensors import (
    FLOAT_TYPES,
    Index,
    TensorReader,
    index_tensors,
    main_dtype,
)
from outrider.layers.weights import Precision, Weight
from outrider.models import MODEL_TYPES, declare
from outrider.models.decoder import EMBEDDING, HEAD, Decoder
from outrider.options import EngineOptions


class ModelSource(msgspec.Struct):
    config: dict[str, Any]
    index: Index | None  # None stands for random weights
    dtype: str
    quantization: str | None
    taps: list[int] = []
    lends_embedding: bool = False

    @property
    def precision(self) -> Precision:
        return Precision.named(self.dtype, self.quantization)

    def declare(self) -> Decoder:
        model = declare(self.config)
        model.taps, model.lends_embedding = self.taps, self.lends_embedding
        return model

    def weight_bytes(self, layers: range | None = None) -> int:
        model = self.declare()
        return self.precision.bytes_of(model.weights(layers or model.all_layers))


def open_model(repository: Repository, options: EngineOptions) -> ModelSource:
    config = read_config(repository, options.hf_overrides or {}, MODEL_TYPES)
    declare(config)  # refuses a bad config before the weights are downloaded
    if options.load_format == "dummy":
        index, stored_dtype = None, config.get("dtype") or "bfloat16"
    else:
        index = index_tensors(repository)
        _resolve_tying(config, index)
        model = declare(config)
        check_tensors(repository.name, model.weights(model.all_layers), index)
        stored_dtype = main_dtype(index)
    dtype = stored_dtype if options.dtype == "auto" else options.dtype
    return ModelSource(config, index, dtype, options.quantization)


def _resolve_tying(config: dict[str, Any], index: Index) -> None:
    """A tied matrix may be stored under either name, or both. Two that differ are not tied."""
    embedding, head = f"{EMBEDDING}.weight", f"{HEAD}.weight"
    if not config["tie_word_embeddings"] or head not in index:
        return
    index.setdefault(embedding, index[head])
    reader = TensorReader(index)
    if torch.equal(*(reader.read(name, index[name].shape) for name in (embedding, head))):
        del index[head]
    else:
        config["tie_word_embeddings"] = False


def check_tensors(model_name: str, weights: list[Weight], index: Index) -> None:
    expected = {name: shape for weight in weights for name, shape in weight.shapes().items()}
    # Older checkpoints store RoPE's frequencies, which follow from the config.
    stored = {name for name in index if not name.endswith(".rotary_emb.inv_freq")}
    if missing := expected.keys() - stored:
        raise ValueError(f"{model_name} is missing tensors: {_some(missing)}")
    if unused := stored - expected.keys():
        raise ValueError(f"{model_name} has tensors that its config leaves unused: {_some(unused)}")
    for name, shape in expected.items():
        if index[name].shape != shape:
            raise ValueError(
                f"{model_name}: {name} has shape {list(index[name].shape)}, "
                f"but the config implies {list(shape)}"
            )
        if index[name].dtype not in FLOAT_TYPES.values():
            raise ValueError(f"{model_name}: {name} has the unsupported type {index[name].dtype}")


def _some(names: Collection[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + rest
