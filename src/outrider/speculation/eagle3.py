"""Reads an EAGLE-3 head in any published layout, and checks that it fits its target."""

import logging
import re
from typing import Any, Self

import torch

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.kv_transfer.config_key import config_key
from outrider.layers.precision import Precision
from outrider.loading.index import Index
from outrider.loading.listing import index_tensors, main_dtype
from outrider.loading.repository import Repository
from outrider.loading.tensors import TensorReader
from outrider.modeling.decoder import Decoder, Exports
from outrider.modeling.settings import completed
from outrider.models import families
from outrider.quant.schemes import read_scheme
from outrider.runner.source import WeightSource, check_tensors, fetch_if_alone
from outrider.speculation.eagle3_head import Eagle3Config, Eagle3Head
from outrider.speculation.head import HeadDrafter, HeadMethod
from outrider.speculation.method import DraftWorker, Target
from outrider.validation import checked, parse

logger = logging.getLogger("outrider")

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
# `outrider train-drafter` writes this under "outrider_format"; other tools' heads have none.
FORMAT_VERSION = 1
# NVIDIA's switches, at the values that make a head EAGLE-3.
EAGLE3_SWITCHES = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
}


def default_aux_layers(layers: int) -> list[int]:
    return sorted(min(max(each, 0), layers) for each in (2, layers // 2, layers - 3))


class Eagle3(HeadMethod, frozen=True, tag="eagle3"):
    config: Eagle3Config
    target_ids: list[int] | None  # of each row of a reduced vocabulary

    @classmethod
    def open(cls, config: SpeculativeConfig, target: Target) -> Self:
        assert config.model is not None
        repository = Repository(config.model, config.revision)
        options = target.options if target.will_run else target.options.replace(load_format="dummy")
        try:
            method = cls(*_read(repository, config, target.model, options))
        except ValueError as error:
            raise ValueError(f"speculative_config: the head {repository.name}: {error}") from None
        layers = ", ".join(map(str, method.config.aux_layers))
        logger.info("EAGLE-3 drafts from the inputs of layers %s", layers)
        return method

    @property
    def exports(self) -> Exports:
        return Exports(tuple(self.config.aux_layers))

    def declare(self, target: Decoder, options: EngineOptions) -> DraftWorker:
        config = self.config
        settings = {  # these keys are part of the KV store's format
            "layer": config_key(config.layer),
            "taps": config.aux_layers,
            "target_width": config.target_width,
            "draft_vocab_size": config.draft_vocab_size,
            "has_fc": config.has_fc,
            "has_embedding": config.has_embedding,
            "has_head": config.has_head,
            "norm_before_fc": config.norm_before_fc,
            "fc_norm": config.fc_norm,
            "norm_before_residual": config.norm_before_residual,
            "norm_output": config.norm_output,
            "logit_scale": config.logit_scale,
        }
        head = Eagle3Head(config, target)
        return HeadDrafter(self.source, head, target.vocab_size, options, settings, self.target_ids)


def _read(
    repository: Repository, wanted: SpeculativeConfig, target: Decoder, options: EngineOptions
) -> tuple[WeightSource, Eagle3Config, list[int] | None]:
    if repository.gguf:
        raise ValueError("a GGUF file holds a whole model; its method is draft_model")
    stored = repository.read_json("config.json")
    if stored is None:
        raise ValueError("it has no config.json")
    settings = stored | (stored.get("eagle_config") or {})
    _check_kind(settings)
    is_speculators = "transformer_layer_config" in stored
    layer = stored["transformer_layer_config"] if is_speculators else stored
    layer = _layer_config(layer)
    index = None if options.load_format == "dummy" else _index(repository, stored)
    has_fc = settings.get("use_aux_hidden_state", True)
    layers = len(target.all_layers)
    aux_layers = wanted.eagle_aux_hidden_state_layer_ids or _aux_layers(stored, layers)
    found = {
        "layer": layer,
        "aux_layers": sorted(aux_layers) if has_fc else [layers],
        "target_width": settings.get("target_hidden_size") or layer["hidden_size"],
        "draft_vocab_size": settings.get("draft_vocab_size") or layer["vocab_size"],
        "has_fc": has_fc,
        "has_embedding": index is not None and "embed_tokens.weight" in index,
        "has_head": index is None or "lm_head.weight" in index,
    }
    given = {key: value for key, value in settings.items() if value is not None}
    # Where the key is absent, each layout's own loader in vLLM decides.
    config = parse(
        {"norm_before_residual": is_speculators} | given | found, Eagle3Config, "config.json"
    )
    _check_fit(config, target, index)
    target_ids = _target_ids(config, target, index)
    head = Eagle3Head(config, target)
    layouts = check_tensors("it", head.scope.weights, index) if index else {}
    fetch_if_alone(head.scope.weights, index, options)
    stored_dtype = main_dtype(index) if index else "bfloat16"
    dtype = stored_dtype if options.dtype == "auto" else options.dtype
    precision = Precision(dtype, wanted.quantization or options.quantization, layouts)
    return WeightSource(index, precision), config, target_ids


def _layer_config(layer: dict[str, Any]) -> dict[str, Any]:
    if "kv_lora_rank" in layer:  # its MLP is dense, whatever the keys copied from its target say
        dense = {"moe_intermediate_size": 2048, "first_k_dense_replace": 10**6}
        return completed(families()["deepseek_v3"], dense | layer, {"first_k_dense_replace": 10**6})
    kind = "qwen3" if layer.get("model_type") == "qwen3" else "llama"
    types, window = layer.get("layer_types"), {}
    slides = types[0] == "sliding_attention" if types else layer.get("use_sliding_window")
    if slides and layer.get("sliding_window"):
        kind = "mistral" if kind == "llama" else kind
        window = {"use_sliding_window": True, "max_window_layers": 0, "layer_types": None}
    return completed(families()[kind], layer, window)


def _check_kind(settings: dict[str, Any]) -> None:
    if (kind := settings.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"its kind is {kind!r}, and only EAGLE-3 heads are supported")
    if checked("outrider_format", settings.get("outrider_format", 0), int) > FORMAT_VERSION:
        raise ValueError("a newer Outrider wrote it; upgrade this one")
    for name, value in EAGLE3_SWITCHES.items():
        if settings.get(name, value) != value:
            raise ValueError(f"it is not an EAGLE-3 head: {name} is {settings[name]}")


def _index(repository: Repository, config: dict[str, Any]) -> Index:
    def declared_name(name: str) -> str | None:
        if name == "t2d" or name.startswith("verifier_"):  # these serve only training
            return None
        return re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model."))

    index = index_tensors(repository, read_scheme(config)).renamed(declared_name)
    if "mask_hidden" in index:
        raise ValueError("it is a parallel drafter (P-EAGLE), which is not supported")
    if "layers.0.hidden_norm.weight" not in index:
        looks_like = "an EAGLE-1 or EAGLE-2 head" if "fc.weight" in index else "something else"
        raise ValueError(f"it is not an EAGLE-3 head, as it has no hidden_norm, but {looks_like}")
    return index


def _aux_layers(stored: dict[str, Any], layers: int) -> list[int]:
    """The layers whose inputs it takes."""
    nested = stored.get("eagle_config") or {}
    if aux_layers := stored.get(AUX_LAYERS_KEY):
        return checked(AUX_LAYERS_KEY, aux_layers, list[int])
    if aux_layers := checked(AUX_LAYERS_KEY, nested.get(AUX_LAYERS_KEY) or [], list[int]):
        # SpecForge counts layers' outputs and starts at 1; others count inputs, under the same key.
        counts_outputs = aux_layers[0] == 1
        logger.warning(
            "the head's auxiliary layers %s are taken to mean their %s; if few drafts are "
            "accepted, set %s in speculative_config",
            aux_layers,
            "outputs" if counts_outputs else "inputs",
            AUX_LAYERS_KEY,
        )
        return [each + counts_outputs for each in aux_layers]
    return checked("layer_ids", nested.get("layer_ids") or default_aux_layers(layers), list[int])


def _check_fit(config: Eagle3Config, target: Decoder, index: Index | None) -> None:
    width, vocab_size = config.layer["hidden_size"], config.layer["vocab_size"]
    borrows = not (config.has_embedding and config.has_head and config.has_fc)
    differences = []
    if config.target_width != target.width or (borrows and width != target.width):
        differences.append(
            f"it is made for a hidden size of {config.target_width if not borrows else width}, "
            f"and the model's is {target.width}"
        )
    if vocab_size != target.vocab_size:
        differences.append(
            f"it is made for a vocabulary of {vocab_size}, and the model's is {target.vocab_size}"
        )
    if not all(0 <= each <= len(target.all_layers) for each in config.aux_layers):
        differences.append(
            f"it reads layers {config.aux_layers}, and the model has {len(target.all_layers)}"
        )
    if index and "fc.weight" in index.tensors and config.has_fc:
        expected = index.tensors["fc.weight"].shape[-1] // config.target_width
        if expected != len(config.aux_layers):
            differences.append(
                f"it takes {expected} hidden states, and {len(config.aux_layers)} are named"
            )
    if differences:
        raise ValueError(f"it does not fit the model: {'; '.join(differences)}")


def _target_ids(config: Eagle3Config, target: Decoder, index: Index | None) -> list[int] | None:
    """`d2t` holds each draft id's distance to its target id."""
    size, ids = config.draft_vocab_size, torch.arange(config.draft_vocab_size)
    if index and "d2t" in index:
        if index.tensors["d2t"].shape != (size,):
            raise ValueError(f"d2t does not have one entry for each of its {size} tokens")
        ids = ids + TensorReader(index).read_any("d2t", (size,)).long()
        del index.tensors["d2t"]
    if size == target.vocab_size:
        return None
    if ids.min() < 0 or ids.max() >= target.vocab_size:
        raise ValueError(f"its vocabulary has ids outside the model's {target.vocab_size}")
    if not config.has_head:
        raise ValueError("it has a reduced vocabulary, but no lm_head for it")
    return ids.tolist()
