"""Keeping every stage busy for one request: on a simulated clock, and on real stages."""

from random import Random

import pytest

from outrider import SamplingParams
from outrider.engine.scheduler import Scheduler
from simulated import Cluster, Text
from support import tiny_deepseek, tiny_models
from support.helpers import NGRAM, complete, cpu_llm, draft_model, eagle3
from support.tiny_heads import Head


def text(accuracy, seed, prompt=20, length=200):
    random, count = Random(seed), prompt + length
    agrees = [random.random() < accuracy for _ in range(count)]
    return Text(random.sample(range(10**6), count), prompt, agrees)


def cluster(stages, link=0.0, slow_stage=None, **settings):
    """A one-row pass through all stages takes a second, and a draft a twentieth of that."""

    def seconds(stage, step):
        positions = sum(sum(range(span.start, span.end)) for span in step.spans)
        whole = max(0.95 + 0.05 * step.num_tokens, 0.4 + step.num_tokens / 5) + positions / 10_000
        return whole / stages * (3 if stage == slow_stage else 1)

    return Cluster(stages, link, seconds, lambda rows: 0.045 + rows / 200, **settings)


def gain(stages, accuracy, link=0.0):
    off, on = (cluster(stages, link, run_ahead=each) for each in (False, True))
    texts = [text(accuracy, seed) for seed in range(2)]
    return sum(off.write(each)[1] for each in texts) / sum(on.write(each)[1] for each in texts)


@pytest.mark.parametrize("stages", [2, 4, 8])
@pytest.mark.parametrize("link", [0, 0.3])
def test_it_never_costs_and_pays_when_drafts_hold(stages, link):
    gains = [gain(stages, accuracy, link) for accuracy in (0, 0.3, 0.7, 0.99)]
    assert min(gains) > 0.97 and gains[-1] > 1 + stages / 8


def test_stale_steps_are_dropped():
    run = cluster(4, slow_stage=1)
    run.write(text(0.85, 0))
    first, second, _, last = map(len, run.ran)
    assert first > second > last == run.scheduler.stats.steps


def test_real_work_goes_first():
    run = cluster(4)
    run.write(*(text(0.99, seed) for seed in range(8)))
    steady = run.ran[0][: len(run.ran[0]) // 2]
    assert not any(step.ahead for step in steady[8:])


@pytest.mark.parametrize(("stages", "speedup"), [(2, 1.85), (8, 6)])
def test_the_chunks_of_a_prompt_take_equally_long(stages, speedup):
    long = text(0, 0, prompt=8000, length=1)
    run = cluster(stages)
    assert cluster(1).write(long)[0] / run.write(long)[0] > speedup
    run.ran[0].clear()
    run.write(long)
    sizes, seconds = zip(*((step.num_tokens, step.busy_seconds[0]) for step in run.ran[0][:-1]))
    assert max(seconds) < 1.6 * min(seconds) and sizes[0] > 3 * sizes[-1]


@pytest.fixture
def ahead(monkeypatch):
    """For each span sent ahead whose result counted, how many tokens it added."""
    added, apply = [], Scheduler.apply

    def watch(self, result, arrived_at):
        oldest, before = self._in_flight and self._in_flight[0], self.stats.generated_tokens
        grown = apply(self, result, arrived_at)
        if grown and oldest.step.ahead:
            added.append(self.stats.generated_tokens - before)
        return grown

    monkeypatch.setattr(Scheduler, "apply", watch)
    return added


# Few tokens to choose from, so that drafts often hold and often fail.
NARROW = {
    "temperature": 3,
    "seed": 1,
    "max_tokens": 150,
    "logprobs": 1,
}
BIAS = {
    "ignore_eos": True,
    "logit_bias": {5: 60, 7: 56},
    "frequency_penalty": 0.02,
    "repetition_penalty": 1.01,
}


def assert_same_text_ahead(folder, config, ahead, **params):
    prompt, params = tiny_models.prompt(100), SamplingParams(**NARROW | params)
    options = {"max_model_len": 384, "skip_tokenizer_init": not params.structured_outputs}
    with cpu_llm(folder, num_threads=1, **options) as llm:
        expected = complete(llm, prompt, params)
    with cpu_llm(folder, pipeline_parallel_size=3, speculative_config=config, **options) as llm:
        assert complete(llm, prompt, params) == expected
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
    assert sum(ahead) > 3


def test_with_penalties(llama, small_llama, ahead):
    assert_same_text_ahead(llama, draft_model(small_llama), ahead, **BIAS)


def test_with_a_grammar(llama, ahead):
    form = {"regex": "(abcabcabc[xy]){30}"}
    assert_same_text_ahead(llama, NGRAM, ahead, structured_outputs=form, temperature=0)


def test_ngrams_extend_the_chain_of_an_eagle_head(llama, tmp_path, ahead):
    assert_same_text_ahead(llama, eagle3(Head().save(tmp_path), run_ahead=True), ahead, **BIAS)


def test_ngrams_extend_the_chain_of_mtp_over_rings(tmp_path, ahead):
    tiny_deepseek.add_mtp(folder := tiny_models.make("deepseek_v4", tmp_path), "deepseek_v4")
    config = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}
    assert_same_text_ahead(folder, config, ahead, **BIAS)
