"""Tiny random checkpoints, and transformers in float32 as their oracle."""

import copy
import zlib
from pathlib import Path
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

from support.helpers import edit_json

VOCAB = 512
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
LONGROPE = {  # for heads of 16, of which 12 rotate
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "factor": 2.0,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.2, 2.0, 4.0, 8.0, 16.0, 32.0],
}
MULTIPLIERS = {
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.17,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.8,
}
FAMILIES = {
    "llama": {"head_dim": 32, "rope_parameters": LLAMA3_ROPE},
    "mistral": {"sliding_window": 37},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "granite": MULTIPLIERS,
    "phi3": {
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 1024,
        "sliding_window": 45,
    },
    "smollm3": {"no_rope_layer_interval": 2},
}
WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
WINDOWS["layer_types"] *= 2
TWO_ROPES = {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    }
}
GEMMA = WINDOWS | {"head_dim": 32, "tie_word_embeddings": True, "final_logit_softcapping": 8.0}
GEMMA4 = GEMMA | {"rope_parameters": None, "global_head_dim": 64, "hidden_size_per_layer_input": 0}
GEMMA4_EDGE = {
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "use_double_wide_mlp": True,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}
EXPERTS = {"moe_intermediate_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 3}
MLA = EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 0.7},
}
# With few heads, many scores are exactly 0, and transformers breaks those ties arbitrarily.
INDEXER = {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 8}
LOCAL_EXPERTS = {"intermediate_size": 32, "num_local_experts": 8, "num_experts_per_tok": 2}
SPARSE_FAMILIES = {
    "granitemoe": MULTIPLIERS | LOCAL_EXPERTS | {"num_experts_per_tok": 3},
    "mixtral": LOCAL_EXPERTS,
    "qwen3_moe": {
        "head_dim": 32,
        "moe_intermediate_size": 32,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "minimax_m2": {
        "head_dim": 32,
        "intermediate_size": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rotary_dim": 16,
    },
    "deepseek_v2": MLA | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": MLA,
    "deepseek_v32": MLA | INDEXER,
    "glm_moe_dsa": MLA | INDEXER | {"index_topk_pattern": "FFSSFS"},
    "deepseek_v4": EXPERTS
    | INDEXER
    | {
        "intermediate_size": 32,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 96,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 16,
        "compress_ratios": [0, 4, 128, 4, 128, 4],
        "num_hash_layers": 2,
        "swiglu_limit": 1.5,  # low enough to be hit
        "rope_parameters": YARN,
    },
}
# Three value heads for each key head, and unequal sizes, so that a wrong order or a transposed
# state shows. transformers' MTP takes its norms from the last layer, which has to be attention.
DELTA = {
    "head_dim": 64,
    "full_attention_interval": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
DELTA_MOE = DELTA | {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
HYBRIDS = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA_MOE,
    "qwen3_next": DELTA_MOE,
    "qwen4_exp_text": DELTA_MOE
    | {
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 32,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 200,
        "split_ngram_parts": 4,
        "eos_token_id": VOCAB - 1,
    },
    "nemotron_h": EXPERTS
    | {
        "hybrid_override_pattern": "MEM*-E",
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "n_groups": 2,
        "chunk_size": 32,
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 32,
        "routed_scaling_factor": 2.5,
        "rope_parameters": None,
    },
    "glm5_next": MLA
    | INDEXER
    | {
        "qk_rope_head_dim": 0,
        "rope_parameters": None,
        "rms_norm_eps": 1e-3,
        "index_topk": 32,
        "index_kpool": 4,
        "layer_types": ["linear_attention", "linear_attention", "indexed_attention"] * 2,
        "mlp_layer_types": ["dense"] + ["sparse"] * 5,
        "linear_num_heads": 4,
        "linear_head_dim": 32,
        "swiglu_limit": 1.5,
    },
}
SOME_DENSE = {"mlp_layer_types": ["dense"] + ["sparse"] * 5}
LATER_FAMILIES = {
    "gemma2": GEMMA | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | TWO_ROPES | {"query_pre_attn_scalar": 24},
    "gemma4_text": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
    | {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gpt_oss": LOCAL_EXPERTS
    | WINDOWS
    | {"head_dim": 32, "swiglu_limit": 1.5}
    | {"rope_parameters": YARN | {"rope_theta": 1.5e5, "truncate": False}},
    "glm4_moe": EXPERTS
    | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "glm4_moe_lite": MLA | {"rope_parameters": COMMON["rope_parameters"]},
    "llama4_text": LOCAL_EXPERTS
    | {"head_dim": 32, "intermediate_size_mlp": 128, "interleave_moe_layer_step": 2}
    | {
        "attention_chunk_size": 40,
        "floor_scale": 50,
        "attn_scale": 0.4,
        "no_rope_layer_interval": 3,
    }
    | {"rope_parameters": LLAMA3_ROPE},
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": YARN
        | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "olmo2": {},
    "olmo3": WINDOWS | TWO_ROPES,
    "muse_glimmer": {"head_dim": 32, "sliding_window": 21, "qk_scale_factor": 1.7}
    | {"output_multiplier": 0.8, "final_logit_softcapping": 8.0, "post_norm_eps": 1e-2},
    "mimo": {},
    "mimo_v2_flash": EXPERTS
    | WINDOWS
    | {"head_dim": 48, "v_head_dim": 32, "rope_parameters": None},
    "step3p7": EXPERTS
    | WINDOWS
    | TWO_ROPES
    | SOME_DENSE
    | {"head_dim": 32, "num_sliding_attention_heads": 8, "share_expert_dim": 64, "pad_token_id": 1}
    | {"swiglu_limits": [0, 0, 0.7, 1.5, 0, 1], "swiglu_limits_shared": [1, 0, 1.2, 0, 0.5, 0]}
    | {"moe_router_scaling_factor": 2.0},
    "minimax_m3_vl": LOCAL_EXPERTS
    | SOME_DENSE
    | {"head_dim": 32, "dense_intermediate_size": 128, "shared_intermediate_size": 32}
    | {"index_n_heads": 2, "index_head_dim": 32, "index_block_size": 8, "index_topk_blocks": 4}
    | {"layer_types": ["full_attention"] + ["indexed_attention"] * 5, "swiglu_limit": 1.5}
    | {"rope_parameters": COMMON["rope_parameters"] | {"partial_rotary_factor": 0.5}},
    "kimi_linear": {key: MLA[key] for key in MLA.keys() - {"n_routed_experts"}}
    | {
        "num_local_experts": 8,
        "linear_num_heads": 4,
        "linear_head_dim": 32,
        "rope_parameters": None,
    }
    | {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2},
}
# The tests of the maths and of promise 1 take their families from here.
EVERY_FAMILY = FAMILIES | SPARSE_FAMILIES | HYBRIDS | LATER_FAMILIES
# transformers has no class for these, whose code subclasses another's and changes nothing.
STAND_INS = {"mimo": ("qwen2", "MiMoForCausalLM")}
SMALL_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
# transformers has these only inside their wrappers, so they come with a tower that never runs.
TOWERS = {
    "glm5_next": {
        "depth": 1,
        "hidden_size": 16,
        "num_heads": 2,
        "patch_size": 2,
        "out_hidden_size": 64,
        "intermediate_size": 16,
        "projection_intermediate_size": 16,
    },
    **dict.fromkeys(("muse_glimmer", "step3p7", "minimax_m3_vl"), SMALL_TOWER),
}
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def make(family, folder, seed=0, **overrides):
    build(family, seed, **overrides).save_pretrained(folder)
    if family in STAND_INS:
        edit_json(
            Path(folder, "config.json"), model_type=family, architectures=[STAND_INS[family][1]]
        )
    return Path(folder)


def build(family, seed=0, **overrides):
    """Tensors depend on their names, so a model with fewer layers is a fair drafter for it."""
    config = config_of(family, **overrides)
    model = _auto_class(config).from_config(config, dtype=torch.float32)
    tied = getattr(config, "tie_word_embeddings", False)
    fill(model, seed, tied, family in HYBRIDS | LATER_FAMILIES)
    if family == "gemma4_text":  # which does not scale attention down, and does scale its router
        for name, tensor in model.state_dict().items():
            tensor *= 0.25 if "q_norm" in name else 8 if "router.proj" in name else 1
    return model


def make_assistant(folder, target, width=32):
    """For the Gemma 4 that has the overrides `target`."""
    own = {"hidden_size": width, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    own |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": None}
    own |= dict.fromkeys(("hidden_size_per_layer_input", "vocab_size_per_layer_input"), 0)
    own |= dict.fromkeys(("enable_moe_block", "use_double_wide_mlp"), False)
    text = COMMON | EVERY_FAMILY["gemma4_text"] | target
    config = AutoConfig.for_model(
        "gemma4_assistant", text_config=text | own, backbone_hidden_size=text["hidden_size"]
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    fill(model, seed=1, tied=True).save_pretrained(folder)
    return folder


def config_of(family, **overrides):
    settings = copy.deepcopy(COMMON | EVERY_FAMILY[family] | overrides)
    if family in TOWERS:
        settings = {"text_config": settings, "vision_config": dict(TOWERS[family])}
    return AutoConfig.for_model(STAND_INS.get(family, [family])[0], **settings)


def fill(module, seed, tied=False, is_hybrid=True):
    for name, tensor in module.state_dict().items():
        if not (name == "lm_head.weight" and tied):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
            value = _draw(name, tensor.shape, tied, generator)
            tensor.copy_(_for_hybrid(name, tensor, value, generator) if is_hybrid else value)
    return module.eval()


def _auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def _for_hybrid(name, initial, drawn, generator):
    """Each layer gets slow and fast heads. transformers' own forget within a token or two, which
    would hide a lost state."""
    leaf, is_kda = name.rsplit(".", 1)[-1], "forget_gate" in name
    if not initial.is_floating_point():  # the constants of the n-gram hash
        return initial
    if leaf == "A_log":
        rates = torch.linspace(-5, 0.5, len(drawn))[torch.randperm(len(drawn), generator=generator)]
        return drawn - 1 + (0 if is_kda else rates)
    if leaf == "dt_bias":
        return 7 * drawn - 11.5 if is_kda else 2.5 * drawn - 3.25
    if leaf == "weight" and initial.ndim == 1 and not initial.any():  # a norm that stores w - 1
        return drawn - 1
    gains = {"out_proj": 0.5, "input_mix_weight_down": 4, "block_inject": 4}
    return drawn * next((gain for key, gain in gains.items() if key in name), 1)


def _draw(name, shape, tied, generator):
    """Scaled so that every tensor matters, and greedy decoding does not fall into a loop."""
    normal, near_one = (
        torch.randn(shape, generator=generator),
        torch.rand(shape, generator=generator) + 0.5,
    )
    leaf = name.rsplit(".", 1)[-1]
    if leaf == "tid2eid":  # distinct experts for each token
        return torch.rand(shape[0], EXPERTS["n_routed_experts"], generator=generator).argsort()[
            :, : shape[1]
        ]
    if leaf in ("bias", "e_score_correction_bias"):
        return normal * 0.2
    if leaf in ("sinks", "position_bias", "base", "hc_base"):
        return normal + 2 * (leaf == "sinks")
    if name == "model.norm.weight":  # mixed signs, or a tied head just echoes the last token
        return near_one * normal.sign()
    if len(shape) == 1:
        return near_one
    if "embed_tokens" in name:
        return normal * (0.4 if tied else 1.0)
    gains = {"lm_head": 2.0, "q_proj": 1.5, "o_proj": 0.4, "down_proj": 0.5}
    return (
        normal * next((gain for key, gain in gains.items() if key in name), 1.0) / shape[-1] ** 0.5
    )


def add_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """Byte-level, with two-letter tokens for the rest of the vocabulary. `</s>` is the last id."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in "Ġetaoinshr" for b in "abcdefghijklmnopqrstuvwxyz"][: VOCAB - 258]
    vocabulary = {token: index for index, token in enumerate(alphabet + [a + b for a, b in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
        chat_template=chat_template,
    ).save_pretrained(folder)
    return Path(folder)


def load(folder):
    given, _ = PreTrainedConfig.get_config_dict(folder)
    kind = given.pop("model_type")
    config = (
        AutoConfig.for_model(STAND_INS[kind][0], **given)
        if kind in STAND_INS
        else AutoConfig.from_pretrained(folder)
    )
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return (
        _auto_class(config)
        .from_pretrained(folder, config=config, dtype=torch.float32, **eager)
        .eval()
    )


@torch.no_grad()
def score(model, ids):
    """Logprobs from one uncached pass. Row i predicts token i + 1."""
    return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def prompt(length, seed=0):
    return torch.randint(VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def near_tie(model, ids, floor=1e-5):
    """Whether some top-k on the way is so close that rounding could tip it."""
    gaps, topk = [1.0], torch.topk

    def watch(x, k, dim=-1, **keywords):
        if k < x.shape[dim]:
            kept, dropped = topk(x.movedim(dim, -1), k + 1).values[..., -2:].unbind(-1)
            gaps.extend((kept - dropped)[dropped.isfinite()].tolist())
        return topk(x, k, dim, **keywords)

    with mock.patch.object(torch, "topk", watch), mock.patch.object(torch.Tensor, "topk", watch):
        score(model, ids)
    return min(gaps) < floor


def clear_prompt(model, length):
    return next(ids for seed in range(30) if not near_tie(model, ids := prompt(length, seed)))
