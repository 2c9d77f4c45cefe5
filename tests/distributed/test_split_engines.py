"""Whole engines with several ranks, against one."""

import functools
from typing import NamedTuple

import pytest

from outrider import SamplingParams
from outrider.config.options import EngineOptions
from outrider.engine.sizing import size_up
from support import tiny_deepseek, tiny_models
from support.helpers import NGRAM, as_prompts, complete, cpu_llm, draft_model, eagle3
from support.tiny_heads import Head

SPLITS = {
    "Tensor": "tensor_parallel_size",
    "Prefill context": "prefill_context_parallel_size",
    "Decode context": "decode_context_parallel_size",
}
MTP = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False, "run_ahead": False}
LONG = tiny_models.prompt(280)
# The second's completion crosses position 128, where both of V4's compressors emit.
PROMPTS = [LONG, LONG[:121], [5], [7, 8, 9], tiny_models.prompt(45, seed=1)]
# Random drafters agree with their targets only through shared noise, so the choice is narrowed.
NARROW = {"temperature": 3, "logit_bias": dict.fromkeys(range(1, 9, 2), 30)}
PARAMS = [SamplingParams(seed=seed, max_tokens=12, logprobs=0, **NARROW) for seed in range(5)]
PARAMS[-1] = PARAMS[-1].replace(prompt_logprobs=0)


class Case(NamedTuple):
    family: str
    drafter: str | None
    options: tuple[tuple[str, object], ...] = ()


STAGES = ("pipeline_parallel_size", 2)
FEW_BITS = (("quantization", "int8"), ("kv_cache_dtype", "int8"))
ALONE = {
    "llama": Case("llama", "eagle3"),
    "window": Case("mistral", "ngram", (STAGES,)),
    "v3": Case("deepseek_v3", "mtp", (STAGES,)),
    "v3.2": Case("deepseek_v32", "ngram"),
    "v4": Case("deepseek_v4", "mtp"),
    "eager": Case("llama", "draft_model", (("enforce_eager", True),)),
}
DRAFTERS = {"llama": "eagle3", "deepseek_v3": "mtp", "deepseek_v32": "mtp", "deepseek_v4": "mtp"}
PAIRS = [
    ("Tensor", "Prefill context"),
    ("Tensor", "Decode context"),
    ("Prefill context", "Decode context"),
]


def tolerance(*splits):
    """Prefill-context ranks keep every bit. The others take sums in another order."""
    return 0 if set(splits) == {"Prefill context"} else 1e-4


class Outcome(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    prompt_logprobs: list[float]
    accepted: list[int]
    cached: int
    loaded: int


@pytest.fixture(scope="module")
def run(tmp_path_factory, small_llama):
    @functools.cache
    def folder(family):
        made = tiny_models.make(family, tmp_path_factory.mktemp(family))
        if family.startswith("deepseek"):
            tiny_deepseek.add_mtp(made, family)
        return made

    drafters = {
        None: None,
        "ngram": NGRAM | {"run_ahead": False},
        "draft_model": draft_model(small_llama, run_ahead=False),
        # It borrows both ends of the model, which tensor ranks divide.
        "eagle3": eagle3(Head(kept_ids=None, own=()).save(tmp_path_factory.mktemp("head"))),
        "mtp": MTP,
    }

    @functools.cache
    def outcome(family, drafter, *options, store=None, role="kv_both"):
        common = {"skip_tokenizer_init": True, "max_model_len": 384, "num_threads": 1}
        common |= {"max_num_batched_tokens": 150, "speculative_config": drafters[drafter]}
        if store:
            disk = {"kv_connector": "disk", "kv_connector_extra_config": {"path": store}}
            common["kv_transfer_config"] = disk | {"kv_role": role}
        with cpu_llm(folder(family), **common | dict(options)) as llm:
            results = llm.generate(as_prompts(*PROMPTS), PARAMS)
            [again] = llm.generate(as_prompts(LONG), PARAMS[0])
            stats = llm.stats()
        outputs = [result.outputs[0] for result in (*results, again)]
        tokens = [token for output in outputs for token in output.token_ids]
        logprobs = chosen(tokens, [entry for output in outputs for entry in output.logprobs])
        scores = chosen(PROMPTS[-1][1:], results[-1].prompt_logprobs[1:])
        counts = (again.num_cached_tokens, stats.store_loaded_tokens)
        return Outcome(tokens, logprobs, scores, stats.accepted_tokens_by_position, *counts)

    return outcome


def chosen(tokens, entries):
    return [entry[token].logprob for token, entry in zip(tokens, entries, strict=True)]


def assert_agree(ours, theirs, within):
    assert (ours.tokens, ours.accepted) == (theirs.tokens, theirs.accepted)
    assert ours.logprobs == pytest.approx(theirs.logprobs, abs=within, rel=0)
    assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=within, rel=0)
    assert ours.cached >= 256


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", ALONE)
def test_each_split_alone(run, name, split):
    family, drafter, options = ALONE[name]
    one, several = run(family, drafter), run(family, drafter, *options, (SPLITS[split], 2))
    assert_agree(several, one, tolerance(split))
    assert sum(one.accepted) > 0


