"""Sliding-window layers keep only their window, and no text changes for it."""

import json

import pytest

from outrider import SamplingParams
from outrider.cache.pool import BlockPool
from outrider.engine.windows import WindowBlocks
from support import tiny_models
from support.helpers import NGRAM, as_prompts, cpu_llm, draft_model, plan

WINDOW, PROMPT = 37, tiny_models.prompt(400)
SOME_SLIDE = {
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
}
# Narrowed, so that n-grams are often right.
PARAMS = SamplingParams(seed=0, max_tokens=60, logprobs=0, logit_bias={3: 30, 5: 30})
LAYER_BYTES = 2 * 2 * 16 * 4  # for each token: a key and a value, two heads, in float32


@pytest.fixture(
    scope="module", params=[("mistral", {}), ("qwen2", SOME_SLIDE)], ids=["all", "some"]
)
def folder(request, tmp_path_factory):
    family, changes = request.param
    return tiny_models.make(family, tmp_path_factory.mktemp(family), **changes)


def engine(folder, **options):
    defaults = {"dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 600}
    return cpu_llm(folder, **defaults | options)


def run(llm, prompt):
    [result] = llm.generate(as_prompts(prompt), PARAMS)
    return result.outputs[0], result.num_cached_tokens


@pytest.fixture(scope="module")
def expected(folder):
    with engine(folder) as llm:
        output, _ = run(llm, PROMPT)
    scores = tiny_models.score(tiny_models.load(folder), PROMPT + output.token_ids)[399:]
    for row, token, entries in zip(scores, output.token_ids, output.logprobs):
        assert entries[token].logprob == pytest.approx(row[token].item(), abs=1e-4)
    return output


def test_a_context_fits_in_the_memory_that_the_plan_gives(folder, expected):
    [stage] = json.loads(plan(folder, "--dtype", "float32", "--json"))["stages"]
    per_token, per_request = stage["cache_bytes_per_token"], stage["cache_bytes_per_request"]
    assert per_token in (0, 2 * LAYER_BYTES)
    assert per_request == (6 * LAYER_BYTES - per_token) * WINDOW
    budget = int(608 * per_token + 2.2 * per_request)  # a window is held in whole blocks
    assert budget < 0.45 * 600 * 6 * LAYER_BYTES
    with engine(folder, kv_cache_memory_bytes=budget) as llm:
        results = llm.generate(as_prompts(PROMPT, PROMPT[:333], PROMPT), PARAMS)
    assert results[0].outputs[0] == results[2].outputs[0] == expected


def test_a_request_holds_a_window_and_a_step(folder, expected, monkeypatch):
    held, advance = [], WindowBlocks.advance

    def count_first(self, request, published):
        held.append(self.pool.size - self.pool.num_free)
        advance(self, request, published)

    monkeypatch.setattr(WindowBlocks, "advance", count_first)
    with engine(folder, max_num_batched_tokens=32) as llm:
        assert run(llm, PROMPT)[0] == expected
    assert max(held) <= -(-(WINDOW + 32) // 16) + 1 and held[-1] <= -(-WINDOW // 16) + 1


@pytest.mark.parametrize("block_size", [5, 16])
def test_prefixes_hit_anywhere_in_a_prompt_or_a_reply(folder, expected, block_size):
    next_turn = PROMPT + expected.token_ids + [9, 9]
    prompts = [PROMPT, [*PROMPT[:200], 1, 2], next_turn]
    with engine(folder, enable_prefix_caching=False) as llm:
        cold = [run(llm, prompt)[0] for prompt in prompts]
    with engine(folder, block_size=block_size) as llm:
        run(llm, PROMPT)
        warm, cached = zip(*(run(llm, prompt) for prompt in prompts))
    assert [*warm] == cold
    assert [*cached] == [length // block_size * block_size for length in (399, 200, 459)]


def test_choices_share_a_prompt_that_has_lost_only_its_window_blocks(folder):
    short = PROMPT[:60]
    with engine(folder) as llm:
        run(llm, short)
        windows = llm._engine.scheduler.cache_manager.windows
        windows.pool = BlockPool(windows.pool.size)
        llm.generate(as_prompts(short), PARAMS.replace(n=8, max_tokens=1))
        assert llm.stats().cached_tokens == 7 * 48


def test_usage_shows_a_full_window_pool(folder):
    with engine(folder, kv_cache_memory_bytes=300 * 6 * LAYER_BYTES) as llm:
        core = llm._engine
        requests = [core.make_requests(PROMPT[i : i + 30], PARAMS)[0] for i in range(12)]
        usage = [core.scheduler.cache_manager.usage for _ in core.run(requests)]
    assert (max(usage), usage[-1]) == (1, 0)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts_and_stages_change_no_bit(folder, expected, method, stages):
    drafter = NGRAM if method == "ngram" else draft_model(folder, quantization="int4")
    options = {"pipeline_parallel_size": stages, "max_num_batched_tokens": 50}
    with engine(folder, speculative_config=drafter, **options) as llm:
        assert [run(llm, PROMPT)[0] for _ in range(2)] == [expected] * 2
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens


def test_a_store_serves_any_prefix(folder, expected, tmp_path):
    disk = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}
    with engine(folder, kv_transfer_config=disk, max_num_batched_tokens=48) as llm:
        shorter, _ = run(llm, PROMPT[:170])
        run(llm, PROMPT)
    for prompt, output, cached in ((PROMPT, expected, 384), (PROMPT[:170], shorter, 160)):
        with engine(folder, kv_transfer_config=disk, pipeline_parallel_size=2) as llm:
            assert run(llm, prompt) == (output, cached)
            assert llm.stats().store_errors == 0
