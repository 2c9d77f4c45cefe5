"""Wrote the two archives beside it. It is only ever run with the release that it pins, cd7b67a:

    PYTHONPATH=tests python tests/released/write.py head stores

Never write them anew to make a test pass. They stand for what users have on their disks.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from random import Random
from unittest import mock

import tiny_deepseek
import tiny_gguf
import tiny_models

from outrider import LLM, SamplingParams

HERE = Path(__file__).resolve().parent
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"vocab_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}

# Configs as people write them, for random weights. What they leave out is left to defaults.
DENSE = SMALL | {"max_position_embeddings": 1024}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
FULL_YARN = YARN | {"beta_fast": 16, "beta_slow": 2, "mscale": 1, "mscale_all_dim": 0.7}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 2, "high_freq_factor": 8}
LLAMA3 |= {"original_max_position_embeddings": 32}
LONGROPE = {"type": "longrope", "short_factor": [1, 1, 1, 1, 1.5, 2, 2, 2], "long_factor": [4] * 8}
LONG = {"rope_scaling": LONGROPE, "original_max_position_embeddings": 128}
WINDOW = {"sliding_window": 8}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
BIASES = {"attention_bias": True, "mlp_bias": True}
QWEN_MOE = {"head_dim": 16, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
MINIMAX = {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
MLA = EXPERTS | {"num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 16}
MLA |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1}
GROUPED = MLA | {"n_group": 2, "topk_group": 1}
INDEX = {"index_n_heads": 8, "index_head_dim": 16, "index_topk": 16}
DSA = GROUPED | INDEX
V4 = EXPERTS | INDEX | {"head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 16}
V4 |= {"o_groups": 2, "o_lora_rank": 16, "sliding_window": 16, "compress_ratios": [4, 128]}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}

CONFIGS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", BIASES | {"head_dim": 8, "hidden_act": "swish"}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "torch_dtype": "float16"}),
    "llama-integers": ("llama", {"rope_theta": 500000, "rope_scaling": YARN | {"factor": 4}}),
    "llama-linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "llama-dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "llama-llama3": ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3, "rms_norm_eps": 1e-5}),
    "llama-longrope": ("llama", LONG),
    "llama-partial": ("llama", {"partial_rotary_factor": 0.5}),
    "llama-unused-window": ("llama", WINDOW),
    "llama-unused-layer-types": ("llama", WINDOW | MIXED),
    "llama-two-kv-heads": ("llama", {"num_key_value_heads": 2}),
    "llama-one-layer": ("llama", {"num_hidden_layers": 1, "head_dim": 8}),
    "mistral": ("mistral", {}),  # the default window, of 4,096
    "mistral-no-window": ("mistral", {"sliding_window": None, "head_dim": 8}),
    "mistral-window": ("mistral", WINDOW),
    "mistral-wider-window": ("mistral", {"sliding_window": 21}),
    "mistral-llama4": ("mistral", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}),
    "qwen2": ("qwen2", {}),
    "qwen2-window-off": ("qwen2", WINDOW | {"use_sliding_window": False, "max_window_layers": 1}),
    "qwen2-window": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen2-layer-types": ("qwen2", QWEN_WINDOW | MIXED),
    "qwen2-yarn": ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1, "truncate": False}}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-all": ("qwen3", QWEN_WINDOW | MIXED | {"head_dim": 8, "attention_bias": True}),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE),
    "qwen3_moe-dense": ("qwen3_moe", QWEN_MOE | {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "qwen3_moe-window": ("qwen3_moe", QWEN_MOE | QWEN_WINDOW | {"decoder_sparse_step": 2}),
    "minimax_m2": ("minimax_m2", MINIMAX),
    "minimax_m2-partial": ("minimax_m2", MINIMAX | WINDOW | {"rotary_dim": 8}),
    "deepseek_v2": ("deepseek_v2", MLA | {"q_lora_rank": None}),
    "deepseek_v2-groups": (
        "deepseek_v2",
        GROUPED | BIASES | {"topk_method": "group_limited_greedy", "rope_scaling": FULL_YARN},
    ),
    "deepseek_v3": ("deepseek_v3", GROUPED),
    "deepseek_v3-all": (
        "deepseek_v3",
        GROUPED
        | {"rope_scaling": FULL_YARN, "rope_interleave": False, "topk_method": "noaux_tc"}
        | {"n_shared_experts": 2, "norm_topk_prob": False, "routed_scaling_factor": 2.0},
    ),
    "deepseek_v3-unused-index": ("deepseek_v3", DSA),
    "deepseek_v3-fp8": ("deepseek_v3", GROUPED | {"quantization_config": FP8}),
    "deepseek_v32": ("deepseek_v32", DSA),
    "deepseek_v32-default-index": ("deepseek_v32", GROUPED | {"num_hidden_layers": 1}),
    "deepseek_v32-frequency": (
        "deepseek_v32",
        DSA | {"index_topk_freq": 2, "index_skip_topk_offset": 1, "rope_scaling": FULL_YARN},
    ),
    "glm_moe_dsa": ("glm_moe_dsa", DSA),
    "glm_moe_dsa-pattern": ("glm_moe_dsa", DSA | {"index_topk_pattern": "FS"}),
    "glm_moe_dsa-types": (
        "glm_moe_dsa",
        DSA | {"indexer_types": ["full", "shared"], "mlp_layer_types": ["sparse", "dense"]},
    ),
    "deepseek_v4": ("deepseek_v4", V4),
    "deepseek_v4-all": (
        "deepseek_v4",
        V4
        | {"compress_ratios": [1, 4], "num_hash_layers": 1, "rope_scaling": YARN, "hc_mult": 2}
        | {"compress_rope_theta": 40000, "swiglu_limit": 2.0, "scoring_func": "sigmoid"},
    ),
    "deepseek_v4-index-cache": (
        "deepseek_v4",
        V4 | {"compress_ratios": [4, 4], "use_index_cache": True, "index_topk_pattern": "FS"},
    ),
}

# Checkpoints with real weights. These add to what tiny_models sets.
REAL_MLA = GROUPED | {"n_shared_experts": 1}
CHECKPOINTS = {
    "llama": ("llama", {"head_dim": 16}),
    "mistral": ("mistral", WINDOW),
    "qwen2": ("qwen2", {}),  # tied
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE | {"mlp_only_layers": [], "num_hidden_layers": 1}),
    "minimax_m2": ("minimax_m2", MINIMAX | {"rotary_dim": 8, "num_hidden_layers": 1}),
    "deepseek_v2": ("deepseek_v2", REAL_MLA | {"q_lora_rank": None, "norm_topk_prob": False}),
    "deepseek_v3": ("deepseek_v3", REAL_MLA),
    "glm_moe_dsa": ("glm_moe_dsa", REAL_MLA | INDEX | {"index_topk_pattern": "FS"}),
    "deepseek_v4": ("deepseek_v4", V4 | {"num_hash_layers": 1, "hc_mult": 2}),
}


def drafter(method, model=None):
    fixed = {"num_speculative_tokens": 3, "adaptive": False, "run_ahead": False}
    named = {"model": f"ROOT/{model}"} if model else {}
    return {"speculative_config": {"method": method} | named | fixed}


def cases():
    """Each has a model, options for LLM, and perhaps a prompt's `length` and `cache_salt`."""
    listed = {name: (f"configs/{name}", {}) for name in CONFIGS}
    listed |= {f"gguf-{name}": (f"gguf/{name}.gguf", {}) for name in CHECKPOINTS}
    del listed["gguf-deepseek_v4"]
    return listed | {
        "longrope-long": ("configs/llama-longrope", {"max_model_len": 256}),
        "overrides": ("configs/llama", {"hf_overrides": {"rope_scaling": YARN}}),
        "salt": ("configs/llama", {"cache_salt": "pepper"}),
        "two-runs": ("configs/llama-one-layer", {"length": 532}),
        "block-size": ("configs/llama", {"block_size": 24}),
        "float32": ("configs/llama", {"dtype": "float32"}),
        "bfloat16-cache": ("configs/llama", {"kv_cache_dtype": "bfloat16"}),
        "int8-weights": ("files/llama", {"quantization": "int8"}),
        "int4-weights": ("files/llama", {"quantization": "int4"}),
        "int8-cache": ("files/llama", {"kv_cache_dtype": "int8"}),
        "int8-cache-window": ("files/mistral", {"kv_cache_dtype": "int8"}),
        "int8-cache-deepseek_v3": ("files/deepseek_v3", {"kv_cache_dtype": "int8"}),
        "reference": ("files/llama", {"backend": "reference", "dtype": "float32"}),
        "reference-auto-dtype": ("files/llama", {"backend": "reference"}),
        "reference-window": ("files/mistral", {"backend": "reference", "dtype": "float32"}),
        "reference-deepseek_v32": ("configs/deepseek_v32", {"backend": "reference"}),
        "reference-deepseek_v4": ("files/deepseek_v4", {"backend": "reference"}),
        "tensor-parallel": ("configs/llama-two-kv-heads", {"tensor_parallel_size": 2}),
        "tensor-parallel-window": ("files/mistral", {"tensor_parallel_size": 2}),
        "tensor-parallel-deepseek_v3": ("files/deepseek_v3", {"tensor_parallel_size": 2}),
        "decode-context": ("files/llama", {"decode_context_parallel_size": 2}),
        "pipeline-shards": ("files/qwen2", {"pipeline_parallel_size": 2}),
        "files-window": ("files/mistral", {}),
        "eagle3": ("target", drafter("eagle3", "head")),
        "eagle3-int8": ("target", drafter("eagle3", "head") | {"quantization": "int8"}),
        "mtp-deepseek_v3": ("files/deepseek_v3", drafter("mtp")),
        "mtp-deepseek_v4": ("files/deepseek_v4", drafter("mtp")),
        "mtp-glm_moe_dsa": ("configs/glm_moe_dsa", drafter("mtp")),
        "draft-model": ("files/llama", drafter("draft_model", "files/qwen2")),
        "draft-model-itself": ("files/llama", drafter("draft_model", "files/llama")),
        "draft-model-window": ("files/llama", drafter("draft_model", "files/mistral")),
        "draft-model-both-windows": ("files/mistral", drafter("draft_model", "files/mistral")),
    }


