"""The large models' files: their names, their formats and their sizes."""

import json
import shutil

import pytest
import torch

from outrider import SamplingParams
from outrider.ops.cpu.backend import CpuOps
from outrider.quant.stored import layout_of
from support import tiny_deepseek, tiny_models
from support.helpers import complete, cpu_llm, edit_json, plan
from support.oracle import assert_matches, scores


def result(folder, **options):
    with cpu_llm(folder, skip_tokenizer_init=True, **options) as llm:
        return complete(llm, tiny_models.prompt(140), SamplingParams(temperature=0, logprobs=1))


def test_both_dialects_of_v4(tmp_path):
    expected = result(tiny_models.make("deepseek_v4", tmp_path))
    tiny_deepseek.add_mtp(tmp_path, "deepseek_v4")
    tiny_deepseek.as_released(tmp_path)
    assert "embed.weight" in tiny_deepseek.read(tmp_path) and result(tmp_path) == expected
    with cpu_llm(tiny_models.add_tokenizer(tmp_path)) as llm:  # which has no use for that config
        assert llm.get_tokenizer().encode("a")


def test_kimi_alone_and_beside_a_vision_tower(tmp_path):
    expected, path = result(tiny_models.make("deepseek_v3", tmp_path)), tmp_path / "config.json"
    edit_json(path, model_type="kimi_k2")
    assert result(tmp_path) == expected
    wrapper = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    path.write_text(json.dumps(wrapper | {"text_config": json.loads(path.read_text())}))
    tensors = {
        f"language_model.{name}": each for name, each in tiny_deepseek.read(tmp_path).items()
    }
    tiny_deepseek.write(tmp_path, tensors | {"vision_tower.patch.weight": torch.ones(2)})
    assert result(tmp_path) == expected


def published(tmp_path, family, block):
    """In few bits, and with the same values in float32."""
    exact = tiny_models.make(family, tmp_path / "exact")
    folder = shutil.copytree(exact, tmp_path / "published")
    tiny_deepseek.store_in_few_bits(folder, exact, block)
    return folder, exact


@pytest.fixture
def packed_bits(monkeypatch):
    """Of the quantised matrices that the CPU backend has been given."""
    seen, pack = set(), CpuOps.pack_parts

    def watch(ops, parts, *rest):
        seen.update(layout.bits for layout in map(layout_of, parts) if layout)
        return pack(ops, parts, *rest)

    monkeypatch.setattr(CpuOps, "pack_parts", watch)
    return seen


def test_fp8_keeps_its_values_and_its_size(tmp_path, packed_bits):
    folder, exact = published(tmp_path, "deepseek_v3", 32)
    for backend in ("cpu", "reference"):
        assert_matches(folder, tiny_models.load(exact), length=140, backend=backend)
    assert packed_bits == {8}


def test_fp4_experts_keep_their_values_and_their_size(tmp_path, packed_bits):
    folder, exact = published(tmp_path, "deepseek_v4", 128)
    assert_matches(folder, tiny_models.load(exact), length=140, backend="reference")
    # Their kernel rounds activations to int8, and a near tie may change an expert.
    assert (scores(folder) - scores(exact)).abs().median() < 0.05
    assert packed_bits == {8, 4}


def test_position_scaling_as_in_llama_4(tmp_path):
    folder = tiny_models.make("deepseek_v3", tmp_path)
    oracle, beta = tiny_models.load(folder), 0.3

    def scale(module, inputs, queries):
        return queries * (1 + beta * (torch.arange(queries.shape[1]) // 128).log1p())[:, None]

    for layer in oracle.model.layers:
        layer.self_attn.q_b_proj.register_forward_hook(scale)
    edit_json(
        folder / "config.json",
        llama_4_scaling={"beta": beta, "original_max_position_embeddings": 128},
    )
    assert_matches(folder, oracle)


def test_a_routing_table_is_checked_before_a_kernel_trusts_it(tmp_path):
    tensors = tiny_deepseek.read(tiny_models.make("deepseek_v4", tmp_path))
    tensors["model.layers.0.ffn.gate.tid2eid"][7, 0] = 8
    tiny_deepseek.write(tmp_path, tensors)
    with pytest.raises(ValueError, match="tid2eid has entries outside 0 to 7"):
        result(tmp_path)


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
V4 = FP8 | {"model_type": "deepseek_v4", "expert_dtype": "fp4"}
PUBLISHED = {
    # The settings that differ from transformers' defaults; billions of parameters, in all and for
    # a token; cache bytes for each token
    "V4-Flash": (V4 | {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}, 284, 13, 6880),
    "V4-Pro": (
        V4
        | {
            "hidden_size": 7168,
            "num_hidden_layers": 61,
            "num_attention_heads": 128,
            "q_lora_rank": 1536,
        }
        | {
            "o_groups": 16,
            "index_topk": 1024,
            "n_routed_experts": 384,
            "moe_intermediate_size": 3072,
        }
        | {"compress_ratios": [128, *[128, 4] * 30, 0]},
        1600,
        49,
        9848,
    ),
    "V3": (FP8 | {"model_type": "deepseek_v3"}, 671, 37, 70_272),
    "V3.2": (FP8 | {"model_type": "deepseek_v32"}, 671, 37, 85_888),
    "Kimi-K2": (
        FP8
        | {
            "model_type": "kimi_k2",
            "architectures": ["DeepseekV3ForCausalLM"],
            "vocab_size": 163840,
        }
        | {
            "num_attention_heads": 64,
            "n_routed_experts": 384,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
        },
        1000,
        32,
        70_272,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_plans_agree_with_the_published_sizes(tmp_path, name):
    config, total, active, per_token = PUBLISHED[name]
    edit_json(tmp_path / "config.json", **config)
    sizes = json.loads(plan(tmp_path, "-pp", "4", "-sc", "none", "--json"))
    # Published counts are rounded, and differ on whether an embedding is active.
    assert sizes["parameters"] / 1e9 == pytest.approx(total, rel=0.03)
    assert sizes["active_parameters"] / 1e9 == pytest.approx(active, abs=1.5)
    assert sum(stage["cache_bytes_per_token"] for stage in sizes["stages"]) == per_token
    if name == "V4-Flash":
        assert sum(stage["weight_bytes"] for stage in sizes["stages"]) / 2**30 == pytest.approx(
            145, rel=0.06
        )
        assert sum(
            stage["cache_bytes_per_request"] for stage in sizes["stages"]
        ) / 2**20 == pytest.approx(17, rel=0.01)
        assert "0 to 42" in plan(tmp_path, "-pp", "2", "-sc", '{"method": "mtp"}')
