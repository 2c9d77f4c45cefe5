"""A store's keys follow config.json, and nothing in the code that reads it."""

import msgspec
import pytest

from outrider.kv_transfer.config_key import config_key
from outrider.models import families
from support import tiny_models
from support.planning import plan_for


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v4", "granitemoe"])
def test_a_key_outlives_a_rename_and_a_new_setting(tmp_path, monkeypatch, model_type):
    config = plan_for(tiny_models.make(model_type, tmp_path)).source.config
    before = config_key(config)

    class Renamed(families()[model_type], kw_only=True):
        cap: float | None = msgspec.field(default=None, name="logit_cap")

    monkeypatch.setitem(families(), model_type, Renamed)
    assert config_key(config) == before
    assert config_key(config | {"transformers_version": "9", "logit_cap": None}) == before
    assert b"logit_cap" in bytes(config_key(config | {"logit_cap": 30.0}))
    assert config_key(config | {"rms_norm_eps": 0.5}) != before
