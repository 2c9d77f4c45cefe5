"""LoRA adapters that peft wrote, against peft's own merge."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from support import tiny_gguf, tiny_models
from support.helpers import cpu_llm, edit_json
from support.oracle import PROMPT, scores
from support.packing import pack
from support.same_text import check

ALL = {"target_modules": "all-linear"}
CASES = {
    "plain": ("llama", {"target_modules": ["q_proj", "v_proj"]}),
    "patterns": (
        "llama",
        ALL | {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}},
    ),
    "rslora": ("llama", ALL | {"use_rslora": True}),
    "dora": ("llama", ALL | {"use_dora": True}),
    "both ends": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "whole modules": ("llama", ALL | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "a tied head": ("qwen2", ALL | {"modules_to_save": ["lm_head"]}),
    "biases": ("qwen2", ALL | {"bias": "lora_only"}),
    "fused": ("phi3", ALL),
    "centred norms": ("gemma3_text", ALL | {"modules_to_save": ["q_norm"]}),
    "recurrent": ("qwen3_5_text", ALL),
    "wrapped": ("muse_glimmer", {"target_modules": ["q_proj", "down_proj"]}),
}


def train(base, folder, settings, tokens=None):
    """Returns the logprobs of peft's merged model."""
    model = tiny_models.load(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    generator = torch.Generator().manual_seed(0)
    for each in model.parameters():
        if each.requires_grad:
            each.data += 0.05 * torch.randn(each.shape, generator=generator)
    model.save_pretrained(folder)
    return tiny_models.score(model.merge_and_unload(), PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]


@pytest.mark.parametrize("case", CASES)
def test_against_peft(tmp_path, case):
    family, settings = CASES[case]
    base = tiny_models.make(family, tmp_path / "base")
    expected = train(base, tmp_path / "adapter", settings)
    assert (scores(base) - expected).abs().max() > 0.1
    assert_close(scores(base, lora=str(tmp_path / "adapter")), expected, atol=1e-4, rtol=0)


@pytest.fixture
def adapter(llama, tmp_path):
    train(llama, tmp_path / "adapter", ALL | {"use_dora": True})
    return tmp_path / "adapter"


def test_every_way_to_give_one(llama, adapter, tmp_path):
    expected = scores(llama, lora=str(adapter))
    both = shutil.copytree(adapter, shutil.copytree(llama, tmp_path / "both"), dirs_exist_ok=True)
    for model in (adapter, both, pack(adapter, tmp_path / "packed")):
        assert torch.equal(scores(model), expected)
    assert torch.equal(scores(adapter, pipeline_parallel_size=2), expected)
    assert_close(scores(adapter, tensor_parallel_size=2), expected, atol=1e-4, rtol=0)


def test_added_tokens(llama, tmp_path):
    expected = train(llama, tmp_path, ALL | {"modules_to_save": ["embed_tokens", "lm_head"]}, 520)
    assert_close(scores(tmp_path), expected, atol=1e-4, rtol=0)


def test_a_store_tells_adapters_apart(llama, adapter, tmp_path):
    store = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path / "kv")}}
    stronger = shutil.copytree(adapter, tmp_path / "stronger")
    edit_json(stronger / "adapter_config.json", lora_alpha=12)
    hits = [
        check(x, kv_transfer_config=store).store_loaded_tokens
        for x in (llama, adapter, stronger, adapter)
    ]
    assert hits[:3] == [0, 0, 0] and hits[3] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS"),
        ({"layer_replication": [[0, 2]]}, "layer_replication cannot be merged"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens cannot be merged"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the model's own weights"),
        ({"init_lora_weights": "astra"}, "changed the model's own weights"),
        ({"base_model_name_or_path": "/no/such/model"}, "its base model is not to be had"),
    ],
)
def test_what_cannot_be_merged_is_named(adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(ValueError, match=message):
        scores(adapter)


def test_the_wrong_base_is_named(llama, adapter, tmp_path):
    for base, message in [
        (
            tiny_models.make("llama", tmp_path / "a", num_hidden_layers=2),
            r"layers\.2.* do not have",
        ),
        (tiny_models.make("llama", tmp_path / "b", head_dim=16), "factors do not fit"),
        (tiny_gguf.convert(llama, tmp_path / "m.gguf"), "cannot be merged into a GGUF file"),
        (pack(llama, tmp_path / "packed"), "cannot be merged into a packed model"),
    ]:
        with pytest.raises(ValueError, match=message):
            scores(base, lora=str(adapter))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: {}, "has no tensor of the text model"),
        (lambda tensors: {name: torch.zeros(0) for name in tensors}, "is empty"),
        (lambda tensors: {name: x / 0 for name, x in tensors.items()}, "the adapter is damaged"),
    ],
)
def test_a_save_that_went_wrong_is_named(adapter, spoil, message):
    path = adapter / "adapter_model.safetensors"
    save_file(spoil({name: each.clone() for name, each in load_file(path).items()}), path)
    with pytest.raises(ValueError, match=message):
        scores(adapter)


def test_its_own_sampling_defaults_count_and_unknown_settings_are_named(adapter, caplog):
    edit_json(adapter / "generation_config.json", temperature=0.1)
    edit_json(adapter / "adapter_config.json", use_magic=True)
    with cpu_llm(adapter) as llm:
        assert llm.get_default_sampling_params().temperature == 0.1
    assert "use_magic" in caplog.text
