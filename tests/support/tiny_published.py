"""Still smaller checkpoints, with configs spelt as released, which llama.cpp's converter needs.

Their weights are rounded to a few values, so that they compress.
"""

import json
import math
import re

import torch

from support import tiny_deepseek, tiny_hybrids, tiny_models
from support.tiny_deepseek import read, write
from support.tiny_heads import draw

VOCAB = 96
SMALL = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
QWEN = {"head_dim": 32, "linear_key_head_dim": 16}  # llama.cpp's keys are as long as its values
EXPERTS = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24, "num_experts": 4}
MLA = {"moe_intermediate_size": 16, "q_lora_rank": 16, "kv_lora_rank": 32}
WHOLE_GAIN = {
    "rope_parameters": tiny_models.YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
}
# llama.cpp always rounds the ends of YaRN's ramp to whole channels. With this base they are whole.
EVEN_RAMP = tiny_models.YARN | {"rope_theta": (128 / math.tau) ** 4 + 1, "truncate": False}
LOCAL = {"intermediate_size": 16, "num_local_experts": 4}
SLIDING, FULL = "sliding_attention", "full_attention"
WINDOWS = {"layer_types": [SLIDING, SLIDING, FULL], "head_dim": 16}
ALTERNATE = {"layer_types": [SLIDING, FULL, SLIDING], "head_dim": 16}
SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse"]}
GEMMA4 = WINDOWS | {"global_head_dim": 32, "moe_intermediate_size": 16, "num_experts": 4}
KIMI = MLA | {"layer_types": ["linear_attention", FULL, "linear_attention"], "linear_head_dim": 16}
# What the converter leaves out, or llama.cpp takes for granted, is as in the releases.
SETTINGS = {
    "llama": {"head_dim": 16},
    "mistral": {"sliding_window": None},  # which llama.cpp would ignore
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "granite": {},
    "phi3": {"hidden_size": 64, "sliding_window": None},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "granitemoe": LOCAL,
    "mixtral": LOCAL,
    "qwen3_moe": EXPERTS
    | {"head_dim": 16, "mlp_only_layers": [], "shared_expert_intermediate_size": 0},
    "minimax_m2": LOCAL,
    "deepseek_v2": MLA | {"topk_method": "greedy", "n_group": 1, "topk_group": 1},
    "deepseek_v3": MLA,
    "deepseek_v32": MLA | WHOLE_GAIN | {"index_head_dim": 64},
    "glm_moe_dsa": MLA
    | {"rope_parameters": None, "index_topk_pattern": "FFS", "index_head_dim": 64},
    "deepseek_v4": {
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "q_lora_rank": 32,
        "head_dim": 32,
        "index_head_dim": 64,
    },
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN | EXPERTS,
    "qwen3_next": QWEN | EXPERTS,
    "qwen4_exp_text": QWEN | EXPERTS | {"eos_token_id": 5, "hc_lowrank": 8, "indexer_head_dim": 16},
    "nemotron_h": {"hybrid_override_pattern": "M*E", "mamba_head_dim": 8, "n_routed_experts": 4}
    | {"layer_norm_epsilon": 1e-6, "moe_intermediate_size": 16, "moe_latent_size": 16},
    "glm5_next": MLA
    | SPARSE
    | {"layer_types": ["linear_attention"] * 2 + ["indexed_attention"]}
    | {"linear_head_dim": 16, "index_head_dim": 16},
    "gemma2": ALTERNATE | {"query_pre_attn_scalar": 16, "rope_parameters": None},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "layer_types": None,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
    },
    "gemma4_text": GEMMA4,
    "gemma4_edge": GEMMA4
    | tiny_models.GEMMA4_EDGE
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_global_key_value_heads": None,
    }
    | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
    "gemma4_assistant": {},
    "gpt_oss": LOCAL | ALTERNATE | {"swiglu_limit": 7.0, "rope_parameters": EVEN_RAMP},
    "glm4_moe": {"moe_intermediate_size": 16},
    "glm4_moe_lite": MLA,
    "llama4_text": LOCAL
    | {
        "num_hidden_layers": 4,
        "intermediate_size_mlp": 32,
        "head_dim": 16,
        "num_experts_per_tok": 1,
    }
    | {
        "attention_chunk_size": 8192,
        "floor_scale": 8192,
        "attn_scale": 0.1,
        "no_rope_layer_interval": 4,
    },
    "ministral3": {
        "rope_parameters": tiny_models.LATER_FAMILIES["ministral3"]["rope_parameters"]
        | {"original_max_position_embeddings": 16, "factor": 128.0}
    },
    "olmo2": {},
    "olmo3": WINDOWS | {"head_dim": 8, "rope_parameters": None},
    "muse_glimmer": {"head_dim": 16, "post_norm_eps": 1e-8},
    "mimo_v2_flash": WINDOWS | {"head_dim": 24, "v_head_dim": 16, "moe_intermediate_size": 16},
    "step3p7": WINDOWS
    | SPARSE
    | {"layer_types": [FULL, SLIDING, FULL], "moe_intermediate_size": 16, "share_expert_dim": 16}
    | {"swiglu_limits": [0, 0.7, 1.5], "swiglu_limits_shared": [1, 0, 1.2]},
    "minimax_m3_vl": LOCAL
    | {"mlp_layer_types": ["sparse"] * 3}  # llama.cpp would round a full layer's keys to float16
    | {"layer_types": ["indexed_attention"] * 3, "swiglu_limit": 7.0}
    | {"dense_intermediate_size": 32, "shared_intermediate_size": 16},
    "kimi_linear": KIMI | {"q_lora_rank": None},
    "kimi_k3": KIMI | {"num_hidden_layers": 5, "layer_types": [*KIMI["layer_types"], FULL, FULL]},
}
FAMILY_OF = {"gemma4_edge": "gemma4_text", "kimi_k3": "kimi_linear"}


