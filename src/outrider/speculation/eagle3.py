"""Reads an EAGLE-3 head in any published layout, and checks that it fits its target."""

import logging
from typing import Any, Self

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.kv_transfer.config_key import config_key
from outrider.loading.gguf.model import GgufModel
from outrider.loading.index import Index
from outrider.loading.repository import Repository
from outrider.modeling.decoder import Decoder, Exports
from outrider.modeling.settings import completed
from outrider.models import families
from outrider.models.llama import Llama
from outrider.runner.source import WeightSource
from outrider.speculation.eagle3_head import Eagle3Config, Eagle3Head
from outrider.speculation.head import HeadDrafter, HeadMethod
from outrider.speculation.head_files import (
    check_fit,
    list_gguf_tensors,
    list_tensors,
    open_weights,
    read_config,
    take_target_ids,
)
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
        try:
            method = cls(*_read(repository, config, target))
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
    repository: Repository, wanted: SpeculativeConfig, target: Target
) -> tuple[WeightSource, Eagle3Config, list[int] | None]:
    model, gguf = target.model, repository.gguf
    stored, index = _from_gguf(gguf, model) if gguf else (read_config(repository), None)
    settings = stored | (stored.get("eagle_config") or {})
    _check_kind(settings)
    is_speculators = "transformer_layer_config" in stored
    layer = stored["transformer_layer_config"] if is_speculators else stored
    layer = _layer_config(layer)
    if index := index or list_tensors(repository, stored, target):
        index = _checked(index.replaced({r"^midlayer\.": "layers.0."}))
    has_fc = settings.get("use_aux_hidden_state", True)
    layers = len(model.all_layers)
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
    borrows = not (config.has_embedding and config.has_head and has_fc)
    is_misfit = borrows and layer["hidden_size"] != model.width
    width = layer["hidden_size"] if is_misfit else config.target_width
    check_fit(model, width, layer["vocab_size"], config.aux_layers, index if has_fc else None)
    target_ids = take_target_ids(config.draft_vocab_size, model, index, bool(gguf))
    scope = Eagle3Head(config, model).scope
    return open_weights(scope, index, repository, wanted, target.options), config, target_ids


def _from_gguf(gguf: GgufModel, target: Decoder) -> tuple[dict[str, Any], Index]:
    """The config.json that it was converted from, and its tensors."""
    if gguf.metadata.architecture != "eagle3":
        raise ValueError(f"its architecture is {gguf.metadata.architecture}, not eagle3")
    metadata = gguf.metadata.with_embedding((target.vocab_size, target.width))
    stored = Llama.from_gguf(metadata) | {
        AUX_LAYERS_KEY: metadata.get("target_layers", list[int]),
        "target_hidden_size": metadata.get("target_hidden_size", default=None),
        "draft_vocab_size": (metadata.shape("output.weight") or [None])[0],
        "norm_before_residual": metadata.get("norm_before_residual", bool, False),
        "norm_before_fc": metadata.get("norm_before_fc", bool, False),
    }
    names = {"attn_norm_2": "hidden_norm", "enc.output_norm.weight": "input_norm.weight"}
    layer = parse(_layer_config(stored), Llama, gguf.name)
    return stored, layer.deinterleaved(list_gguf_tensors(gguf, Llama.gguf_names | names))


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
        raise ValueError(f"its kind is {kind!r}, not EAGLE-3")
    if checked("outrider_format", settings.get("outrider_format", 0), int) > FORMAT_VERSION:
        raise ValueError("a newer Outrider wrote it; upgrade this one")
    for name, value in EAGLE3_SWITCHES.items():
        if settings.get(name, value) != value:
            raise ValueError(f"it is not an EAGLE-3 head: {name} is {settings[name]}")


def _checked(index: Index) -> Index:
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
