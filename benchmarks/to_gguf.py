"""Writes SmolLM2 or Granite with experts as an F16 GGUF file, for llama.cpp to run as well."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

from checkpoints import download


def interleave_rope_rows(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """GGUF rotates adjacent pairs; the checkpoint rotates the two halves of a head."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def unfused(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Granite keeps its experts' gate and up matrices in one stack, and GGUF in two."""
    for name in [name for name in tensors if ".input_linear." in name]:
        for part, half in zip(("gate_proj", "up_proj"), tensors.pop(name).chunk(2, dim=1)):
            tensors[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}")] = half
    return tensors


def add_granite_settings(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_expert_count(config["num_local_experts"])
    out.add_expert_used_count(config["num_experts_per_tok"])
    out.add_embedding_scale(config["embedding_multiplier"])
    out.add_attention_scale(config["attention_multiplier"])
    out.add_residual_scale(config["residual_multiplier"])
    out.add_logit_scale(config["logits_scaling"])


def add_tokenizer(out: gguf.GGUFWriter, folder: Path, vocab_size: int) -> None:
    spec = json.loads((folder / "tokenizer.json").read_text())
    by_id = {i: token for token, i in spec["model"]["vocab"].items()}
    special = {token["id"]: token["content"] for token in spec["added_tokens"]}
    by_id |= special
    kinds = gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm" if out.arch == "llama" else "refact")
    out.add_token_list([by_id[i] for i in range(vocab_size)])
    out.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(vocab_size)]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out)
    out.add_add_bos_token(False)


def write_gguf(model: str, path: Path) -> None:
    folder = download(model)
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    is_granite = config["model_type"] == "granitemoe"
    architecture = gguf.MODEL_ARCH.GRANITE_MOE if is_granite else gguf.MODEL_ARCH.LLAMA
    out = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    if is_granite:
        add_granite_settings(out, config)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(out, folder, config["vocab_size"])
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for shard in sorted(folder.glob("model*.safetensors")):
        for name, weight in unfused(load_file(shard)).items():
            if "q_proj" in name or "k_proj" in name:
                weight = interleave_rope_rows(weight, heads if "q_proj" in name else kv_heads)
            weight = weight.float() if weight.ndim == 1 or ".router." in name else weight.half()
            out.add_tensor(
                names.get_name(name, try_suffixes=(".weight",)), weight.contiguous().numpy()
            )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
