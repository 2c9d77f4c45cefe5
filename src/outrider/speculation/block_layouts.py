"""Reads a block head in any published layout."""

import logging
from typing import Any

from outrider.loading.gguf.model import GgufModel
from outrider.loading.gguf.names import GgufNames
from outrider.loading.index import Index
from outrider.loading.repository import Repository
from outrider.modeling.block_head import BlockConfig
from outrider.modeling.decoder import Decoder
from outrider.modeling.family import Config
from outrider.modeling.settings import completed
from outrider.models.qwen3 import Qwen3
from outrider.speculation.head_files import check_fit, list_gguf_tensors, list_tensors, read_config
from outrider.speculation.method import Target
from outrider.validation import checked, parse

logger = logging.getLogger("outrider")

# What `speculators` takes a key to be where it is absent, by its kind of head
SPECULATORS_DEFAULTS: dict[str, Config] = {
    "dflash": {},
    "dflash2": {"conv_kernel_size": 2, "selector_rank": 256, "sliding_window_non_causal": True},
    "dspark": {"markov_rank": 256, "sample_from_anchor": True},
}
ASSUMED = {"markov_head_type": "vanilla", "rope_is_neox_style": True}
GGUF_NAMES: GgufNames = {
    "enc.output_norm.weight": "hidden_norm.weight",
    **{f"markov_w{n}.weight": f"markov_head.markov_w{n}.weight" for n in (1, 2)},
    **{f"conf_proj.{x}": f"confidence_head.proj.{x}" for x in ("weight", "bias")},
    "selector_hidden.weight": "candidate_selector.hidden_projection.weight",
    "selector_predecessor.weight": "candidate_selector.predecessor_codebook.weight",
    "selector_successor.weight": "candidate_selector.successor_codebook.weight",
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
}
# DeepSeek keeps these in the first or the last of the head's layers.
OWN_NAMES = {
    r"^mtp\.\d+\.main_proj": "mtp.fc",
    r"^mtp\.\d+\.main_norm": "mtp.hidden_norm",
    r"^mtp\.\d+\.(?=norm\.|hc_head_|markov_head|confidence_head|emb|head\.)": "mtp.",
    r"^mtp\.(?=\d)": "mtp.layers.",
}
OWN_LAYERS = 3


def read_block_head(repository: Repository, target: Target) -> tuple[BlockConfig, Index | None]:
    model = target.model
    if repository.gguf:
        settings, index = _from_gguf(repository.gguf, model)
    else:
        stored = read_config(repository)
        settings, listed = _from_config(stored), list_tensors(repository, stored, target)
        if listed and (repository.folder / "mask_embedding.pt").exists():
            raise ValueError(
                "its mask_embedding.pt is not supported; its GGUF file has that built in"
            )
        index = listed and listed.replaced({"_codebook$": "_codebook.weight"})
    found = {
        "has_embedding": "embed_tokens.weight",
        "has_head": "lm_head.weight",
        "has_confidence": "confidence_head.proj.weight",
        "has_confidence_bias": "confidence_head.proj.bias",
    }
    settings |= {key: bool(index and name in index) for key, name in found.items()}
    # Gemma's embeddings are stored small, and its heads were trained on them at full size.
    gain = model.width**0.5 if model.config.model_type.startswith("gemma") else 1.0
    defaults = {"draft_vocab_size": model.vocab_size, "input_embedding_scale": gain}
    config = parse(defaults | _given(settings), BlockConfig, "its settings")
    config.has_head |= config.draft_vocab_size != model.vocab_size
    sizes = config.layer or {"hidden_size": model.width, "vocab_size": model.vocab_size}
    check_fit(model, sizes["hidden_size"], sizes["vocab_size"], config.aux_layers, index)
    return config, index


def read_own_head(config: Config, index: Index | None) -> tuple[BlockConfig, Index | None]:
    """The DSpark head among a model's own tensors."""
    keys = {
        key.removeprefix("dspark_"): x for key, x in config.items() if key.startswith("dspark_")
    }
    index = index and index.replaced(OWN_NAMES)
    layers = {
        x.split(".")[2] for x in (index.tensors if index else ()) if x.startswith("mtp.layers.")
    }
    settings = keys | {
        "prefix": "mtp.",
        "num_layers": len(layers) or OWN_LAYERS,
        "aux_layers": _inputs_after(keys.get("target_layer_ids")),
        "mask_token_id": keys.get("noise_token_id"),
        "sample_from_anchor": True,
        "draft_vocab_size": config["vocab_size"],
        "has_confidence": index is None or "mtp.confidence_head.proj.weight" in index,
        "has_confidence_bias": bool(index and "mtp.confidence_head.proj.bias" in index),
    }
    return parse(settings, BlockConfig, "config.json's dspark_ keys"), index


