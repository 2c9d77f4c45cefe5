"""Promise 1: however a request is run, its tokens and logprobs have the same bits."""

import functools

import pytest

from outrider import SamplingParams
from support import tiny_models
from support.helpers import NGRAM, as_prompts, complete, cpu_llm, draft_model

FORMATS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"dtype": "float16", "quantization": "int8"},
    "int4": {"dtype": "float16", "quantization": "int4"},
    "int8 cache": {"dtype": "float16", "kv_cache_dtype": "int8"},
}
SHARED = tiny_models.prompt(70, seed=1)
PROMPTS = [
    SHARED + [3, 4, 5] * 25,
    [*SHARED, 9],
    tiny_models.prompt(120),
    [7],
    SHARED[:33],
    [1, 2] * 9,
]
MANNERS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "seed": 0, "n": 2},
    {"temperature": 1.2, "top_k": 20, "seed": 5, "prompt_logprobs": 2},
    # Few tokens to choose from, so that n-grams recur.
    {"temperature": 0.7, "seed": 2, "logit_bias": {11: 12, 12: 12}},
    {"temperature": 0.5, "min_p": 0.05, "seed": 3, "repetition_penalty": 1.3, "min_tokens": 9},
    {"temperature": 0, "presence_penalty": 0.5, "frequency_penalty": -0.8},
]
PARAMS = [SamplingParams(max_tokens=40, logprobs=3, ignore_eos=True, **each) for each in MANNERS]


def essence(results):
    return [(result.prompt_logprobs, result.outputs) for result in results]


@functools.cache
def plain(folder, weights):
    """Each request alone, on one thread, with nothing clever."""
    with cpu_llm(
        folder, num_threads=1, enable_prefix_caching=False, max_num_seqs=1, **FORMATS[weights]
    ) as llm:
        return essence(llm.generate(as_prompts(*PROMPTS), PARAMS))


def check(folder, weights, **options):
    with cpu_llm(folder, **FORMATS[weights] | options) as llm:
        for _ in ("cold", "with its prefixes cached"):
            assert essence(llm.generate(as_prompts(*PROMPTS), PARAMS)) == plain(folder, weights)
        return llm.stats()


def tight_cache(weights, layers=6):
    """Room for 208 tokens, of which the longest request needs 185."""
    row_bytes = 2 * 2 * {"float32": 32 * 4, "int8 cache": 32 + 2}.get(weights, 32 * 2)
    return {"kv_cache_memory_bytes": 208 * layers * row_bytes, "max_model_len": 200}


@pytest.mark.parametrize("weights", FORMATS)
class TestEveryFormat:
    def test_neighbours_and_prefix_hits(self, llama, weights):
        assert check(llama, weights).cached_tokens > 300

    @pytest.mark.parametrize("tokens", [1, 7, 50])
    def test_chunk_sizes(self, llama, weights, tokens):
        check(llama, weights, max_num_batched_tokens=tokens)

    def test_threads_and_block_sizes(self, llama, weights):
        check(llama, weights, num_threads=5, block_size=32)
        check(llama, weights, num_threads=3, block_size=5)

    def test_eager(self, llama, weights):
        check(llama, weights, enforce_eager=True)

    def test_preemption(self, llama, weights):
        assert check(llama, weights, **tight_cache(weights)).preemptions > 0

    @pytest.mark.parametrize("adaptive", [False, True])
    def test_drafters(self, llama, small_llama, weights, adaptive):
        for config in (NGRAM, draft_model(small_llama)):
            stats = check(llama, weights, speculative_config=config | {"adaptive": adaptive})
            # What an adaptive drafter does depends on the clock: see test_adaptive.py.
            assert adaptive or 0 < stats.accepted_tokens < stats.draft_tokens

    def test_all_at_once(self, llama, small_llama, weights):
        stats = check(
            llama,
            weights,
            pipeline_parallel_size=2,
            speculative_config=draft_model(small_llama),
            max_num_batched_tokens=24,
            **tight_cache(weights, layers=6 + 5),
        )
        assert stats.preemptions > 0 and 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize(
    ("weights", "partition"), [("int8", [1, 4, 1]), ("bfloat16", [2, 1, 2, 1]), ("int4", [5, 1])]
)
def test_any_partition(llama, weights, partition):
    stats = check(llama, weights, pipeline_layer_partition=partition, speculative_config=NGRAM)
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert len(stats.stage_busy_seconds) == len(partition) and min(stats.stage_busy_seconds) > 0


@pytest.mark.parametrize("family", ["mistral", "qwen2", "granitemoe", "mixtral", "phi3", "smollm3"])
def test_other_families_across_a_cut(tmp_path, family):
    folder = tiny_models.add_tokenizer(tiny_models.make(family, tmp_path))
    options = {"pipeline_parallel_size": 2, "max_num_batched_tokens": 29, "num_threads": 4}
    assert check(folder, "int4", speculative_config=NGRAM, **options).accepted_tokens > 0


def test_a_model_drafting_for_itself_is_always_right(llama):
    """It has the same noise, penalties and bias, and finds its own rows under a shared prefix."""
    stats = check(llama, "int8", speculative_config=draft_model(llama), max_num_batched_tokens=32)
    assert stats.accepted_tokens == stats.draft_tokens > 300


@pytest.mark.parametrize("vocab_size", [480, 576])
def test_a_drafter_may_be_padded_differently(llama, tmp_path, vocab_size):
    model = tiny_models.build("llama")
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model.lm_head.weight.data[tiny_models.VOCAB :] = 1.0  # padding that it would like to draft
    model.save_pretrained(tmp_path)
    tiny_models.add_tokenizer(tmp_path)
    assert check(llama, "float32", speculative_config=draft_model(tmp_path)).accepted_tokens > 100


def test_a_drafter_with_a_short_context_stops_drafting(llama, tmp_path):
    folder = tiny_models.make(
        "llama",
        tmp_path,
        max_position_embeddings=30,
        rope_parameters=tiny_models.COMMON["rope_parameters"],
    )
    assert 0 < check(llama, "float32", speculative_config=draft_model(folder)).accepted_tokens < 100


def test_seeds_decide_the_text(llama):
    with cpu_llm(llama) as llm:
        texts = [
            complete(llm, [1], SamplingParams(seed=seed, ignore_eos=True)).token_ids
            for seed in (0, 0, 1, 2**80, None, None)
        ]
    assert texts[0] == texts[1] and len(set(map(tuple, texts))) == 5
