"""Fitting caches into memory."""

from random import Random

import pytest

from outrider.cache.kinds import Footprint
from outrider.config.options import EngineOptions
from outrider.engine.capacity import plan_capacity
from outrider.executor.messages import Loaded


def plan(context, window, footprints, budget, **options):
    reports = [(name, Loaded(footprint, budget)) for name, footprint in footprints]
    return plan_capacity(context, window, reports, EngineOptions(model="m", **options))


@pytest.mark.parametrize("seed", range(5))
def test_the_size_that_a_refusal_asks_for_is_enough(seed):
    random = Random(seed)
    for _ in range(400):
        context = random.randrange(2, 5000)
        window, ranks = random.choice([0, random.randrange(1, context)]), []
        for _ in range(random.randint(1, 4)):
            paged, windowed = (random.randrange(8, 9000) / 8 for _ in range(2))
            rows = (random.choice([0, paged]), windowed) if window else (paged, 0)
            ranks.append((random.choice("abc"), Footprint(*rows, random.choice([0, 300, 70_000]))))
        with pytest.raises(ValueError, match="raise kv_cache_memory_bytes to") as refusal:
            plan(context, window, ranks, 1, max_model_len=context)
        needed = int(str(refusal.value).split()[-1])
        for budget in (needed, needed * random.randint(2, 500)):
            capacity = plan(context, window, ranks, budget, max_model_len=context)
            assert capacity.context == context
            assert capacity.window_blocks * 16 >= min(context, window + 32) * bool(window)
            held = (
                capacity.blocks * 16,
                capacity.window_blocks * 16,
                capacity.slots + capacity.snapshots,
            )
            for device in "abc":
                used = Footprint.total(each for name, each in ranks if name == device)
                assert sum(count * size for count, size in zip(held, used)) <= budget


def test_windows_leave_their_memory_to_the_context():
    """Five layers in six slide, as in Gemma 3."""
    ranks, budget = [("cpu", Footprint(1000, 5000))], 6000 * 20_000
    assert plan(131_072, 0, [("cpu", Footprint(6000))], budget).context == 20_000
    assert plan(131_072, 1024, ranks, budget).context == 70_000
    assert plan(110_000, 1024, ranks, budget, max_model_len=110_000).context == 110_000


@pytest.mark.parametrize("needs", [Footprint(1000, 5000), Footprint(200, 5800)])
def test_a_roomy_cache_keeps_as_many_prefixes_as_without_windows(needs):
    capacity = plan(2048, 256, [("cpu", needs)], 6000 * 16_000, max_num_seqs=4)
    assert capacity.blocks == capacity.window_blocks == 1000