def _from_config(stored: Config) -> Config:
    keys = _given(stored) | _given(
        checked("dflash_config", stored.get("dflash_config") or {}, Config)
    )
    for key, value in ASSUMED.items():
        if keys.get(key, value) != value:
            raise ValueError(f"{key} is {keys[key]!r}; only {value!r} is supported")
    layer = _layer(keys.get("transformer_layer_config") or stored, keys)
    found = {"layer": layer, "num_layers": layer["num_hidden_layers"], "prefix": ""}
    if "transformer_layer_config" in keys:
        if (kind := keys.get("speculators_model_type")) not in SPECULATORS_DEFAULTS:
            raise ValueError(f"its kind is {kind!r}, not DFlash, DFlash2 or DSpark")
        keys = {"block_size": 8, "sample_from_anchor": False} | SPECULATORS_DEFAULTS[kind] | keys
        return (
            keys
            | found
            | {
                "aux_layers": keys.get("aux_hidden_state_layer_ids"),
                "is_causal": False if keys.get("sliding_window_non_causal") else None,
                "is_anchored": True,
            }
        )
    is_dspark = "dspark" in str(keys.get("architectures")).lower() or "markov_rank" in keys
    defaults = {"block_size": 16, "sample_from_anchor": is_dspark, "is_causal": keys.get("causal")}
    taps = keys.get("target_layer_ids") or _spread(keys, layer["num_hidden_layers"])
    return defaults | keys | found | {"aux_layers": _inputs_after(taps)}


def _layer(stored: Config, keys: Config) -> Config:
    """Qwen3's layers, whichever model the config was copied from."""
    if not {"hidden_size", "num_attention_heads", "num_hidden_layers"} <= stored.keys():
        raise ValueError("its config.json does not give the sizes of its layers")
    own = {key: value for key, value in stored.items() if key != "is_causal"}
    if own.get("model_type") != "qwen3" and not own.get("head_dim"):
        own["head_dim"] = own["hidden_size"] // own["num_attention_heads"]
    if keys.get("use_swa"):
        own["layer_types"] = ["sliding_attention"] * own["num_hidden_layers"]
    own["sliding_window"] = keys.get("swa_window_size") or own.get("sliding_window")
    own["use_sliding_window"] = "sliding_attention" in (own.get("layer_types") or ())
    return completed(Qwen3, own, {})


def _from_gguf(gguf: GgufModel, target: Decoder) -> tuple[Config, Index | None]:
    if gguf.metadata.architecture != "dflash":
        raise ValueError(f"its architecture is {gguf.metadata.architecture}, not dflash")
    metadata = gguf.metadata.with_embedding((target.vocab_size, target.width))
    markov = metadata.shape("markov_w1.weight")
    metadata.get("has_confidence_head", bool, False)  # which the tensors repeat
    metadata.assume("hyper_connection.single_pass", False)
    settings = {
        "num_layers": metadata.get("block_count"),
        "aux_layers": metadata.get("target_layers", list[int]),
        "block_size": metadata.get("block_size", default=16),
        "mask_token_id": gguf.vocabulary.mask_token_id,
        "sample_from_anchor": metadata.get("sample_from_anchor", bool, bool(markov)),
        "draft_vocab_size": (metadata.shape("d2t") or [None])[0],
        "markov_rank": markov[1] if markov else 0,
        "is_causal": metadata.get("attention.causal", bool, None),
        "input_embedding_scale": metadata.get("embedding_scale", float, None),
        "attention_value_scale": metadata.get("attention.value_scale", float, None),
        "output_multiplier": metadata.get("logit_scale", float, None),
        "final_logit_softcapping": metadata.get("final_logit_softcapping", float, None),
    }
    for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"):
        settings[key] = metadata.get(key, default=None)
    if metadata.count("hyper_connection.count"):  # its layers are of the target's kind
        return settings, list_gguf_tensors(gguf, target.config.gguf_names | GGUF_NAMES)
    layer = Qwen3.from_gguf(metadata) | {"layer_types": metadata.layer_types(0)}
    layer["hidden_act"] = metadata.get("hidden_activation", str, "silu")
    if unknown := metadata.unread():
        logger.warning("The head's %s are ignored, so fewer drafts may hold", ", ".join(unknown))
    settings["layer"] = _layer(layer | {"model_type": "qwen3"}, {})
    return settings, list_gguf_tensors(gguf, Qwen3.gguf_names | GGUF_NAMES)


def _spread(keys: Config, count: int) -> list[int]:
    """DFlash's own choice, where a config names no layers."""
    layers = checked("num_target_layers", keys.get("num_target_layers"), int)
    if count == 1:
        return [layers // 2]
    return [round(1 + index * (layers - 4) / (count - 1)) for index in range(count)]


def _inputs_after(outputs: Any) -> list[int]:
    return [each + 1 for each in checked("target_layer_ids", outputs, list[int])]


def _given(settings: Config) -> Config:
    return {key: value for key, value in settings.items() if value is not None}
