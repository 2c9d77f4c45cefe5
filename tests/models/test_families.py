"""What a family needs, and its checkpoints in the forms that they are published in."""

import logging
import sys

import pytest
import torch
from transformers.utils.logging import warning_once

from outrider import models
from support import tiny_deepseek, tiny_gguf, tiny_models
from support.helpers import edit_json
from support.oracle import assert_matches, scores

NEW_FILE = """
from outrider.loading.views import Deinterleaved
from outrider.models.llama import Llama


class Ernie(Llama, kw_only=True):
    model_type = "ernie4_5"
    architecture = "Ernie4_5ForCausalLM"

    def adapt(self, index):
        index = index.changed("q_proj", Deinterleaved(self.num_attention_heads))
        return index.changed("k_proj", Deinterleaved(self.num_key_value_heads))
"""


@pytest.fixture
def models_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "models").mkdir()
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(folder)])
    yield folder
    sys.modules.pop("outrider.models.ernie", None)
    models.families.cache_clear()


def test_a_new_file_is_all_that_a_family_needs(models_folder, llama, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny_models.EVERY_FAMILY, "ernie4_5", {"head_dim": 16})
    folder = tiny_models.make("ernie4_5", tmp_path / "ernie", num_hidden_layers=2)
    with pytest.raises(ValueError, match="unsupported architecture Ernie4_5ForCausalLM"):
        scores(folder)
    (models_folder / "ernie.py").write_text(NEW_FILE)
    models.families.cache_clear()
    assert_matches(folder, tiny_models.load(folder), length=40)
    # It inherits from Llama, and yet leaves it its GGUF files.
    found = scores(tiny_gguf.convert(llama, tmp_path / "m.gguf"))
    torch.testing.assert_close(found, scores(llama), atol=1e-4, rtol=0)


def test_every_family_has_a_tiny_model():
    runnable = {name for name, family in models.families().items() if not family.is_drafter}
    configs = map(tiny_models.config_of, tiny_models.EVERY_FAMILY.keys() - tiny_models.STAND_INS)
    assert runnable == {x.get_text_config().model_type for x in configs} | {*tiny_models.STAND_INS}


@pytest.mark.parametrize("spelling", ["su", "longrope", None])
@pytest.mark.parametrize(("length", "options"), [(40, {}), (100, {"max_model_len": 200})])
def test_phi_as_published(tmp_path, caplog, monkeypatch, spelling, length, options):
    """Like Phi-4-mini: tied, with partial RoPE and a window wider than its context."""
    shape = {"num_hidden_layers": 2, "tie_word_embeddings": True, "sliding_window": 4096}
    folder = tiny_models.make("phi3", tmp_path, **shape)
    factors = {key: tiny_models.LONGROPE[key] for key in ("short_factor", "long_factor")}
    edit_json(
        folder / "config.json",
        ["rope_parameters"],
        rope_scaling=spelling and factors | {"type": spelling},
        rope_theta=1e4,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=64,
        auto_map={"AutoConfig": "configuration_phi3.Phi3Config"},
    )
    oracle = tiny_models.load(folder)
    warning_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    assert_matches(folder, oracle, length, **options)
    assert not caplog.text


@pytest.mark.parametrize("family", ["granite", "granitemoe", "mixtral", "phi3", "smollm3"])
def test_a_tied_head_may_be_stored_or_not(tmp_path, caplog, family):
    folder = tiny_models.make(family, tmp_path, num_hidden_layers=2, tie_word_embeddings=True)
    expected, tensors = scores(folder), tiny_deepseek.read(folder)
    assert "lm_head.weight" not in tensors
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
    tiny_deepseek.write(folder, tensors | head)
    assert torch.equal(scores(folder), expected) and not caplog.text


def test_smollm3_may_slide_where_it_has_no_rope(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 17}
    folder = tiny_models.make("smollm3", tmp_path, num_hidden_layers=2, **window)
    assert_matches(folder, tiny_models.load(folder), length=60)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        *(
            (family, {"layer_types": ["full_attention"]}, "config.json: (?s:.*)layer_types")
            for family in ("mistral", "mixtral", "phi3", "qwen3", "smollm3")
        ),
        ("smollm3", {"no_rope_layers": [1]}, "config.json: .*no_rope_layers"),
        ("granite", {"logits_scaling": 0.0}, "config.json: .*logits_scaling"),
        ("granitemoe", {"num_local_experts": 7}, r"has shape \[8, 64\].*\[7, 64\]"),
        ("granitemoe", {"intermediate_size": 16}, r"input_linear.weight has shape \[64, 64\]"),
        ("mixtral", {"num_local_experts": 7}, r"unused: .*experts\.7\."),
        ("mixtral", {"num_local_experts": 9}, r"missing tensors: .*experts\.8\."),
        ("phi3", {"num_key_value_heads": 4}, r"qkv_proj.weight has shape \[128, 64\].*\[192, 64\]"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, family, changes, message):
    folder = tiny_models.make(family, tmp_path, num_hidden_layers=2)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        scores(folder)
