"""Fitting caches into memory."""

from random import Random

import pytest

from outrider.config.options import EngineOptions
from outrider.engine.capacity import plan_capacity
from outrider.executor.messages import Loaded


@pytest.mark.parametrize("seed", range(5))
def test_the_size_that_a_refusal_asks_for_is_enough(seed):
    def plan(budget):
        reports = [
            (name, Loaded(per_token, budget, per_slot)) for name, per_token, per_slot in ranks
        ]
        return plan_capacity(context, reports, EngineOptions(model="m", max_model_len=context))

    random = Random(seed)
    for _ in range(200):
        context = random.randrange(2, 5000)
        ranks = [
            (random.choice("abc"), random.randrange(8, 9000) / 8, random.choice([0, 300, 70_000]))
            for _ in range(random.randint(1, 4))
        ]
        with pytest.raises(ValueError, match="raise kv_cache_memory_bytes to") as refusal:
            plan(1)
        assert plan(int(str(refusal.value).split()[-1])).context == context
