"""Promise 1, stores and splits, for each family that is registered."""

import functools

import pytest
import torch
from torch.testing import assert_close

from support import tiny_models, tiny_published
from support.helpers import NGRAM
from support.oracle import scores
from support.packing import pack
from support.same_text import check

VARIANTS = {"gemma4_edge": ("gemma4_text", tiny_models.GEMMA4_EDGE)}
every_family = pytest.mark.parametrize("family", [*tiny_models.EVERY_FAMILY, *VARIANTS, "kimi_k3"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def make(name):
        if name == "kimi_k3":
            return tiny_published.make(
                name, tmp_path_factory.mktemp(name), vocab_size=tiny_models.VOCAB
            )
        family, overrides = VARIANTS.get(name, (name, {}))
        return tiny_models.make(family, tmp_path_factory.mktemp(name), **overrides)

    return make


@every_family
def test_chunks_drafts_stages_and_a_store_change_nothing(models, family, tmp_path):
    store = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}
    options = {"kv_transfer_config": store, "speculative_config": NGRAM}
    first = check(models(family), max_num_batched_tokens=37, **options)
    assert first.cached_tokens > 256 and 0 < first.accepted_tokens < first.draft_tokens
    second = check(models(family), pipeline_parallel_size=3, **options)
    assert second.store_loaded_tokens >= 256 and second.store_errors == 0


@every_family
def test_tensor_ranks(models, family):
    found = scores(models(family), tensor_parallel_size=2)
    assert_close(found, scores(models(family)), atol=1e-4, rtol=0)


@every_family
def test_a_packed_model(models, family, tmp_path):
    assert torch.equal(scores(pack(models(family), tmp_path / "packed")), scores(models(family)))
