"""A config that is completed without transformers means what it would with it."""

import copy
import json

import pytest
from transformers import AutoConfig

from outrider.kv_transfer.config_key import config_key
from outrider.loading.config import complete_config
from outrider.loading.defaults import FAMILIES
from outrider.loading.repository import Repository
from outrider.runner import families
from support import tiny_gguf, tiny_models

OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
CHANGES = [
    {"rope_parameters": None, "rope_theta": 5e4, "torch_dtype": "float16"},
    {"rope_parameters": None, "rope_theta": 5e4, "rope_scaling": OLD_YARN},
    {"rope_parameters": None, "rope_scaling": OLD_YARN},
    {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    {"rope_scaling": {"type": "linear", "factor": 2.0}, "partial_rotary_factor": 0.5},
    {"rope_scaling": {"type": "linear"}},
    {"rope_scaling": OLD_YARN, "original_max_position_embeddings": 1024},
    {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2, "layer_types": None},
    {"use_sliding_window": False, "sliding_window": 9, "layer_types": None},
    {"no_rope_layers": None, "no_rope_layer_interval": 3},
    {"layer_types": ["full_attention"]},
    {"head_dim": None},
    {"num_key_value_heads": None},
    {"dtype": "half"},
]


def meaning(complete, *arguments):
    """All that is read of a config."""
    try:
        config = complete(*arguments)
        family = families.parse_family(config)
    except ValueError:
        return "refused"
    others = ("dtype", "architectures", "num_nextn_predict_layers", "quantization_config")
    return family, bytes(config_key(config)), [config.get(key) for key in others]


@pytest.fixture
def asked(monkeypatch):
    """The configs that were left to transformers."""
    seen = []

    def watch(*arguments):
        seen.append(arguments)
        return complete_config(*arguments)

    monkeypatch.setattr(families, "complete_config", watch)
    return seen


def assert_as_in_transformers(path, model_type):
    repository = Repository(str(path))
    expected = meaning(complete_config, families.stored_config(repository), {}, model_type)
    assert meaning(families.resolve_config, repository, {}) == expected


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_config_with_any_key_changed_or_missing(tmp_path, model_type, asked):
    own = (tiny_models.FAMILIES | tiny_models.SPARSE_FAMILIES)[model_type]
    saved = AutoConfig.for_model(model_type, **copy.deepcopy(tiny_models.COMMON | own)).to_dict()

    def check(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_as_in_transformers(tmp_path, model_type)

    check(saved)
    assert not asked
    for changes in CHANGES:
        check(saved | changes)
    for missing in saved.keys() - {"model_type"}:
        check({key: value for key, value in saved.items() if key != missing})


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_gguf_file_says_enough(tmp_path, model_type, asked):
    all_sparse = {"mlp_only_layers": []} if model_type == "qwen3_moe" else {}  # as GGUF has it
    folder = tiny_models.make(model_type, tmp_path / "folder", num_hidden_layers=2, **all_sparse)
    assert_as_in_transformers(tiny_gguf.convert(folder, tmp_path / "m.gguf"), model_type)
    assert not asked
