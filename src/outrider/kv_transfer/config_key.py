"""A model's config as a KV store's keys spell it.

It uses the names of config.json, never the code's. A setting counts only if it differs from its
default, so a family can learn a new one without orphaning what users have stored.

Format 1 first spelt out every setting that eleven model types had, in a fixed order. Those lists
are part of the format: never edit them, and add none.
"""

from typing import Any

import msgspec
from msgspec import Raw

from outrider.layers.rope import RopeSettings
from outrider.modeling.family import Config
from outrider.runner.families import parse_family

_COMMON = """vocab_size hidden_size num_hidden_layers max_position_embeddings rms_norm_eps
    tie_word_embeddings"""
_LLAMA = f"""{_COMMON} model_type hidden_act intermediate_size num_attention_heads
    num_key_value_heads rope_parameters head_dim attention_bias mlp_bias sliding_window
    layer_types"""
_DEEPSEEK = f"""{_COMMON} model_type hidden_act rope_parameters rope_interleave attention_bias
    num_attention_heads q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim
    intermediate_size mlp_bias first_k_dense_replace mlp_layer_types moe_intermediate_size
    n_routed_experts n_shared_experts num_experts_per_tok n_group topk_group topk_method
    norm_topk_prob routed_scaling_factor index_topk index_n_heads index_head_dim indexer_types
    index_topk_pattern index_topk_freq index_skip_topk_offset"""
_ALWAYS_SPELT = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _DEEPSEEK),
    "qwen3_moe": f"""{_LLAMA} num_local_experts num_experts_per_tok moe_intermediate_size
        norm_topk_prob decoder_sparse_step mlp_only_layers""",
    "minimax_m2": f"{_LLAMA} num_local_experts num_experts_per_tok",
    "deepseek_v4": f"""{_COMMON} num_attention_heads head_dim q_lora_rank o_groups o_lora_rank
        sliding_window layer_types compress_rates rope_parameters index_n_heads index_head_dim
        index_topk use_index_cache index_topk_pattern index_topk_freq mlp_layer_types
        moe_intermediate_size n_routed_experts n_shared_experts num_experts_per_tok scoring_func
        routed_scaling_factor swiglu_limit hc_mult hc_sinkhorn_iters hc_eps""",
}
_ROPE = """rope_theta rope_type partial_rotary_factor factor original_max_position_embeddings
    attention_factor low_freq_factor high_freq_factor beta_fast beta_slow mscale mscale_all_dim
    truncate llama_4_scaling_beta short_factor long_factor"""
# For listed settings that a family does not read and a config does not give. The rest are null.
_ABSENT = {
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk_freq": 1,
    "index_skip_topk_offset": 2,
}


def config_key(config: Config) -> Raw:
    names = _ALWAYS_SPELT.get(config["model_type"], "model_type")
    return _spell(parse_family(config), names, _ABSENT | config)


def _spell(settings: msgspec.Struct, always: str, unread: Config) -> Raw:
    values, changed = dict(unread), []
    for field in msgspec.structs.fields(settings):
        value = values[field.encode_name] = getattr(settings, field.name)
        has_factory = field.default_factory is not msgspec.NODEFAULT
        if value != (field.default_factory() if has_factory else field.default):
            changed.append(field.encode_name)
    names = (*always.split(), *sorted(changed))
    return Raw(msgspec.msgpack.encode({name: _nested(values.get(name)) for name in names}))


def _nested(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return _spell(value, _ROPE if isinstance(value, RopeSettings) else "", {})
    if isinstance(value, dict):
        return {key: _nested(value[key]) for key in sorted(value)}
    return value