def write_models():
    for name, (family, keys) in CONFIGS.items():
        Path("configs", name).mkdir(parents=True)
        config = {"model_type": family} | DENSE | keys
        Path("configs", name, "config.json").write_text(json.dumps(config))
    Path("gguf").mkdir()
    tiny_models.EXPERTS["n_routed_experts"] = 4
    tiny_deepseek.LAYERS, tiny_deepseek.WIDTH = 2, 32
    for name, (family, keys) in CHECKPOINTS.items():
        model = tiny_models.build(family, **SMALL | keys)
        for tensor in model.parameters():  # few distinct values compress well
            tensor.data = (tensor.data * 16).round() / 16
        if family != "deepseek_v4":
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                tiny_gguf.convert(Path(folder), Path("gguf", f"{name}.gguf"), lambda _: "F16")
        if family in ("llama", "mistral", "qwen2", "deepseek_v3", "deepseek_v4"):
            shard = "16KB" if family == "qwen2" else "1GB"
            model.bfloat16().save_pretrained(f"files/{name}", max_shard_size=shard)
        if family in ("deepseek_v3", "deepseek_v4"):
            only = {"compress_ratios": [0], "num_hash_layers": 0, "first_k_dense_replace": 0}
            sizes = SMALL | keys | only | {"num_hidden_layers": 1}
            layer = tiny_models.build(family, seed=1, **sizes).bfloat16()
            with mock.patch.object(tiny_deepseek, "draft_layer_model", return_value=layer):
                tiny_deepseek.add_mtp(Path("files", name), family)