def make(name, folder, **overrides):
    family, settings = FAMILY_OF.get(name, name), SMALL | SETTINGS[name] | overrides
    if name == "gemma4_assistant":
        tiny_models.make_assistant(folder, SMALL | GEMMA4, 16)
    elif name in tiny_models.HYBRIDS:
        tiny_hybrids.make(family, folder, **settings)
    else:
        tiny_models.make(family, folder, **settings)
    tensors, config = read(folder), json.loads((folder / "config.json").read_text())
    if family == "kimi_linear":
        tensors = {
            re.sub(r"block_sparse_moe(?=\.\w+_proj)", "mlp", k): v for k, v in tensors.items()
        }
    if name == "kimi_k3":
        _grow_into_k3(config, tensors)
    tensors = {
        key: each for key, each in tensors.items() if not re.search("vision|projector|merge", key)
    }
    for key, tensor in tensors.items():
        if tensor.ndim > 1 and tensor.is_floating_point():
            step = (tensor.std() / 1.5).log2().round().exp2()
            tensors[key] = (tensor / step).round() * step
    write(folder, _as_v4(tensors) if name == "deepseek_v4" else tensors)
    _spell_as_released(name, config, config.get("text_config", config))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _as_v4(tensors):
    """The converter takes experts only in FP4."""
    stored = {tiny_deepseek.released_name(name): each for name, each in tensors.items()}
    for name in [each for each in stored if ".experts." in each]:
        stored[name], stored[name.replace("weight", "scale")], _ = tiny_deepseek.to_fp4(
            stored[name]
        )
    return stored


def widen_v4(folder):
    """Its experts' values as floats, since FP4's products round their inputs."""
    tensors = read(folder)
    for name in [each for each in tensors if ".experts." in each and each.endswith("weight")]:
        pairs, scales = (
            tensors[name].view(torch.uint8).long(),
            tensors.pop(name.replace("weight", "scale")),
        )
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
        tensors[name] = tiny_deepseek.FP4_VALUES[codes] * scales.float().repeat_interleave(32, 1)
    write(folder, tensors)


def _grow_into_k3(config, tensors):
    """transformers has only Kimi-Linear."""
    width, latent, shapes = config["hidden_size"], 24, {}
    for name in list(tensors):
        if ".g_a_proj." in name or ".g_b_proj." in name:
            del tensors[name]
        elif name.endswith("A_log"):
            tensors[name] = torch.cat([tensors[name].flatten(), torch.zeros(4)])
        elif ".experts." in name:
            shapes[name] = (latent, 16) if ".w2." in name else (16, latent)
        elif name.endswith("o_proj.weight"):
            shapes[name.replace("o_proj", "g_proj")] = (tensors[name].shape[1], width)
        elif name.endswith(".gate.weight"):
            stem = name.replace("gate.weight", "routed_expert")
            shapes |= {
                f"{stem}_down_proj.weight": (latent, width),
                f"{stem}_norm.weight": (latent,),
            }
            shapes[f"{stem}_up_proj.weight"] = (width, latent)
    layers = range(config["num_hidden_layers"])
    mixers = [f"layers.{n}.{part}" for n in layers for part in ("self_attention", "mlp")]
    for stem in (f"model.{each}_res" for each in (*mixers, "output_attn")):
        shapes |= {f"{stem}_norm.weight": (width,), f"{stem}_proj.weight": (1, width)}
    tensors |= {name: draw(name, shape) for name, shape in shapes.items()}
    config |= {
        "hidden_act": "situ",
        "activation_situ_beta": 1.5,
        "activation_situ_linear_beta": 2.5,
    }
    config |= {"routed_expert_hidden_size": latent, "latent_moe_use_norm": True}
    config |= {"attn_res_block_size": 2, "mla_use_output_gate": True}


