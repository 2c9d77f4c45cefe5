"""Writes files.tar.xz: tiny checkpoints, the GGUF files that llama.cpp's own converter makes of
them, and the logprobs that llama.cpp then gives.

    PYTHONPATH=tests:benchmarks python tests/loading/llama_cpp_files/write.py LLAMA_CPP_SOURCE

It needs benchmarks/requirements.txt, and the llama.cpp in that release of llama-cpp-python. The
output was made with 0.3.38. Weights are rounded to a few values, so that they compress.
"""

import json
import runpy
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig

from support import tiny_hybrids, tiny_models
from support.tiny_deepseek import read, write

VOCAB = 96
SMALL = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
QWEN = {"head_dim": 32, "linear_key_head_dim": 16}  # llama.cpp's keys are as long as its values
EXPERTS = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24, "num_experts": 4}
SETTINGS = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN | EXPERTS,
    "qwen3_next": QWEN | EXPERTS,
    "qwen4_exp_text": QWEN | EXPERTS | {"eos_token_id": 5, "hc_lowrank": 8, "indexer_head_dim": 16},
    "nemotron_h": {"hybrid_override_pattern": "M*E", "mamba_head_dim": 8, "n_routed_experts": 4}
    | {"layer_norm_epsilon": 1e-6, "moe_intermediate_size": 16, "moe_latent_size": 16},
    "glm5_next": {"layer_types": ["linear_attention"] * 2 + ["indexed_attention"]}
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "linear_head_dim": 16, "q_lora_rank": 16}
    | {"index_head_dim": 16, "moe_intermediate_size": 16, "kv_lora_rank": 32},
}


def make(family, folder):
    tiny_hybrids.make(family, folder, **SMALL | SETTINGS[family])
    tensors = read(folder)
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            step = (tensor.std() / 1.5).log2().round().exp2()
            tensors[name] = (tensor / step).round() * step
    write(folder, tensors)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    # The converter reads the keys of the released configs.
    if kinds := text.get("layer_types"):
        text["layer_types"] = [each.replace("indexed", "full") for each in kinds]
    if family == "glm5_next":
        linear = {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4}
        text |= {"linear_attn_config": linear | {"gate_lower_bound": -5.0}, "mla_use_nope": True}
    if family.startswith("qwen") and family != "qwen3_next":
        text["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    (folder / "config.json").write_text(json.dumps(config))


def convert(source, *arguments):
    """In a process of its own, since it has its own gguf package. It gets no vocabulary."""
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    from conversion.base import TextModel

    def set_vocab(self):
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(VOCAB)

    config = json.loads(Path(arguments[0], "config.json").read_text())
    model = conversion.get_model_class(config["architectures"][0])
    model.set_vocab = TextModel.set_vocab = set_vocab
    sys.argv = ["convert", *arguments, "--outtype", "f32"]
    # It then reads config.json itself, whose names of layer types transformers would change.
    AutoConfig.from_pretrained = None
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


def logprobs(path, tokens):
    import llama_cpp

    # The low-level API, since the high-level one needs a vocabulary.
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.flash_attn_type = 256, llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    context, rows = llama_cpp.llama_init_from_model(model, settings), []
    for token in tokens:
        batch = llama_cpp.llama_batch_get_one(_held := (llama_cpp.llama_token * 1)(token), 1)
        assert llama_cpp.llama_decode(context, batch) == 0
        rows.append(llama_cpp.llama_get_logits_ith(context, -1)[:VOCAB])
    return torch.tensor(rows).log_softmax(-1).numpy()


def main(source, root):
    tokens = [each % VOCAB for each in tiny_models.prompt(60)]
    tokens[20] = 5  # which ends n-grams
    for family in SETTINGS:
        make(family, folder := root / family / "source")
        variants = {"whole/tiny-F32.gguf": []}
        if family == "qwen3_5_text":
            variants |= {"apart/tiny-F32.gguf": ["--no-mtp"], "apart/mtp-tiny-F32.gguf": ["--mtp"]}
        for name, flags in variants.items():
            (path := root / family / name).parent.mkdir(exist_ok=True)
            command = [__file__, source, folder, "--outfile", path, *flags]
            subprocess.run([sys.executable, *command], check=True)
        found = logprobs(root / family / "whole/tiny-F32.gguf", tokens)
        np.savez(root / family / "llama_cpp.npz", tokens=tokens, logprobs=found)
    with tarfile.open(Path(__file__).with_name("files.tar.xz"), "w:xz", preset=9) as archive:
        for family in SETTINGS:
            archive.add(root / family, family)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        convert(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(sys.argv[1], Path(temporary))
