"""A drafter's own odds: what they are, and what they are worth."""

from random import Random

import numpy as np
import pytest
import torch

from outrider.ops.reference.sampling import sample
from outrider.ops.types import DRAW
from outrider.speculation.confidence import confidence
from simulated import Cluster, Text
from support import same_text
from support.helpers import cpu_llm, draft_model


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
