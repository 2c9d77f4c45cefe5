"""Gemma 4's borrowed caches: those of its later layers, and its assistant's."""

import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig

from support import tiny_models
from support.helpers import plan
from support.same_text import MTP, check, first_chain, open_llm

FAMILY, WINDOW = "gemma4_text", tiny_models.WINDOWS["sliding_window"]


@pytest.fixture(scope="module", params=[{}, tiny_models.GEMMA4_EDGE], ids=["large", "edge"])
def pair(request, tmp_path_factory):
    target = tiny_models.make(FAMILY, tmp_path_factory.mktemp("target"), **request.param)
    assistant = tiny_models.make_assistant(tmp_path_factory.mktemp("assistant"), request.param)
    return target, MTP | {"model": str(assistant)}


@torch.no_grad()
def assistant_logits(target, assistant, tokens, drafts):
    model, assistant, ids = (
        tiny_models.load(target),
        tiny_models.load(assistant),
        torch.tensor([tokens]),
    )
    out = model.model(ids[:, :-1], use_cache=False, return_shared_kv_states=True)
    shared, state, rows = dict(out.shared_kv_states), out.last_hidden_state[:, -1:], []
    shared["sliding_attention"] = [x[:, :, -WINDOW:] for x in shared["sliding_attention"]]
    for token in [tokens[-1], *drafts[:-1]]:
        inputs = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), state], -1)
        position = torch.tensor([[len(tokens) - 1]])
        step = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
        state = step.last_hidden_state
        rows.append(step.logits[0, 0])
    return torch.stack(rows)


def test_draft_logits_match_transformers(pair, draft_logits):
    target, config = pair
    prompt = tiny_models.clear_prompt(tiny_models.load(target), 46)
    tokens, drafts, ours = first_chain(target, config, draft_logits, prompt)
    assert_close(ours, assistant_logits(target, config["model"], tokens, drafts), atol=1e-4, rtol=0)


def test_the_same_drafts_are_accepted_for_every_cut_and_from_a_store(pair, tmp_path):
    target, config = pair
    store = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}
    alone = check(target, speculative_config=config, kv_transfer_config=store)
    assert 0 < alone.accepted_tokens < alone.draft_tokens
    for stages in (2, 3):
        stats = check(
            target,
            speculative_config=config,
            kv_transfer_config=store,
            pipeline_parallel_size=stages,
        )
        assert stats.accepted_tokens_by_position == alone.accepted_tokens_by_position
        assert stats.store_loaded_tokens > 0
    check(target, speculative_config=config | {"run_ahead": True}, pipeline_parallel_size=2)


def test_what_would_part_a_reader_from_its_cache_is_refused(pair):
    target, config = pair
    with pytest.raises(ValueError, match=r"\[5, 1\] does not fit: layers [24] to 5 share caches"):
        open_llm(target, speculative_config=config, pipeline_layer_partition=[5, 1])
    with pytest.raises(ValueError, match="the assistant reads the model's whole cache"):
        open_llm(target, speculative_config=config, tensor_parallel_size=2)
    with pytest.raises(ValueError, match="this is a drafter for Gemma 4"):
        open_llm(config["model"])


def test_the_31b_keeps_80_kib_a_token_and_its_windows(tmp_path):
    sizes = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
    rest = {"attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    AutoConfig.for_model(FAMILY, **sizes, **heads, **rest).save_pretrained(tmp_path)
    [stage] = json.loads(plan(tmp_path, "--json"))["stages"]
    assert stage["cache_bytes_per_token"] == 80 << 10
    assert stage["cache_bytes_per_request"] == 800 << 20
