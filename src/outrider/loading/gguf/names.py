"""From GGUF's tensor names to those that the model families declare."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from outrider.loading.gguf.blocks import stored_bytes
from outrider.loading.index import StoredTensor

ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_head": "shared_head.head",
    "nextn.shared_head_norm": "shared_head.norm",
}
WHOLE_NAMES = {
    "attn_k_b.weight": "self_attn.kv_b_proj.keys",
    "attn_v_b.weight": "self_attn.kv_b_proj.values",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
# Each holds these matrices for one expert after another.
STACKS = {
    "ffn_gate_exps.weight": ("gate_proj",),
    "ffn_up_exps.weight": ("up_proj",),
    "ffn_down_exps.weight": ("down_proj",),
    "ffn_gate_up_exps.weight": ("gate_proj", "up_proj"),
}
MINIMAX = {
    ".mlp.gate.e_score": ".mlp.e_score",
    ".mlp.": ".block_sparse_moe.",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def declared_tensors(
    tensors: dict[str, StoredTensor], config: dict[str, Any]
) -> dict[str, StoredTensor]:
    """A tensor that no family has keeps its name, by which it is then refused."""
    declared: dict[str, StoredTensor] = {}
    for key, stored in tensors.items():
        if key not in ROPE_TENSORS:
            declared |= dict(_entries(key, stored, config))
    if config["model_type"] == "minimax_m2":
        for ours, theirs in MINIMAX.items():
            declared = {name.replace(ours, theirs): each for name, each in declared.items()}
    return declared


def _entries(
    key: str, stored: StoredTensor, config: dict[str, Any]
) -> Iterator[tuple[str, StoredTensor]]:
    layer = re.match(r"blk\.(\d+)\.", key)
    prefix, local = (f"model.layers.{layer[1]}.", key[layer.end() :]) if layer else ("", key)
    module, _, kind = local.rpartition(".")
    if local in STACKS and len(stored.shape) == 3:
        yield from _unstack(f"{prefix}mlp.experts.", stored, STACKS[local])
    elif local in WHOLE_NAMES:
        yield prefix + WHOLE_NAMES[local], stored
    elif name := (IN_LAYERS if layer else ENDS).get(module):
        if config["model_type"] in ("llama", "mistral") and module in ("attn_q", "attn_k"):
            heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
            stored = replace(stored, paired_heads=heads)
        yield f"{prefix}{name}.{kind}", stored
    else:
        yield key, stored


def _unstack(
    prefix: str, stored: StoredTensor, names: tuple[str, ...]
) -> Iterator[tuple[str, StoredTensor]]:
    count, rows, inputs = stored.shape
    shape = (rows // len(names), inputs)
    size = stored_bytes(str(stored.dtype), shape)
    for place in range(count * len(names)):
        expert, which = divmod(place, len(names))
        offset = (stored.offset or 0) + place * size
        yield f"{prefix}{expert}.{names[which]}.weight", replace(stored, shape=shape, offset=offset)
