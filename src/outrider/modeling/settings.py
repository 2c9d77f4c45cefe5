"""From a config.json as someone wrote it to the one that a family parses.

Nothing here asks transformers, whose defaults and conversions change between versions. The tests
hold the two together.
"""

import re
from typing import Any

from outrider.layers.rope import RopeSettings
from outrider.loading.config import merge_config
from outrider.loading.index import FLOAT_TYPES
from outrider.modeling.family import Config, Family

# Keys that no family's maths depends on, or that other parts of the engine read
HARMLESS = re.compile(
    r"""_.* | architectures | model_type | auto_map | transformers_\w+ | unsloth_\w+ | name_or_path
    | (torch_)?dtype | quantization_config | expert_dtype | num_nextn_predict_layers | dspark_\w+
    | \w*_token_(ids?|index) | \w*(dropout|pdrop|_loss_coef|_loss_alpha|_jitter_noise) | seq_aux
    | initializer_range | pretraining_tp | ep_size | use_cache | cache_implementation | use_bfloat16
    | output_(attentions|hidden_states|router_logits|scores) | return_dict\w* | torchscript
    | gradient_checkpointing | chunk_size_feed_forward | tf_legacy_loss | attn_implementation
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params
    | tokenizer_class | prefix | is_decoder | tie_encoder_decoder | num_logits_to_keep
    | (vision|audio|image|video|mm|spatial)_\w+ | is_llama_config | transformers\.js_config
    | (min|max)_length | max_new_tokens | do_sample | temperature | top_[kp] | typical_p
    | num_beam\w+ | early_stopping | \w+_penalty | \w*no_repeat_ngram_size | num_return_sequences
    | bad_words_ids | \w*suppress_tokens | remove_invalid_values
    | rope_theta | rope_parameters | partial_rotary_factor | original_max_position_embeddings
    | text_type | llama_4_scaling | num_mtp_layers""",
    re.VERBOSE,
)
# Multimodal RoPE gives each axis of an image some frequencies. Text has one position on them all.
HARMLESS_IN_ROPE = {"mrope_section", "mrope_interleaved", "interleaved", "max_position_embeddings"}
ASSUMED_BY_ALL: Config = {
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "is_causal": True,
    "pruned_heads": {},
}
OTHER_FLOAT_NAMES = {"half": "float16", "float": "float32"}


def completed(family: type[Family], stored: Config, overrides: Config) -> Config:
    """In today's spelling, with the family's model type and defaults."""
    aliases, defaults = _inherited(family, "aliases"), _inherited(family, "defaults")
    config = merge_config(_respelt(stored, aliases), _respelt(overrides, aliases))
    for key, value in (ASSUMED_BY_ALL | _inherited(family, "assumed")).items():
        if config.get(key) not in (None, value):
            raise ValueError(f"config.json: {key} is {config[key]!r}; only {value!r} is supported")
    dtype = config.get("dtype") or config.get("torch_dtype")
    dtype = OTHER_FLOAT_NAMES.get(str(dtype), dtype)
    config = {"architectures": None} | defaults | config
    config |= {"model_type": family.model_type, "dtype": dtype if dtype in FLOAT_TYPES else None}
    try:
        config = family.complete(config | {"rope_parameters": config["rope_parameters"] or {}})
        config["rope_parameters"] = _rope(config, defaults.get("rope_parameters"))
    except KeyError as error:
        raise ValueError(f"config.json: missing required field {error.args[0]}") from None
    except (TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise ValueError(f"config.json: a value does not fit its key: {error}") from None
    for key in ("layer_types", "mlp_layer_types"):
        given, layers = config.get(key), config.get("num_hidden_layers")
        if key in family.__struct_fields__ and isinstance(given, list) and len(given) != layers:
            raise ValueError(f"config.json: {key} has {len(given)} entries for {layers} layers")
    return config


def unknown_keys(family: type[Family], config: Config) -> list[str]:
    """Of a completed config."""
    known = {*family.__struct_fields__, *ASSUMED_BY_ALL}
    for base in map(vars, family.__mro__):
        known |= {*base.get("assumed", ()), *base.get("other_keys", "").split()}
    found = [k for k, v in config.items() if not (v is None or k in known or HARMLESS.fullmatch(k))]
    rope = config["rope_parameters"] or {}
    sets = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    in_rope = {key for each in sets for key, value in each.items() if value is not None}
    in_rope -= {*RopeSettings.__struct_fields__, *HARMLESS_IN_ROPE, "type"}
    return found + [f"rope_parameters.{key}" for key in sorted(in_rope)]


def _inherited(family: type[Family], name: str) -> Config:
    return {k: v for base in reversed(family.__mro__) for k, v in vars(base).get(name, {}).items()}


def _respelt(config: Config, aliases: dict[str, str]) -> Config:
    given = {new: config[old] for old, new in aliases.items() if config.get(old) is not None}
    return {key: value for key, value in config.items() if key not in aliases} | given


def _rope(config: Config, defaults: Config | None) -> Any:
    """A family with no defaults has no RoPE, or one with sets has completed those itself."""
    rope = config["rope_parameters"]
    if any(isinstance(each, dict) for each in rope.values()):
        return {kind: _rope(config | {"rope_parameters": x}, {}) for kind, x in rope.items()}
    if defaults is None:
        return None
    rope = {"rope_type": "default"} | defaults | rope
    if rope["rope_type"] in ("mrope", None):
        rope["rope_type"] = "default"
    if rope["rope_type"] in ("linear", "dynamic", "llama3") and "factor" not in rope:
        raise KeyError("rope_parameters.factor")
    if rope["rope_type"] in ("llama3", "yarn", "longrope"):
        trained = "original_max_position_embeddings"
        rope[trained] = config.get(trained) or rope.get(trained, config["max_position_embeddings"])
    return rope
