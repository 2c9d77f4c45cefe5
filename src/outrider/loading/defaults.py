"""transformers' defaults for what configs usually leave out, to save the seconds of importing it.

They decide the maths, and name a model in a KV store, so they have to be exactly transformers'.
Whatever is in doubt is left to it.
"""

from collections.abc import Callable
from typing import Any

from outrider.loading.index import FLOAT_TYPES

Config = dict[str, Any]

# What each kind of RoPE has to state, besides its base
STRETCHED = {"factor", "original_max_position_embeddings"}
ROPE_KEYS: dict[str, set[str]] = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "yarn": STRETCHED,
    "llama3": STRETCHED | {"low_freq_factor", "high_freq_factor"},
    "longrope": {"short_factor", "long_factor", "original_max_position_embeddings"},
}


def with_defaults(config: Config, model_type: str) -> Config | None:
    """None if it takes transformers. It may still lack a size, which parsing it will show."""
    dtype = config.get("dtype") or config.get("torch_dtype")
    try:
        config = {"architectures": None, "hidden_act": "silu"} | FAMILIES[model_type](config)
        rope = {"rope_type": "default"} | config["rope_parameters"]
        trained = "original_max_position_embeddings"
        layers = config.get("layer_types")
        is_sure = (
            rope.keys() >= ROPE_KEYS[rope["rope_type"]]
            and config.get(trained) in (None, rope.get(trained))
            and (layers is None or len(layers) == config["num_hidden_layers"])
            and dtype in (None, *FLOAT_TYPES)
        )
    except (LookupError, TypeError, ArithmeticError):  # transformers fills it in, or names it
        return None
    settled = {"model_type": model_type, "rope_parameters": rope, "dtype": dtype}
    return config | settled if is_sure else None


def _llama(config: Config) -> Config:
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return config | {"head_dim": size}


def _mistral(config: Config) -> Config:
    return {"sliding_window": 4096} | _llama(config)


def _qwen_window(config: Config) -> Config:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return config | {"sliding_window": window}


def _qwen2(config: Config) -> Config:
    config = _qwen_window(config)
    layers = config["num_hidden_layers"]
    full = config["max_window_layers"] if config["sliding_window"] else layers
    kinds = ["full_attention" if index < full else "sliding_attention" for index in range(layers)]
    return config | {"layer_types": config.get("layer_types") or kinds}


def _qwen3(config: Config) -> Config:
    return _qwen2(config) | {"head_dim": int(config.get("head_dim", 128))}


def _qwen3_moe(config: Config) -> Config:
    defaults = {"decoder_sparse_step": 1, "mlp_only_layers": []}
    return defaults | {"num_local_experts": config.get("num_experts")} | _qwen_window(config)


def _smollm3(config: Config) -> Config:
    every, layers = config.get("no_rope_layer_interval", 4), config["num_hidden_layers"]
    rotates = config.get("no_rope_layers") or [int((n + 1) % every > 0) for n in range(layers)]
    slides = config.get("use_sliding_window") and config["sliding_window"]
    kinds = ["sliding_attention" if slides and not each else "full_attention" for each in rotates]
    return config | {"no_rope_layers": rotates, "layer_types": config.get("layer_types") or kinds}


def _deepseek_v3(config: Config) -> Config:
    return {"num_nextn_predict_layers": 1} | config


FAMILIES: dict[str, Callable[[Config], Config]] = {
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": dict,
    "granite": dict,
    "granitemoe": dict,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "smollm3": _smollm3,
    "deepseek_v3": _deepseek_v3,
}