def write_store(name, model, options):
    """Returns the case as the test reads it."""
    length = options.pop("length", 140 if "deepseek_v4" in model else 52)
    salt = {"cache_salt": options.pop("cache_salt")} if "cache_salt" in options else {}
    options |= {"model": f"ROOT/{model}"}
    options |= {"load_format": "dummy"} if model.startswith("configs") else {}
    store = {"kv_connector": "disk", "kv_connector_extra_config": {"path": f"stores/{name}"}}
    given = json.loads(json.dumps(options).replace("ROOT", str(Path.cwd())))
    given |= {"device": "cpu", "num_threads": 1, "kv_cache_memory_bytes": 8 << 20}
    given |= {"skip_tokenizer_init": True}
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)

    def is_clear(llm, tokens):
        """No other processor's rounding may tip a choice."""
        [result] = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
        tops = [sorted(each.logprob for each in row.values()) for row in result.outputs[0].logprobs]
        return all(top[-1] - top[-2] > 0.1 for top in tops)

    with LLM(**given) as llm:
        prompts = (Random(seed).choices(range(32), k=length) for seed in range(1000))
        tokens = next(t for t in prompts if is_clear(llm, t) and is_clear(llm, t[:36]))
    prompt = {"prompt_token_ids": tokens} | salt
    with LLM(**given, kv_transfer_config=store) as llm:
        llm.generate(prompt, params, use_tqdm=False)
    with LLM(**given, kv_transfer_config=store) as llm:
        [result] = llm.generate(prompt, params, use_tqdm=False)
    print(name, result.num_cached_tokens, len(list(Path("stores", name).iterdir())), flush=True)
    assert result.num_cached_tokens
    return {"options": options, "prompt": prompt, "cached": result.num_cached_tokens}


def write_stores():
    os.environ["OUTRIDER_INSTRUCTION_SET"] = "portable"
    with tarfile.open(HERE / "head.tar.xz") as archive:
        archive.extractall(filter="data")
    write_models()
    written = {name: write_store(name, *case) for name, case in cases().items()}
    shutil.rmtree("target")
    shutil.rmtree("head")
    # The first store to be pinned is older than this script, and is taken as it is.
    shutil.copytree(HERE.parent / "store_format_1", "configs/first")
    shutil.move("configs/first/store", "stores/first")
    written["first"] = {
        "options": {"model": "ROOT/configs/first", "load_format": "dummy"},
        "prompt": {"prompt_token_ids": list(range(1, 21))},
        "cached": 16,
        "max_tokens": 1,
    }
    Path("cases.json").write_text(json.dumps(written))


def write_head():
    tiny_models.VOCAB = 288
    sizes = SMALL | {"vocab_size": 288, "head_dim": 16}
    tiny_models.build("llama", **sizes).bfloat16().save_pretrained("target")
    tiny_models.add_tokenizer("target")
    flags = "--output head --minutes 1 --device cpu --max-model-len 200 --num-threads 1"
    command = [sys.executable, "-m", "outrider", "train-drafter", "target", *flags.split()]
    subprocess.run(command, check=True)


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            {"head": write_head, "stores": write_stores}[name]()
            with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
                for path in sorted(Path().iterdir()):
                    archive.add(path, filter=anonymous)