def _spell_as_released(name, config, text):
    kinds, rope = text.get("layer_types") or [], text.get("rope_parameters")
    sparse = [int(each == "sparse") for each in text.get("mlp_layer_types") or ()]
    linear = {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4}
    if name in tiny_models.HYBRIDS and kinds:
        text["layer_types"] = [each.replace("indexed", "full") for each in kinds]
    match name:
        case "qwen3_5_text" | "qwen3_5_moe_text" | "qwen4_exp_text":
            rope |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
        case "glm5_next":
            text |= {
                "linear_attn_config": linear | {"gate_lower_bound": -5.0},
                "mla_use_nope": True,
            }
        case "deepseek_v3" | "deepseek_v32" | "glm_moe_dsa" | "glm4_moe" | "glm4_moe_lite":
            text |= {
                "scoring_func": "sigmoid",
                "num_nextn_predict_layers": 0,
                "first_k_dense_replace": 1,
            }
        case "deepseek_v4":
            for key in (
                "compress_rates",
                "rope_parameters",
                "layer_types",
                "mlp_layer_types",
                "partial_rotary_factor",
            ):
                del text[key]
            text |= {
                "compress_ratios": [0, 4, 128],
                "num_hash_layers": 1,
                "rope_scaling": tiny_models.YARN,
            }
            text |= {"num_nextn_predict_layers": 0, "qk_rope_head_dim": 16}
        case "minimax_m2":
            text |= {"scoring_func": "sigmoid"}
        case "gemma3_text":
            text["rope_local_base_freq"] = rope[SLIDING]["rope_theta"]
        case "olmo3":
            del text["rope_parameters"]
            text |= {"rope_theta": 1e4, "rope_scaling": tiny_models.YARN}
        case "mimo_v2_flash":
            del text["rope_parameters"]
            text |= {
                "hybrid_layer_pattern": [int(x == SLIDING) for x in kinds],
                "moe_layer_freq": sparse,
            }
            text |= {"swa_num_key_value_heads": 4, "swa_num_attention_heads": 4, "swa_head_dim": 24}
            text |= {"swa_v_head_dim": 16, "topk_method": "noaux_tc", "layernorm_epsilon": 1e-6}
            text |= {"rope_theta": 1e5, "swa_rope_theta": 1e3, "partial_rotary_factor": 0.334}
        case "step3p7":
            del (
                text["rope_parameters"],
                text["per_layer_config"],
                text["num_sliding_attention_heads"],
            )
            text |= {"rope_theta": [1e5, 1e3, 1e5], "partial_rotary_factors": [0.5, 1.0, 0.5]}
            text["rope_scaling"] = {
                k: v for k, v in tiny_models.LLAMA3_ROPE.items() if k != "rope_theta"
            }
            text |= {
                "num_attention_groups": 2,
                "attention_other_setting": {"num_attention_heads": 8},
            }
            text |= {
                "moe_num_experts": 8,
                "moe_top_k": 3,
                "moe_layers_enum": "1,2",
                "norm_expert_weight": True,
            }
        case "minimax_m3_vl":
            keys = ("num_index_heads", "index_dim", "topk_blocks", "block_size", "local_block")
            indexer = {f"sparse_{key}": size for key, size in zip(keys, (2, 32, 4, 8, 1))}
            text["sparse_attention_config"] = indexer | {"sparse_attention_freq": sparse}
            text |= {
                "moe_layer_freq": sparse,
                "n_shared_experts": 1,
                "scoring_func": "sigmoid",
                "rotary_dim": 16,
            }
        case "kimi_linear" | "kimi_k3":
            linear["full_attn_layers"] = [n for n, each in enumerate(kinds, 1) if each == FULL]
            text |= {"linear_attn_config": linear, "mla_use_nope": True, "moe_renormalize": True}
            text |= {"num_experts": 8, "num_experts_per_token": 3, "num_shared_experts": 2}
            text |= {
                "moe_router_activation_func": "sigmoid",
                "num_expert_group": 1,
                "topk_group": 1,
                "n_group": 1,
                "first_k_dense_replace": 1,
            }
            if name == "kimi_k3":
                linear |= {"gate_lower_bound": -5.0, "use_full_rank_gate": True}
                outer = {
                    "architectures": ["KimiK3ForConditionalGeneration"],
                    "model_type": "kimi_k3",
                }
                outer["text_config"] = dict(text)
                config.clear(), config.update(outer)
