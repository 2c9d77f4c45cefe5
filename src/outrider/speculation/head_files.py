"""What reading a head takes, whatever its kind."""

from typing import Any

import torch
from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.layers.precision import Precision
from outrider.layers.scope import Scope
from outrider.loading.gguf.model import GgufModel
from outrider.loading.gguf.names import GgufNames
from outrider.loading.index import Index
from outrider.loading.listing import index_tensors, main_dtype
from outrider.loading.repository import Repository
from outrider.loading.tensors import TensorReader
from outrider.modeling.decoder import Decoder
from outrider.quant.schemes import read_scheme
from outrider.runner.source import (
    ModelSource,
    WeightSource,
    check_tensors,
    fetch_if_alone,
    planned_layouts,
)
from outrider.speculation.method import Target


def kind_of_head(repository: Repository) -> str | None:
    """The method that runs it, if it is plainly a head and not a model."""
    if repository.gguf:
        architecture = repository.gguf.metadata.architecture
        return architecture if architecture in ("eagle3", "dflash") else None
    stored = repository.read_json("config.json") or {}
    names = f"{stored.get('architectures')} {stored.get('speculators_model_type')}".lower()
    return next((kind for kind in ("eagle3", "dflash", "dspark") if kind in names), None)


def read_config(repository: Repository) -> dict[str, Any]:
    if (stored := repository.read_json("config.json")) is None:
        raise ValueError("it has no config.json")
    return stored


def list_tensors(repository: Repository, stored: dict[str, Any], target: Target) -> Index | None:
    """None if they are not needed."""
    if not target.will_run or target.options.load_format == "dummy":
        return None
    index = index_tensors(repository, read_scheme(stored))
    for_training = ("t2d", "verifier_")
    return index.renamed(lambda x: None if x.startswith(for_training) else x.removeprefix("model."))


def list_gguf_tensors(gguf: GgufModel, names: GgufNames) -> Index:
    return gguf.index(names | {"fc.weight": "fc.weight"}).replaced({r"^model\.": ""})


def open_weights(
    scope: Scope,
    index: Index | None,
    repository: Repository,
    wanted: SpeculativeConfig,
    options: EngineOptions,
) -> WeightSource:
    layouts = check_tensors("it", scope.weights, index, scope.spare_prefixes) if index else {}
    fetch_if_alone(scope.weights, index, options)
    stored = (
        repository.gguf.dtype if repository.gguf else main_dtype(index) if index else "bfloat16"
    )
    dtype = stored if options.dtype == "auto" else options.dtype
    precision = Precision(dtype, wanted.quantization or options.quantization, layouts)
    return WeightSource(None if options.load_format == "dummy" else index, precision)


def weights_among(
    source: ModelSource, model: Decoder, scope: Scope, name: str
) -> WeightSource | None:
    """Those of a head that is stored with its model, if they are there."""
    index, precision, layouts = None, source.precision, {}
    if source.index is not None:
        index = source.index.renamed(lambda x: x if x.startswith(scope.prefix) else None)
        if not index.tensors:
            return None
        layouts = check_tensors(name, scope.weights, index, scope.spare_prefixes)
    elif precision.layouts:  # it is only being sized up
        layouts = planned_layouts(read_scheme(source.config), model.config, scope.weights)
    return WeightSource(index, replace(precision, layouts=precision.layouts | layouts))


def check_fit(
    target: Decoder, width: int, vocab_size: int, aux_layers: list[int], index: Index | None
) -> None:
    differences, layers = [], len(target.all_layers)
    if width != target.width:
        differences.append(
            f"it is made for a hidden size of {width}, and the model's is {target.width}"
        )
    if vocab_size != target.vocab_size:
        differences.append(
            f"it is made for a vocabulary of {vocab_size}, and the model's is {target.vocab_size}"
        )
    if not all(0 <= each <= layers for each in aux_layers):
        differences.append(f"it reads layers {aux_layers}, and the model has {layers}")
    fc = index.tensors.get("fc.weight") if index and not differences else None
    if fc and fc.shape and (expected := fc.shape[-1] // width) != len(aux_layers):
        differences.append(f"it takes {expected} hidden states, and {len(aux_layers)} are named")
    if differences:
        raise ValueError(f"it does not fit the model: {'; '.join(differences)}")


def take_target_ids(
    size: int, target: Decoder, index: Index | None, is_gguf: bool
) -> list[int] | None:
    """Of each row of a reduced vocabulary. `d2t` holds each one's distance from its row, or in
    GGUF the ids themselves."""
    ids = torch.arange(size)
    if index and "d2t" in index:
        if index.tensors["d2t"].shape != (size,):
            raise ValueError(f"d2t does not have one entry for each of its {size} tokens")
        ids = TensorReader(index).read_any("d2t", (size,)).long() + (0 if is_gguf else ids)
        del index.tensors["d2t"]
    if size == target.vocab_size:
        return None
    if ids.min() < 0 or ids.max() >= target.vocab_size:
        raise ValueError(f"its vocabulary has ids outside the model's {target.vocab_size}")
    if index and "lm_head.weight" not in index:
        raise ValueError("it has a reduced vocabulary, but no lm_head for it")
    return ids.tolist()
