"""The maths, with transformers in float32 as the oracle."""

import pytest
import torch
from transformers import AutoTokenizer

from outrider import SamplingParams
from support import tiny_models
from support.helpers import cpu_llm, edit_json
from support.oracle import assert_matches

BACKENDS = ["reference", "cpu"]
NO_MULTIPLES = {
    "hidden_size": 75,
    "intermediate_size": 101,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 22,
    "vocab_size": 517,
    "attention_bias": True,
    "mlp_bias": True,
}
ACTIVATIONS = ["swish", "gelu", "gelu_pytorch_tanh", "relu2"]
SOME_LAYERS_SLIDE = {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 3}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in tiny_models.EVERY_FAMILY),
        ("gemma4_text", tiny_models.GEMMA4_EDGE),
        ("llama4_text", {"num_experts_per_tok": 1, "use_qk_norm": False}),
        ("llama", NO_MULTIPLES),
        ("qwen2", SOME_LAYERS_SLIDE),
        *(("llama", {"hidden_act": name}) for name in ACTIVATIONS),
        ("mixtral", {"hidden_act": "gelu", "sliding_window": 37}),
        ("granitemoe", {"hidden_act": "relu2", "tie_word_embeddings": True}),
    ],
)
def test_logprobs(tmp_path, family, overrides, backend):
    folder = tiny_models.make(family, tmp_path, **overrides)
    assert_matches(folder, tiny_models.load(folder), backend=backend)


ORIGINAL = {"original_max_position_embeddings": 64}
ROPES = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 6.0}
    | ORIGINAL,
    {"rope_type": "yarn", "factor": 32.0} | ORIGINAL,
    {"rope_type": "yarn", "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False}
    | ORIGINAL,
    {"rope_type": "yarn", "factor": 32.0, "attention_factor": 1.1, "beta_fast": 8.0} | ORIGINAL,
    {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [2.0, 3.0] * 8} | ORIGINAL,
]


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_every_spelling_of_rope(tmp_path, rope):
    current = rope | {"rope_theta": 5000.0}
    folder = tiny_models.make("llama", tmp_path, num_hidden_layers=2, rope_parameters=current)
    oracle = tiny_models.load(folder)
    oldest = {"type" if key == "rope_type" else key: value for key, value in rope.items()}
    for spelling in (
        {"rope_parameters": current},
        {"rope_theta": 5000, "rope_scaling": rope},
        {"rope_theta": 5000, "rope_scaling": oldest},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5000}, "rope_scaling": oldest},
    ):
        edit_json(
            folder / "config.json", ["rope_parameters", "rope_theta", "rope_scaling"], **spelling
        )
        assert_matches(folder, oracle, length=100, max_model_len=200)


@pytest.mark.hub
def test_greedy_text_of_a_real_model():
    name, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "Why is the sky blue?"}],
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        [expected] = tiny_models.load(name).generate(**inputs, do_sample=False, max_new_tokens=48)
    with cpu_llm(name, dtype="float32", max_model_len=256) as llm:
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=48))
    reply = result.outputs[0]
    assert result.prompt_token_ids + reply.token_ids == expected.tolist()
    assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
