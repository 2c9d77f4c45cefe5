"""Keyed sampling draws from the distribution that transformers' processors define."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from outrider import SamplingParams
from support import tiny_models
from support.helpers import as_prompts, complete, cpu_llm, draft_model

PROMPT = tiny_models.prompt(8)
WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "min_p": MinPLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
}


@pytest.fixture(scope="module")
def oracle(llama):
    return tiny_models.load(llama)


def distribution(oracle, tokens, settings):
    scores = tiny_models.score(oracle, tokens)[-1:]
    for name, warper in WARPERS.items():
        if name in settings:
            scores = warper(settings[name])(None, scores)
    return {token: p for token, p in enumerate(scores[0].double().softmax(-1).tolist()) if p > 0}


def assert_drawn_from(samples, probabilities):
    counts = Counter(samples)
    assert counts.keys() <= probabilities.keys()
    # The test needs five expected in each class, so rare outcomes share one.
    classes = [[outcome] for outcome, p in probabilities.items() if p * len(samples) >= 5]
    classes += filter(
        None, [[outcome for outcome, p in probabilities.items() if p * len(samples) < 5]]
    )
    observed = [sum(counts[outcome] for outcome in each) for each in classes]
    expected = [sum(probabilities[outcome] for outcome in each) * len(samples) for each in classes]
    assert len(classes) > 3 and chisquare(observed, expected).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_p": 0.8},
        {"temperature": 2.0, "top_k": 12},
        {"temperature": 1.4, "min_p": 0.05, "top_k": 60, "top_p": 0.9},
    ],
    ids=str,
)
def test_first_token(llama, oracle, settings):
    params = [SamplingParams(seed=seed, n=100, max_tokens=1, **settings) for seed in range(40)]
    with cpu_llm(llama) as llm:
        results = llm.generate(as_prompts(PROMPT) * len(params), params)
    samples = [output.token_ids[0] for result in results for output in result.outputs]
    assert_drawn_from(samples, distribution(oracle, PROMPT, settings))


def test_joint_distribution_under_speculation(llama, small_llama, oracle):
    settings = {"temperature": 1.5, "top_k": 3}
    joint = {(): 1.0}
    for _ in range(3):
        joint = {
            (*path, token): p * q
            for path, p in joint.items()
            for token, q in distribution(oracle, PROMPT + list(path), settings).items()
        }
    params = [
        SamplingParams(seed=seed, max_tokens=3, ignore_eos=True, **settings) for seed in range(2000)
    ]
    with cpu_llm(llama, speculative_config=draft_model(small_llama)) as llm:
        results = llm.generate(as_prompts(PROMPT) * len(params), params)
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
    assert_drawn_from([tuple(result.outputs[0].token_ids) for result in results], joint)


@pytest.mark.parametrize(("presence", "frequency"), [(0, 0), (-1.5, 0), (0, 0.7), (-1.5, 0.7)])
def test_bias_and_penalties(llama, oracle, presence, frequency):
    bias = {5: 4.0, 6: 4.5, PROMPT[0]: 5.0}
    tokens, raw = list(PROMPT), []
    for _ in range(24):
        with torch.no_grad():
            logits = oracle(torch.tensor([tokens])).logits[0, -1]
        raw.append(logits.log_softmax(-1))
        logits[list(bias)] += torch.tensor(list(bias.values()))
        [logits] = RepetitionPenaltyLogitsProcessor(1.2)(torch.tensor([tokens]), logits[None])
        for token, count in Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= presence + frequency * count
        tokens.append(int(logits.argmax()))
    params = SamplingParams(
        temperature=0,
        max_tokens=24,
        ignore_eos=True,
        logprobs=0,
        logit_bias=bias,
        repetition_penalty=1.2,
        presence_penalty=presence,
        frequency_penalty=frequency,
    )
    with cpu_llm(llama) as llm:
        output = complete(llm, PROMPT, params)
    assert output.token_ids == tokens[len(PROMPT) :]
    for row, token, entries in zip(raw, output.token_ids, output.logprobs, strict=True):
        assert entries.keys() == {token}
        assert entries[token].logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert entries[token].rank == (row > row[token]).sum() + 1
