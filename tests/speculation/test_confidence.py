"""A drafter's own odds: what they are, and what they are worth."""

from random import Random

import numpy as np
import pytest
import torch

from outrider import SamplingParams
from outrider.ops.reference.sampling import sample
from outrider.ops.types import DRAW
from outrider.speculation.confidence import confidence
from outrider.speculation.costs import CostCurve
from simulated import Cluster, Text
from support import same_text
from support.helpers import complete, cpu_llm, draft_model


@pytest.mark.parametrize("temperature", [0, 0.7, 1.5])
def test_it_is_calibrated_for_a_target_that_differs_by_noise(temperature):
    random, odds, hits = np.random.default_rng(0), [], []
    for key in random.integers(2**63, size=1500).tolist():
        own, draw = random.normal(0, 3, 50), (key, temperature, 1.0, 0.0, 0)
        rows = [torch.tensor(x, dtype=torch.float32) for x in (own, own + random.gumbel(size=50))]
        drafted, written = (sample(row, np.array([draw], DRAW)[0]) for row in rows)
        odds.append(confidence(rows[0], drafted, draw))
        hits.append(drafted == written)
    odds, hits = np.array(odds), np.array(hits)
    for part in (odds < 0.5, odds >= 0.5):
        assert hits[part].mean() == pytest.approx(odds[part].mean(), abs=0.05)


def seconds(told):
    """`told` turns the true odds of each draft into the drafter's confidence."""
    random = Random(0)
    odds = [random.choice([0.15, 0.95, 0.95]) for _ in range(1500)]
    agrees = [random.random() < each for each in odds]
    text = Text(random.sample(range(10**6), 1500), 20, agrees, [told(each) for each in odds])
    cluster = Cluster(1, 0, lambda _, step: 0.9 + 0.1 * step.num_tokens, lambda rows: 0.1)
    return cluster.write(text)[1]


def test_it_pays_even_if_it_is_miscalibrated():
    blind = seconds(lambda odds: 0.7)
    assert seconds(lambda odds: odds) < blind / 1.15
    assert seconds(lambda odds: 0.8 + odds / 5) < blind / 1.1
    assert seconds(lambda odds: 0.99) < blind * 1.03


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("partition", [None, [0, 2, 4]])
def test_a_draft_model_on_its_own_stage(llama, small_llama, adaptive, partition):
    config = draft_model(small_llama, own_stage=True, adaptive=adaptive)
    options = {
        "pipeline_parallel_size": 3 if partition else 2,
        "pipeline_layer_partition": partition,
    }
    assert same_text.check(llama, speculative_config=config, **options).accepted_tokens or adaptive


@pytest.mark.parametrize("options", [{}, {"pipeline_layer_partition": [3, 3]}])
def test_its_own_stage_has_to_be_counted(llama, small_llama, options):
    with pytest.raises(ValueError, match="has to count it"):
        cpu_llm(llama, speculative_config=draft_model(small_llama, own_stage=True), **options)


def test_a_slow_first_step_does_not_put_a_draft_model_to_rest(llama, monkeypatch):
    """Its first step reads the prompt, and may fault its weights in."""
    seen, observe = [], CostCurve.observe

    def scripted(curve, rows, seconds):
        is_drafter = curve is llm._engine.executor.first.drafter._costs
        seen.extend([rows] * is_drafter)
        observe(curve, rows, (30 if len(seen) == 1 else 0.001) if is_drafter else 1)

    with cpu_llm(llama, skip_tokenizer_init=True, speculative_config={"model": str(llama)}) as llm:
        monkeypatch.setattr(CostCurve, "observe", scripted)
        params = SamplingParams(seed=0, max_tokens=60, ignore_eos=True)
        complete(llm, list(range(40)), params)
        assert seen[0] > 30 and llm.stats().accepted_tokens > 40
