"""Requests whose tokens and logprobs have to be the same however an engine runs them."""

import functools

import torch

from outrider import SamplingParams
from support import tiny_models
from support.helpers import as_prompts, complete, cpu_llm

MTP = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False, "run_ahead": False}
LONG = tiny_models.prompt(300)
# Completions cross positions 128 and 256, where both compressors emit.
PROMPTS = [LONG, LONG[:245], LONG[:120], [*LONG[:256], 1, 2], [5]]
# Random drafters agree with their targets only through shared noise, so the choice is narrowed.
PARAMS = [
    SamplingParams(
        temperature=3,
        seed=seed,
        max_tokens=36,
        logprobs=2,
        logit_bias=dict.fromkeys(range(1, 9, 2), 30),
    )
    for seed in range(len(PROMPTS))
]


def open_llm(folder, **options):
    return cpu_llm(folder, **{"skip_tokenizer_init": True, "max_model_len": 384} | options)


@functools.cache
def plain(folder, quantization=None, dtype="auto", kv_cache_dtype="auto"):
    with open_llm(
        folder,
        quantization=quantization,
        dtype=dtype,
        kv_cache_dtype=kv_cache_dtype,
        max_num_seqs=1,
        enable_prefix_caching=False,
        num_threads=1,
    ) as llm:
        return [each.outputs for each in llm.generate(as_prompts(*PROMPTS), PARAMS)]


def check(folder, **options):
    formats = options.keys() & {"quantization", "dtype", "kv_cache_dtype"}
    expected = plain(folder, **{name: options[name] for name in sorted(formats)})
    with open_llm(folder, **options) as llm:
        for _ in ("cold", "with its prefixes cached"):
            assert [each.outputs for each in llm.generate(as_prompts(*PROMPTS), PARAMS)] == expected
        return llm.stats()


def check_under_a_grammar(folder, config, prompt):
    params = SamplingParams(seed=0, max_tokens=60, structured_outputs={"regex": "(#-[0-9]){9}"})
    with cpu_llm(folder) as llm:
        expected = complete(llm, prompt, params)
    with cpu_llm(folder, speculative_config=config) as llm:
        assert complete(llm, prompt, params) == expected
        assert llm.stats().accepted_tokens >= 12  # two tokens in three are forced


def first_chain(folder, config, draft_logits, prompt):
    """The accepted text, the three drafts after it, and their logits."""
    with open_llm(folder, speculative_config=config) as llm:
        first = complete(llm, prompt, SamplingParams(temperature=0)).token_ids[0]
    logits = torch.stack(draft_logits[:3])
    return [*prompt, first], logits.argmax(-1).tolist(), logits
