"""Tiny checkpoints as llama.cpp's converter would write them, by the gguf package's own names."""

import json
import math
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from random_blocks import random_blocks

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "phi3": "phi3",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "minimax_m2": "minimax-m2",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "glm_moe_dsa": "glm-dsa",
}
INTERLEAVING = ("llama", "granite", "granitemoe", "smollm3")


def quantize(weight, kind):
    """The package writes no K or IQ types, so those get random blocks of the weight's size."""
    if not (kind.startswith("IQ") or kind.endswith("_K")):
        return gguf.quantize(weight, Type[kind])
    random = np.random.default_rng(weight.size + int(weight.view(np.uint32).flat[0]))
    return random_blocks(kind, weight.shape, weight.std(), random)


def convert(folder, path, kind_of=lambda name: "F32", split_latent=True, edit=None, **splitting):
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    out = gguf.GGUFWriter(path, architecture, **splitting)
    _add_settings(out, config, split_latent)
    if (folder / "tokenizer.json").exists():
        _add_tokenizer(out, folder)
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"] + 1)
    for name, tensor in _rearranged(folder, config, split_latent).items():
        name = name.replace("e_score_correction_bias", "e_score_correction.bias")
        key, data = names.get_name(name, (".weight", ".bias")), tensor.contiguous().numpy()
        kind = kind_of(key) if data.ndim > 1 and "gate_inp" not in key else "F32"
        out.add_tensor(key, quantize(data, kind), raw_dtype=Type[kind])
    if edit:
        edit(out)
    return finish(out)


def finish(out):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return out.format_shard_names(out.path)[0]


def dequantized(source, path):
    """The same file in float32, by the package's reader and dequantiser."""
    reader = gguf.GGUFReader(source)
    out = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            out.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        out.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    return finish(out)


def _rearranged(folder, config, split_latent):
    tensors, experts = {}, {}
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module = name.split(".")[-2]
        if expert := re.search(r"experts\.(\d+)\.", name):
            experts.setdefault(name.replace(expert[0], "experts."), {})[int(expert[1])] = tensor
        elif module in heads and ARCHITECTURES[config["model_type"]] in INTERLEAVING:
            tensors[name] = (
                tensor.unflatten(0, (heads[module], 2, -1)).transpose(1, 2).flatten(0, 2)
            )
        elif module == "input_linear":
            for part, half in zip(("gate_proj", "up_proj"), tensor.chunk(2, dim=1)):
                tensors[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}")] = half
        elif module == "kv_b_proj" and split_latent:
            sizes = [config["qk_nope_head_dim"], config["v_head_dim"]]
            keys, values = tensor.unflatten(0, (heads["q_proj"], -1)).split(sizes, dim=1)
            tensors[name.replace("kv_b", "k_b")] = keys.mT
            tensors[name.replace("kv_b", "v_b")] = values
        else:
            tensors[name] = tensor
    for name, members in experts.items():
        tensors[name] = torch.stack([members[index] for index in sorted(members)])
    return tensors


def _add_settings(out, config, split_latent):
    drafts = config.get("num_nextn_predict_layers", 0) if out.arch == "glm-dsa" else 0
    out.add_block_count(config["num_hidden_layers"] + drafts)
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope, is_latent = config["rope_parameters"], "kv_lora_rank" in config
    for key, add in {
        "max_position_embeddings": out.add_context_length,
        "hidden_size": out.add_embedding_length,
        "intermediate_size": out.add_feed_forward_length,
        "num_attention_heads": out.add_head_count,
        "num_key_value_heads": out.add_head_count_kv,
        "rms_norm_eps": out.add_layer_norm_rms_eps,
        "sliding_window": out.add_sliding_window,
        "n_routed_experts" if is_latent else "num_local_experts": out.add_expert_count,
        "num_experts": out.add_expert_count,
        "num_experts_per_tok": out.add_expert_used_count,
        "n_shared_experts": out.add_expert_shared_count,
        "first_k_dense_replace": out.add_leading_dense_block_count,
        "q_lora_rank": out.add_q_lora_rank,
        "kv_lora_rank": out.add_kv_lora_rank,
        "n_group": out.add_expert_group_count,
        "topk_group": out.add_expert_group_used_count,
        "norm_topk_prob": out.add_expert_weights_norm,
        "routed_scaling_factor": out.add_expert_weights_scale,
        "index_n_heads": out.add_indexer_head_count,
        "index_head_dim": out.add_indexer_key_length,
        "index_topk": out.add_indexer_top_k,
        "embedding_multiplier": out.add_embedding_scale,
        "attention_multiplier": out.add_attention_scale,
        "residual_multiplier": out.add_residual_scale,
        "logits_scaling": out.add_logit_scale,
        "original_max_position_embeddings": out.add_rope_scaling_orig_ctx_len,
    }.items():
        if config.get(key):
            add(config[key])
    if drafts:
        out.add_nextn_predict_layers(drafts)
    out.add_rope_freq_base(rope["rope_theta"])
    if is_latent:
        key, value = config["qk_nope_head_dim"] + config["qk_rope_head_dim"], config["v_head_dim"]
        (out.add_key_length_mla if split_latent else out.add_key_length)(key)
        (out.add_value_length_mla if split_latent else out.add_value_length)(value)
        out.add_rope_dimension_count(config["qk_rope_head_dim"])
    else:
        if config.get("head_dim"):
            out.add_key_length(size)
            out.add_value_length(size)
        out.add_rope_dimension_count(int(size * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] == "yarn":
        out.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        out.add_rope_scaling_factor(rope["factor"])
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        out.add_rope_scaling_yarn_log_mul(0.1 * rope["mscale_all_dim"])
    if out.arch == "phi3" and not config["sliding_window"]:
        out.add_sliding_window(0)
    if rope["rope_type"] == "longrope":
        trained = rope["original_max_position_embeddings"]
        stretch = config["max_position_embeddings"] / trained
        out.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch, trained)))
        for which in ("long", "short"):
            out.add_tensor(f"rope_factors_{which}.weight", np.float32(rope[f"{which}_factor"]))
    if rope["rope_type"] == "llama3":
        frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        turns = frequencies * rope["original_max_position_embeddings"] / math.tau
        bounds = [rope["low_freq_factor"], rope["high_freq_factor"]]
        divisors = 1 / np.interp(turns, bounds, [1 / rope["factor"], 1])
        out.add_tensor("rope_freqs.weight", divisors.astype(np.float32))


def _add_tokenizer(out, folder):
    spec = json.loads((folder / "tokenizer.json").read_text())
    plain, added = spec["model"]["vocab"], [each["content"] for each in spec["added_tokens"]]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(sorted(plain, key=plain.get) + added)
    out.add_token_types(
        [gguf.TokenType.NORMAL] * len(plain) + [gguf.TokenType.CONTROL] * len(added)
    )
    out.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    out.add_bos_token_id(len(plain))
    out.add_eos_token_id(len(plain) + 1)
    out.add_add_bos_token(True)
    out.add_chat_template((folder / "chat_template.jinja").read_text())
