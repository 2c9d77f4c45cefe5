"""Writes GGUF files with Qwen3.5's layer shapes and random blocks, for timing only."""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from checkpoints import download
from moe_gguf import VOCAB
from random_blocks import random_blocks
from to_gguf import add_tokenizer

# The LM head's share of the bytes is about that of the whole models.
LAYERS, HEAD, KEY_HEADS, STATE = 8, 256, 16, 128


class Shape(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    value_heads: int
    inner: int
    experts: int = 0


SHAPES = {"27B": Shape(5120, 24, 4, 48, 17408), "35B-A3B": Shape(2048, 16, 2, 32, 512, 256)}


def write_hybrid(path: Path, shape: Shape, mixture: str) -> None:
    """As llama.cpp mixes them, the LM head is Q6_K beside 4-bit types, and Q4_K_M also has that
    for half the values and down matrices."""
    width, inner, experts = shape.width, shape.inner, shape.experts
    out = gguf.GGUFWriter(path, "qwen35moe" if experts else "qwen35", use_temp_file=True)
    _add_settings(out, shape)
    random, usual = np.random.default_rng(0), mixture.removesuffix("_M")

    def matrix(name: str, *sizes: int, kind: str = usual, deviation: float = 0.01) -> None:
        if kind.endswith("_0"):  # a few rows serve for all
            some = deviation * random.standard_normal((1024, sizes[-1]), np.float32)
            rows = gguf.quantize(some, gguf.GGMLQuantizationType[kind])
            data = np.resize(rows, (*sizes[:-1], rows.shape[1]))
        else:
            data = random_blocks(kind, sizes, deviation, random)
        out.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])

    def floats(name: str, *sizes: int, mean: float = 1.0, deviation: float = 0.02) -> None:
        out.add_tensor(name, random.normal(mean, deviation, sizes).astype(np.float32))

    embedding = random_blocks("Q4_K", (VOCAB, width), 1, random)  # outweighs what layers add to it
    out.add_tensor("token_embd.weight", embedding, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    matrix("output", VOCAB, width, kind=usual if mixture == "Q8_0" else "Q6_K")
    floats("output_norm.weight", width)
    values = shape.value_heads * STATE
    for index in range(LAYERS):
        layer, finer = f"blk.{index}", "Q6_K" if usual != mixture and index % 2 else usual
        for name in ("attn_norm", "post_attention_norm"):
            floats(f"{layer}.{name}.weight", width)
        if (index + 1) % 4:
            matrix(
                f"{layer}.attn_qkv", channels := 2 * KEY_HEADS * STATE + values, width, kind=finer
            )
            matrix(f"{layer}.attn_gate", values, width)
            matrix(f"{layer}.ssm_alpha", shape.value_heads, width)
            matrix(f"{layer}.ssm_beta", shape.value_heads, width)
            matrix(f"{layer}.ssm_out", width, values)
            floats(f"{layer}.ssm_conv1d.weight", channels, 4, mean=0, deviation=0.5)
            floats(f"{layer}.ssm_a", shape.value_heads, mean=-0.1)
            floats(f"{layer}.ssm_dt.bias", shape.value_heads)
            floats(f"{layer}.ssm_norm.weight", STATE)
        else:
            matrix(f"{layer}.attn_q", 2 * shape.heads * HEAD, width)
            matrix(f"{layer}.attn_k", shape.kv_heads * HEAD, width)
            matrix(f"{layer}.attn_v", shape.kv_heads * HEAD, width, kind=finer)
            matrix(f"{layer}.attn_output", width, shape.heads * HEAD)
            for name in ("attn_q_norm", "attn_k_norm"):
                floats(f"{layer}.{name}.weight", HEAD)
        if experts:
            floats(f"{layer}.ffn_gate_inp.weight", experts, width, mean=0)
            floats(f"{layer}.ffn_gate_inp_shexp.weight", width, mean=0)
        for suffix, stack in ({"_exps": (experts,), "_shexp": ()} if experts else {"": ()}).items():
            matrix(f"{layer}.ffn_gate{suffix}", *stack, inner, width)
            matrix(f"{layer}.ffn_up{suffix}", *stack, inner, width)
            matrix(f"{layer}.ffn_down{suffix}", *stack, width, inner, kind=finer)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_settings(out: gguf.GGUFWriter, shape: Shape) -> None:
    out.add_context_length(32768)
    out.add_embedding_length(shape.width)
    out.add_block_count(LAYERS)
    out.add_feed_forward_length(shape.inner)
    if shape.experts:
        out.add_expert_count(shape.experts)
        out.add_expert_used_count(8)
        out.add_expert_feed_forward_length(shape.inner)
        out.add_expert_shared_feed_forward_length(shape.inner)
    out.add_head_count(shape.heads)
    out.add_head_count_kv(shape.kv_heads)
    out.add_key_length(HEAD)
    out.add_value_length(HEAD)
    out.add_rope_freq_base(1e7)
    out.add_rope_dimension_count(HEAD // 4)
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_layer_norm_rms_eps(1e-6)
    out.add_ssm_conv_kernel(4)
    out.add_ssm_state_size(STATE)
    out.add_ssm_group_count(KEY_HEADS)
    out.add_ssm_time_step_rank(shape.value_heads)
    out.add_ssm_inner_size(shape.value_heads * STATE)
    add_tokenizer(out, download("HuggingFaceTB/SmolLM2-135M-Instruct"), VOCAB)
