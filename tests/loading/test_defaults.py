"""A config means what it does to transformers, which is never asked what that is."""

import copy
import json
import sys

import pytest
from transformers import AutoConfig

from outrider.kv_transfer.config_key import config_key
from outrider.loading.repository import Repository
from outrider.runner.families import SIZES, parse_family, resolve_config
from support import tiny_models

OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
CHANGES = [
    {"rope_parameters": None, "rope_theta": 5e4, "torch_dtype": "float16"},
    {"rope_parameters": None, "rope_theta": 5e4, "rope_scaling": OLD_YARN},
    {"rope_parameters": None, "rope_scaling": OLD_YARN},
    {"rope_parameters": None, "rope_scaling": {"type": "yarn", "factor": 4.0}},
    {"rope_parameters": None, "rope_scaling": {"type": "linear"}},
    {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2, "layer_types": None},
    {"use_sliding_window": False, "sliding_window": 9, "layer_types": None},
    {"no_rope_layers": None, "no_rope_layer_interval": 3},
    {"layer_types": ["full_attention"]},
    {"head_dim": None},
    {"num_key_value_heads": None},
    {"dtype": "half"},
]
# Stores hold keys for these, in which even a setting that changes nothing is spelt.
RELEASED = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "minimax_m2", "deepseek_v3")
# Without these, transformers goes by a model of its own. Outrider goes by other keys, or refuses.
DIFFERENT = {
    "nemotron_h": {"layers_block_type", "layer_norm_epsilon"},
    "ministral3": {"rope_parameters"},
    "step3p7": {"layer_types", "num_sliding_attention_heads"},
    **{each: {"mlp_layer_types"} for each in ("glm4_moe_lite", "glm5_next", "kimi_linear")},
}


def meaning(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    try:
        resolved = resolve_config(Repository(str(folder)), {})
        return parse_family(resolved), bytes(config_key(resolved)), resolved["dtype"]
    except ValueError:
        return "refused"


def assert_as_in_transformers(folder, config):
    settings = copy.deepcopy(config)
    try:
        spelt_out = AutoConfig.for_model(settings.pop("model_type"), **settings).to_dict()
    except Exception:
        return  # it may be stricter
    assert meaning(folder, config) == meaning(folder, spelt_out)


def saved_config(family):
    return json.loads(json.dumps(tiny_models.config_of(family).get_text_config().to_dict()))


@pytest.mark.parametrize("family", sorted(tiny_models.EVERY_FAMILY.keys() - tiny_models.STAND_INS))
def test_a_config_with_any_key_missing(tmp_path, family, caplog):
    saved = saved_config(family)
    assert meaning(tmp_path, saved) != "refused" and not caplog.text
    for missing in sorted(saved.keys() - {"model_type"} - SIZES - DIFFERENT.get(family, set())):
        print(missing)
        assert_as_in_transformers(tmp_path, {k: v for k, v in saved.items() if k != missing})


@pytest.mark.parametrize("family", RELEASED)
def test_older_spellings(tmp_path, family):
    for changes in CHANGES:
        print(changes)
        assert_as_in_transformers(tmp_path, saved_config(family) | changes)


@pytest.mark.parametrize("family", sorted(tiny_models.EVERY_FAMILY.keys() - tiny_models.STAND_INS))
def test_transformers_is_not_asked(tmp_path, family, monkeypatch):
    saved = saved_config(family)
    expected = meaning(tmp_path, saved)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert meaning(tmp_path, saved) == expected


def test_a_wrapper_may_leave_out_sizes(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    family, *_ = meaning(tmp_path, {"model_type": "gemma3", "text_config": text})
    assert (family.vocab_size, family.num_attention_heads, family.head_dim) == (262208, 8, 256)
