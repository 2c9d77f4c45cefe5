"""Checkpoints as trainers and publishers save them, and what is said of their unused parts."""

import json
import math
import shutil

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText

from outrider import SamplingParams
from outrider.loading.repository import Repository
from outrider.runner.families import parse_family, resolve_config
from support import tiny_gguf, tiny_models
from support.helpers import as_prompts, cpu_llm, edit_json
from support.oracle import assert_matches, scores
from support.tiny_deepseek import read, write

TOWER = tiny_models.SMALL_TOWER
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}


def axes(*sections):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    }


# The family, what the wrapper's own text model has besides, and the tower
WRAPPERS = {
    "qwen3_vl": ("qwen3", axes(6, 5, 5), QWEN_TOWER),
    "qwen3_vl_moe": ("qwen3_moe", axes(6, 5, 5), QWEN_TOWER),
    "qwen2_5_vl": ("qwen2", axes(2, 3, 3) | {"tie_word_embeddings": False}, QWEN_TOWER),
    "glm4v_moe": ("glm4_moe", axes(2, 3, 3) | {"use_qk_norm": False}, QWEN_TOWER),
    "mistral3": ("ministral3", {"model_type": "ministral3"}, TOWER | {"model_type": "pixtral"}),
    "llava": ("llama", {"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}),
    "idefics3": ("llama", {"model_type": "llama", "pad_token_id": 0}, TOWER),
    "gemma3": ("gemma3_text", {"final_logit_softcapping": None}, TOWER),
    "gemma4": ("gemma4_text", {"pad_token_id": 0}, TOWER | {"num_key_value_heads": 2}),
    "gemma4_unified": ("gemma4_text", {"enable_moe_block": False, "pad_token_id": 0}, {}),
    "llama4": ("llama4_text", {}, TOWER | {"vision_output_dim": 16}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_model_of_a_wrapper(tmp_path, wrapper, caplog):
    family, own, tower = WRAPPERS[wrapper]
    text = tiny_models.COMMON | tiny_models.EVERY_FAMILY[family] | own
    tied = text["tie_word_embeddings"]
    text = json.loads(json.dumps(text))
    config = AutoConfig.for_model(
        wrapper, text_config=text, vision_config=dict(tower), tie_word_embeddings=tied
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    tiny_models.fill(model, 0, tied).save_pretrained(tmp_path)
    assert_matches(tmp_path, tiny_models.load(tmp_path), length=60)


def test_an_image_is_refused_by_name(llama):
    content = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {}}]
    with cpu_llm(llama) as llm, pytest.raises(ValueError, match=r"only text .* 'image_url'"):
        llm.chat([{"role": "user", "content": content}])


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("LLaMAForCausalLM", "", ""),
        ("FSDPLlamaForCausalLM", ".mlp.", "._fsdp_wrapped_module.mlp."),
        ("LlamaForCausalLM", ".mlp.", "._checkpoint_wrapped_module.mlp."),
        ("OptimizedModuleForCausalLM", "", "_orig_mod."),
        ("LlamaForCausalLM", "", "module."),
    ],
)
def test_a_model_that_was_wrapped_for_training(llama, folder, name, old, new):
    edit_json(folder / "config.json", architectures=[name])
    write(folder, {key.replace(old, new, 1): each for key, each in read(folder).items()})
    assert torch.equal(scores(folder), scores(llama))


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LlamaForSequenceClassification"]},
        {"architectures": ["OtherForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Other"}},
        {"architectures": [], "model_type": "paligemma", "text_config": {"model_type": "gemma2"}},
    ],
)
def test_another_model_under_a_known_type_is_refused(folder, changes):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match="unsupported architecture"):
        scores(folder)


def test_unknown_keys_and_files_are_named(folder, tmp_path, caplog):
    path = tiny_gguf.convert(folder, tmp_path / "m.gguf", edit=lambda out: out.add_clamp_kqv(8.0))
    rope = tiny_models.LLAMA3_ROPE | {"alpha": 2}
    edit_json(folder / "config.json", clip_qkv=8, unset=None, rope_parameters=rope)
    (folder / "medusa_lm_head.safetensors").touch(), (folder / "training_args.bin").touch()
    scores(folder), scores(path)
    config, files, keys = caplog.messages
    assert "ignored: clip_qkv, rope_parameters.alpha." in config
    assert files.endswith("not loaded: medusa_lm_head.safetensors")
    assert "ignored: llama.attention.clamp_kqv." in keys


def test_a_key_that_the_maths_takes_for_granted_is_refused(tmp_path):
    folder = tiny_models.make("deepseek_v3", tmp_path, num_hidden_layers=2)
    edit_json(folder / "config.json", scoring_func="softmax")
    with pytest.raises(ValueError, match="scoring_func is 'softmax'; only 'sigmoid'"):
        scores(folder)


def test_attn_factor_multiplies_yarns_gain(tmp_path):
    yarn = tiny_models.YARN | {"rope_theta": 1e6, "factor": 4.0, "mscale_all_dim": 0.0}
    expected = scores(
        tiny_models.make("qwen3", tmp_path / "a", rope_parameters=yarn | {"attention_factor": 1.0})
    )
    folder, factor = shutil.copytree(tmp_path / "a", tmp_path / "b"), 1 / (1 + 0.1 * math.log(4))
    edit_json(folder / "config.json", rope_parameters=yarn | {"attn_factor": factor})
    path = tiny_gguf.convert(
        folder, tmp_path / "m.gguf", edit=lambda out: out.add_rope_scaling_yarn_attn_factor(factor)
    )
    for model in (folder, path):
        assert_close(scores(model), expected, atol=1e-4, rtol=0)


def test_minimax_rotates_as_many_channels_as_its_config_says(tmp_path):
    folder = tiny_models.make("minimax_m2", tmp_path, num_hidden_layers=1)
    edit_json(folder / "config.json", ["rope_parameters", "partial_rotary_factor"], rotary_dim=8)
    rope = parse_family(resolve_config(Repository(str(folder)), {})).rope_parameters
    assert rope.partial_rotary_factor == 8 / 32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_damaged_weight_is_named(folder, dtype, value):
    tensors = {name: each.to(dtype) for name, each in read(folder).items()}
    tensors["model.layers.3.mlp.up_proj.weight"][5, 7] = value
    write(folder, tensors)
    with pytest.raises(ValueError, match=r"layers\.3\.mlp\.up_proj\.weight has a NaN"):
        scores(folder, quantization="int8")


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_logits_that_are_not_finite_end_only_their_request(tmp_path, quantization):
    tensors = read(folder := tiny_models.make("granite", tmp_path, embedding_multiplier=1e33))
    tensors["model.embed_tokens.weight"][9] = 1e6  # finite, until Granite scales it
    write(folder, tensors)
    with cpu_llm(folder, quantization=quantization, skip_tokenizer_init=True) as llm:
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
        good, bad = llm.generate(as_prompts([1, 2], [1, 9]), params)
    assert good.outputs[0].finish_reason == "length"
    assert bad.outputs[0].finish_reason == "error" and "not finite" in bad.outputs[0].stop_reason


def test_a_setting_outside_a_wrappers_text_config_is_named(tmp_path, caplog):
    folder = tiny_models.make("muse_glimmer", tmp_path)
    edit_json(folder / "config.json", rope_scaling=tiny_models.YARN)
    scores(folder)
    assert "rope_scaling (outside text_config)" in caplog.text