@pytest.mark.parametrize(("first", "second"), PAIRS)
@pytest.mark.parametrize(("family", "drafter"), DRAFTERS.items())
def test_pairs_with_two_stages_and_a_drafter(run, family, drafter, first, second):
    several = run(family, drafter, STAGES, (SPLITS[first], 2), (SPLITS[second], 2))
    assert_agree(several, run(family, drafter), tolerance(first, second))
    assert sum(several.accepted) > 0


@pytest.mark.parametrize("split", SPLITS)
def test_ranks_load_what_others_saved(run, split, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    case, store = ("deepseek_v4", "mtp"), tmp_path / "store"
    saved = run(*case, (SPLITS[split], 2), store=store)
    readers = [] if split == "Prefill context" else [(SPLITS[split], 2)]
    loaded = run(*case, *readers, store=store, role="kv_consumer")
    for outcome in (saved, loaded):
        assert_agree(outcome, run(*case), tolerance(split))
    assert saved.loaded == 0 and loaded.loaded >= 256


@pytest.mark.parametrize("split", SPLITS)
def test_in_few_bits_a_split_moves_logprobs_less_than_quantising_does(run, split):
    def distance(ours, theirs):
        return sum(abs(a - b) for a, b in zip(ours.prompt_logprobs, theirs.prompt_logprobs))

    one, several = run("llama", None, *FEW_BITS), run("llama", None, *FEW_BITS, (SPLITS[split], 2))
    if tolerance(split) == 0:
        assert several == one
    assert distance(several, one) < distance(one, run("llama", "eagle3"))


def test_capacity_grows_with_decode_context_ranks(llama):
    [stage] = size_up(EngineOptions(model=str(llama))).stages
    options = {
        "kv_cache_memory_bytes": int(144 * stage.cache_bytes_per_token),
        "max_model_len": 288,
    }
    with pytest.raises(ValueError, match="the cache holds only 144 tokens"):
        cpu_llm(llama, **options)
    with cpu_llm(llama, decode_context_parallel_size=2, num_threads=1, **options) as llm:
        assert len(complete(llm, LONG, PARAMS[0].replace(max_tokens=8)).token_ids) == 8


def test_a_plan_shows_one_ranks_part(llama):
    def sizes(**split):
        [stage] = size_up(EngineOptions(model=str(llama), **split)).stages
        return stage.weight_bytes, stage.cache_bytes_per_token

    weights, cache = sizes()
    assert sizes(tensor_parallel_size=2) == (pytest.approx(weights / 2, 0.01), cache / 2)
    assert sizes(decode_context_parallel_size=2) == (weights, cache / 2)


def test_a_size_that_does_not_divide_is_refused_at_start_up(llama):
    with pytest.raises(ValueError, match=r"tensor_parallel_size 3 .* use one of 1, 2, 4"):
        cpu_llm(llama, tensor_parallel_size=3)
