"""Hybrids in the forms that they are published in, and their real sizes."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from support import tiny_deepseek, tiny_hybrids, tiny_models, tiny_quantized
from support.helpers import plan
from support.oracle import assert_matches, scores
from support.packing import pack, said_by

SMALL, MIB = {"num_hidden_layers": 3}, 1 << 20
QWEN_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_in_its_wrapper_with_stacked_experts(tmp_path, family, tied):
    oracle = tiny_models.load(
        folder := tiny_hybrids.make(family, tmp_path, tie_word_embeddings=tied, **SMALL)
    )
    assert_matches(tiny_hybrids.as_released(folder), oracle, length=40)


def is_projection(name):
    return name.endswith(("_proj.weight", "_qkv.weight", "_z.weight", "_qkvz.weight"))


def fp8(weight, weight_block_size):
    codes, scales, values = tiny_deepseek.to_fp8(weight, weight_block_size[0], False)
    return values, {"weight": codes, "weight_scale_inv": scales}


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next"])
@pytest.mark.parametrize(
    ("writer", "settings"),
    [
        (fp8, {"weight_block_size": [32, 32]}),
        (tiny_quantized.awq, {}),
        (tiny_quantized.gptq, {"desc_act": True}),
    ],
)
def test_quantised_projections_keep_their_values(tmp_path, family, writer, settings):
    """Each is split into queries, keys and values, which Qwen3-Next has by head."""
    folder = tiny_models.make(family, tmp_path / "stored", **SMALL)
    exact = shutil.copytree(folder, tmp_path / "exact")
    tiny_quantized.store(folder, exact, writer, settings, is_projection)
    # The offsets of asymmetric groups are rounded to float16.
    tolerance = 1e-4 if writer is fp8 else 2e-2
    assert_close(scores(folder, backend="reference"), scores(exact), atol=tolerance, rtol=0)


def test_an_fp8_table_of_ngrams(tmp_path):
    folder = tiny_models.make("qwen4_exp_text", tmp_path / "stored", **SMALL)
    exact, stored = shutil.copytree(folder, tmp_path / "exact"), tiny_deepseek.read(folder)
    shards = {k: (v * 64).to(torch.float8_e4m3fn) for k, v in stored.items() if ".shard_" in k}
    scale = {min(shards).partition("shard_")[0] + "weight_scale": torch.tensor([1 / 64])}
    tiny_deepseek.write(exact, stored | {k: v.float() / 64 for k, v in shards.items()})
    tiny_deepseek.write(folder, stored | shards | scale)
    assert said_by(folder) == said_by(exact) == said_by(pack(folder, tmp_path / "packed"))


@pytest.mark.parametrize("family", tiny_models.HYBRIDS)
def test_random_weights(tmp_path, family):
    assert scores(tiny_models.make(family, tmp_path), load_format="dummy").isfinite().all()


def test_drafts_cost_the_27b_a_fraction_of_one_state(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_27B))
    drafter = json.dumps({"method": "mtp", "num_speculative_tokens": 7})
    sizes = json.loads(plan(tmp_path, "-pp", "2", "--speculative-config", drafter, "--json"))
    one_state = 48 * 48 * 128 * 128 * 4
    assert one_state == 144 * MIB and round(sizes["parameters"] / 1e9) == 27
    assert one_state < sum(x["cache_bytes_per_request"] for x in sizes["stages"]) < 1.5 * one_state
