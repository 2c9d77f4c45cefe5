"""Whole models through the CUDA backend."""

import pytest
import tiny_models
import torch
from tiny_heads import Head

from outrider import LLM, SamplingParams
from outrider.speculation.head import HeadDrafter

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

OPTIONS = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 2**24}
ORACLE = {"device": "cpu", "backend": "reference"}


def generate(model, lengths, max_tokens, **options):
    """Greedy for the first prompt, and seeded sampling for the others."""
    prompts = [{"prompt_token_ids": tiny_models.prompt(n, seed=n)} for n in lengths]
    params = [
        SamplingParams(temperature=0.8 * bool(i), seed=i, max_tokens=max_tokens, logprobs=0)
        for i in range(len(lengths))
    ]
    with LLM(model, **OPTIONS | options) as llm:
        return [result.outputs[0] for result in llm.generate(prompts, params)], llm.stats()


def logprobs(output):
    return [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs)]


def assert_same_text(actual, expected):
    assert [each.token_ids for each in actual] == [each.token_ids for each in expected]
    for ours, theirs in zip(actual, expected):
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-4)


def test_a_drafter_changes_nothing(device, tmp_path):
    target = tiny_models.make("llama", tmp_path / "target", num_hidden_layers=2)
    draft = tiny_models.make("llama", tmp_path / "draft", num_hidden_layers=1, rms_norm_eps=2.0)
    drafter = {"model": str(draft), "num_speculative_tokens": 2, "adaptive": False}
    actual, stats = generate(
        target, [3, 6], 7, device=device, backend="cuda", speculative_config=drafter, block_size=4
    )
    assert_same_text(actual, generate(target, [3, 6], 7, **ORACLE)[0])
    assert 0 < stats.accepted_tokens < stats.draft_tokens


def test_an_eagle3_head_drafts_from_the_same_logits(device, llama, tmp_path, monkeypatch):
    seen, widen = [], HeadDrafter._widen
    monkeypatch.setattr(
        HeadDrafter, "_widen", lambda self, x: seen.append(x.cpu().clone()) or widen(self, x)
    )
    head = {"method": "eagle3", "model": str(Head().save(tmp_path)), "adaptive": False}
    config = head | {"num_speculative_tokens": 2}
    actual, _ = generate(llama, [3], 4, device=device, backend="cuda", speculative_config=config)
    rounds = len(seen)
    assert_same_text(actual, generate(llama, [3], 4, **ORACLE, speculative_config=config)[0])
    assert rounds >= 2
    torch.testing.assert_close(seen[:rounds], seen[rounds:], atol=1e-4, rtol=0)


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_families_match_the_reference(family, tmp_path):
    """With steps on the ladder and above it."""
    model, lengths = tiny_models.make(family, tmp_path), [700, 1, 33, 150, 18]
    actual, _ = generate(model, lengths, 24, device="cuda", max_num_batched_tokens=640)
    assert_same_text(actual, generate(model, lengths, 24, **ORACLE)[0])


@needs_gpu
@pytest.mark.parametrize(
    "options",
    [
        {"enforce_eager": True},
        {"device": "cuda,cpu"},
        {"device": ["cpu", "cuda", "cuda"], "speculative_config": {"method": "ngram"}},
        {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.5},
    ],
    ids=["eager", "gpu then cpu", "cpu then gpus", "sized by memory"],
)
def test_placements_match_the_reference(llama, options):
    actual, _ = generate(llama, [40, 9], 24, **options)
    assert_same_text(actual, generate(llama, [40, 9], 24, **ORACLE)[0])


@needs_gpu
@pytest.mark.parametrize(
    "precision",
    [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "int4"}],
    ids=str,
)
def test_narrow_weights_score_a_prompt_as_the_reference_does(llama, precision):
    prompt, scores = tiny_models.prompt(200), []
    for options in ({"device": "cuda"}, ORACLE):
        with LLM(llama, **OPTIONS, **precision, **options) as llm:
            params = SamplingParams(max_tokens=1, prompt_logprobs=0)
            [result] = llm.generate({"prompt_token_ids": prompt}, params)
        entries = zip(prompt[1:], result.prompt_logprobs[1:])
        scores.append(torch.tensor([entry[token].logprob for token, entry in entries]))
    # Logits here have a spread of 2, and operands keep 8 bits: a few roundings of 2 / 2^8 each.
    assert (scores[0] - scores[1]).abs().mean() < 4 * 2 / 2**8


@needs_gpu
def test_the_cache_budget_leaves_room_for_the_largest_step():
    from outrider.backends import create_backend

    ops, step_bytes = create_backend("cuda", "cuda:0", 1), 2**28
    idle = ops.cache_budget(0.9)
    busy = ops.cache_budget(0.9, lambda: torch.empty(step_bytes, dtype=torch.uint8, device="cuda"))
    assert idle - busy == pytest.approx(2 * step_bytes, rel=0.1)
