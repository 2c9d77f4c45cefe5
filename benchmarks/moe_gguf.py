"""Writes a GGUF file with the layer shapes of Qwen3-30B-A3B and random blocks, for timing only."""

from pathlib import Path

import gguf
import numpy as np

from checkpoints import download
from random_blocks import random_blocks
from to_gguf import add_tokenizer

WIDTH, HEADS, KV_HEADS, HEAD, EXPERTS, CHOSEN, INNER, VOCAB = 2048, 32, 4, 128, 128, 8, 768, 49152


def write_experts(path: Path, expert_type: str, layers: int) -> None:
    """All other matrices are Q4_K. Feed it random tokens: routing follows the token."""
    out, random = gguf.GGUFWriter(path, "qwen3moe", use_temp_file=True), np.random.default_rng(0)
    out.add_context_length(32768)
    out.add_embedding_length(WIDTH)
    out.add_block_count(layers)
    out.add_feed_forward_length(CHOSEN * INNER)
    out.add_expert_feed_forward_length(INNER)
    out.add_expert_count(EXPERTS)
    out.add_expert_used_count(CHOSEN)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_key_length(HEAD)
    out.add_value_length(HEAD)
    out.add_rope_freq_base(1e6)
    out.add_layer_norm_rms_eps(1e-6)
    add_tokenizer(out, download("HuggingFaceTB/SmolLM2-135M-Instruct"), VOCAB)

    def matrix(name: str, *shape: int, kind: str = "Q4_K", deviation: float = 0.01) -> None:
        if kind in ("MXFP4", "Q4_0", "Q5_0", "Q8_0"):  # one expert's blocks serve for all
            one = deviation * random.standard_normal(shape[1:], np.float32)
            data = np.stack([gguf.quantize(one, gguf.GGMLQuantizationType[kind])] * shape[0])
        else:
            data = random_blocks(kind, shape, deviation, random)
        out.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])

    def norm(name: str, size: int) -> None:
        out.add_tensor(f"{name}.weight", np.ones(size, np.float32))

    matrix("token_embd", VOCAB, WIDTH, deviation=1)  # outweighs what the layers add to it
    matrix("output", VOCAB, WIDTH)
    norm("output_norm", WIDTH)
    for layer in (f"blk.{index}" for index in range(layers)):
        for name, size in {"attn": WIDTH, "ffn": WIDTH, "attn_q": HEAD, "attn_k": HEAD}.items():
            norm(f"{layer}.{name}_norm", size)
        for name, heads in {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}.items():
            matrix(f"{layer}.attn_{name}", heads * HEAD, WIDTH)
        matrix(f"{layer}.attn_output", WIDTH, HEADS * HEAD)
        router = random.normal(0, 0.02, (EXPERTS, WIDTH)).astype(np.float32)
        out.add_tensor(f"{layer}.ffn_gate_inp.weight", router)
        for name in ("gate", "up", "down"):
            shape = (WIDTH, INNER) if name == "down" else (INNER, WIDTH)
            matrix(f"{layer}.ffn_{name}_exps", EXPERTS, *shape, kind=expert_type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
