"""Logprobs to compare: with transformers', or with those of another file of the same model."""

import pytest
import torch

from outrider import SamplingParams
from support import tiny_models
from support.helpers import as_prompts, cpu_llm

PROMPT, GREEDY = tiny_models.prompt(60), SamplingParams(temperature=0, logprobs=1)


def assert_matches(folder, oracle, length=300, **options):
    prompt = tiny_models.clear_prompt(oracle, length)
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=5, prompt_logprobs=5)
    with cpu_llm(folder, dtype="float32", skip_tokenizer_init=True, **options) as llm:
        [result] = llm.generate(as_prompts(prompt), params)
    tokens = prompt + result.outputs[0].token_ids
    expected = tiny_models.score(oracle, tokens[:-1])
    reported = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    for row, token, entries in zip(expected, tokens[1:], reported, strict=True):
        assert next(iter(entries)) == token and len(entries) in (5, 6)
        for other, entry in entries.items():
            assert entry.logprob == pytest.approx(row[other].item(), abs=1e-4)
    assert tokens[length:] == expected[length - 1 :].argmax(-1).tolist()


def scores(model, **options):
    with cpu_llm(model, skip_tokenizer_init=True, num_threads=1, **options) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [result] = llm.generate(as_prompts(PROMPT), params)
    return torch.tensor([row[t].logprob for t, row in zip(PROMPT, result.prompt_logprobs) if row])
