"""Promise 1 for recurrent state, and the hybrids' drafters."""

import functools
import shutil

import pytest
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.engine import capacity
from support import tiny_hybrids, tiny_models
from support.helpers import NGRAM, as_prompts, complete, draft_model, eagle3, on_results
from support.same_text import LONG, MTP, PARAMS, PROMPTS, check, first_chain, open_llm, plain
from support.tiny_heads import Head

QWEN = "qwen3_5_text"
# One for each kind of recurrence, and the one with n-grams
KINDS = [QWEN, "qwen4_exp_text", "nemotron_h", "glm5_next"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(
        lambda family: tiny_hybrids.make(family, tmp_path_factory.mktemp(family))
    )


def some_are_accepted(stats):
    return 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("family", tiny_models.HYBRIDS)
def test_chunks_hits_threads_and_drafts_change_nothing(models, family):
    folder = models(family)
    stats = check(folder, max_num_batched_tokens=37, num_threads=3, speculative_config=NGRAM)
    assert stats.cached_tokens > 600 and some_are_accepted(stats)
    check(folder, quantization="int4", dtype="bfloat16", enforce_eager=True, block_size=24)


@pytest.mark.parametrize("family", KINDS)
def test_preemption_and_running_ahead(models, family, monkeypatch):
    monkeypatch.setattr(capacity, "SNAPSHOT_INTERVALS", (64,))
    monkeypatch.setattr(capacity, "MAX_KV_SLOTS", 384)  # few blocks, with state for everyone
    config = MTP | {"run_ahead": True}
    stats = check(models(family), pipeline_parallel_size=3, speculative_config=config, block_size=4)
    assert stats.preemptions > 0 and some_are_accepted(stats)


def test_every_drafter(models, tmp_path):
    folder, small = models(QWEN), tiny_models.make(QWEN, tmp_path / "small", num_hidden_layers=5)
    head = Head().save(tmp_path)
    for config in (draft_model(small), eagle3(head), MTP | {"adaptive": True, "run_ahead": True}):
        stats = check(folder, speculative_config=config, pipeline_parallel_size=2)
        assert config["adaptive"] or some_are_accepted(stats)


@pytest.mark.parametrize("family", [QWEN, "qwen4_exp_text"])
def test_a_hybrid_drafting_for_itself_is_always_right(models, family):
    folder = models(family)
    stats = check(folder, speculative_config=draft_model(folder), pipeline_parallel_size=2)
    assert stats.accepted_tokens == stats.draft_tokens > 200


@pytest.mark.parametrize(
    ("family", "cuts"), [(QWEN, range(1, 6)), *((family, [2]) for family in KINDS[1:])]
)
def test_mtp_accepts_the_same_drafts_for_every_cut(models, family, cuts):
    folder = models(family)
    alone = check(folder, speculative_config=MTP, max_num_seqs=1, enable_prefix_caching=False)
    assert min(alone.accepted_tokens_by_position) > 0 and some_are_accepted(alone)
    for cut in cuts:
        stats = check(folder, speculative_config=MTP, pipeline_layer_partition=[cut, 6 - cut])
        assert stats.accepted_tokens_by_position == alone.accepted_tokens_by_position
        assert stats.cached_tokens > 0


@pytest.mark.parametrize("family", tiny_models.HYBRIDS)
def test_draft_logits_match_transformers(models, family, draft_logits):
    prompt = tiny_models.clear_prompt(tiny_models.load(folder := models(family)), 46)
    tokens, drafts, ours = first_chain(folder, MTP, draft_logits, prompt)
    expected = tiny_hybrids.draft_logits(family, folder, tokens, drafts)
    assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", KINDS)
def test_a_store_gives_another_split_the_state(models, family, tmp_path):
    store = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}
    options = {"kv_transfer_config": store, "speculative_config": MTP}
    first = check(models(family), **options)
    second = check(models(family), pipeline_parallel_size=2, **options)
    assert second.store_loaded_tokens > 256 and second.store_errors == 0
    assert second.accepted_tokens == first.accepted_tokens


def test_a_lost_stage(models, monkeypatch, ranks):
    expected = plain(folder := models(QWEN))
    with open_llm(folder, pipeline_parallel_size=2, speculative_config=MTP) as llm:
        on_results(monkeypatch, {25: ranks[0].kill})
        assert [each.outputs for each in llm.generate(as_prompts(*PROMPTS), PARAMS)] == expected
        assert len(ranks) == 2


@pytest.mark.parametrize("family", [QWEN, "deepseek_v4"])
@pytest.mark.parametrize("drafter", [None, NGRAM])
def test_an_agents_next_turn_resumes_within_a_block(family, drafter, tmp_path):
    """Drafts that are accepted in the reply's last step come after any snapshot."""
    folder, opening = tiny_models.make(family, tmp_path), [7, 8, 9, 10]
    with (
        open_llm(folder, speculative_config=drafter, block_size=16) as llm,
        open_llm(folder, enable_prefix_caching=False) as fresh,
    ):
        for length in range(40, 57):
            history, params = (
                tiny_models.prompt(length, length),
                PARAMS[0].replace(max_tokens=length),
            )
            reply = complete(llm, history + opening, params).token_ids
            kept, dropped = history + opening + reply, history + reply[-9:]
            for turn, shared in ((kept, len(kept) - 4 * bool(drafter)), (dropped, len(history))):
                [result] = llm.generate(as_prompts([*turn, 1, 2, 3]), PARAMS[1])
                assert shared - result.num_cached_tokens <= 16
                assert result.outputs[0] == complete(fresh, [*turn, 1, 2, 3], PARAMS[1])


def test_a_long_prompt_leaves_others_their_snapshots(models, monkeypatch):
    monkeypatch.setattr(capacity, "SNAPSHOT_INTERVALS", (16,))
    monkeypatch.setattr(capacity, "MAX_SNAPSHOTS", 8)
    prompts, one = [[number] * 44 for number in range(5)], SamplingParams(max_tokens=1)
    with open_llm(models(QWEN)) as llm:
        llm.generate(as_prompts(*prompts), one)
        complete(llm, LONG, one)
        assert [x.num_cached_tokens for x in llm.generate(as_prompts(*prompts), one)] == [32] * 5


def test_an_mtp_layer_from_another_checkpoint(models, tmp_path):
    with_layer, without = models(QWEN), tiny_models.make(QWEN, tmp_path / "without")
    apart = tiny_hybrids.as_released(shutil.copytree(with_layer, tmp_path / "apart"))
    own = check(with_layer, speculative_config=MTP)
    stats = check(without, speculative_config=MTP | {"model": str(apart)})
    assert stats.accepted_tokens_by_position == own.accepted_tokens_by_position
    with pytest.raises(ValueError, match=r"no MTP layer \(mtp\.\*\); .* give that as 'model'"):
        open_llm(without, speculative_config=MTP)
    with pytest.raises(ValueError, match="without has no MTP layer"):
        open_llm(with_layer, speculative_config=MTP | {"model": str(without)})
