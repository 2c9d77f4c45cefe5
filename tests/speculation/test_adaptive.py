"""Promise 2, on a simulated clock: draft lengths follow the costs and the odds."""

from random import Random

import pytest

from outrider import SamplingParams
from outrider.core.batch import Capacity
from outrider.core.request import Request
from outrider.engine.scheduler import Scheduler, Speculation
from outrider.speculation.adaptive import AdaptiveSpeculator
from outrider.speculation.ngram import NgramDrafter
from outrider.speculation.speculator import FixedSpeculator
from support.fake_model import FakeDrafter, FakePipeline

CAPACITY = Capacity(tokens=512, slots=16, outputs=512, blocks=2000, block_size=16, context=4000)


def dense(rows):
    """Bound by memory up to four rows, and by arithmetic beyond."""
    return max(1 + 0.02 * rows, rows / 4)


def experts(rows):
    """Nearly every row wakes other experts."""
    return 0.2 + 0.8 * rows


class Run:
    def __init__(self, step_seconds, accuracy, draft_seconds=0.1, fixed=None):
        self.drafter = FakeDrafter(Random(0), accuracy, draft_seconds)
        speculator = (
            AdaptiveSpeculator([self.drafter]) if fixed is None else FixedSpeculator(self.drafter)
        )
        speculation = None if fixed == 0 else Speculation(speculator, fixed or 8, False)
        self.scheduler = Scheduler(CAPACITY, 1, False, speculation)
        self.pipeline = FakePipeline(CAPACITY, 1, step_seconds)
        self.stats = self.scheduler.stats

    def seconds(self, requests=1, rounds=5):
        """Adds `rounds` batches of 100-token completions, and returns the time that they took."""
        before = self.stats.stage_busy_seconds[0] + self.drafter.spent
        for round_ in range(rounds):
            for index in range(requests):
                params = SamplingParams(max_tokens=100)
                self.scheduler.add(Request([1] * 20, params, round_ * 99 + index, (), 4000))
            while self.scheduler.has_requests:
                self.pipeline.submit(self.scheduler.plan())
                self.scheduler.apply(self.pipeline.results.popleft())
        return self.stats.stage_busy_seconds[0] + self.drafter.spent - before


@pytest.mark.parametrize("costs", [dense, experts])
@pytest.mark.parametrize("accuracy", [0, 0.3, 0.6, 0.8, 0.97])
def test_close_to_the_best_fixed_length_and_never_slower_than_none(costs, accuracy):
    fixed = [Run(costs, accuracy, fixed=length).seconds() for length in (0, 1, 2, 3, 5, 8)]
    adaptive = Run(costs, accuracy).seconds()
    assert adaptive < fixed[0] / 0.97 and adaptive < min(fixed) * 1.1


def test_drafts_shrink_under_load():
    alone, crowded = Run(dense, 0.7), Run(dense, 0.7)
    alone.seconds()
    assert alone.stats.accepted_tokens > 200
    assert crowded.seconds(16, rounds=1) < Run(dense, 0.7, fixed=0).seconds(16, rounds=1) / 0.97
    assert crowded.stats.draft_tokens < crowded.stats.generated_tokens / 20


def test_it_notices_when_drafting_pays_again():
    run = Run(dense, accuracy=0)
    missing = run.seconds()
    assert run.stats.draft_tokens < 60
    run.drafter.accuracy = 0.9
    assert run.seconds() < missing * 0.7


def test_a_completion_with_no_limit_keeps_drafting():
    run = Run(dense, accuracy=0.9)
    run.scheduler.add(request := Request([1], SamplingParams(max_tokens=None), 0, (), 600))
    run.seconds(rounds=1)
    assert request.num_generated == 599 and run.stats.steps < 599 / 2


def test_a_model_drafter_takes_a_long_ngram_match():
    drafter = FakeDrafter(Random(0), accuracy=0.5, seconds=0.2)
    speculator = AdaptiveSpeculator([drafter, NgramDrafter(range(1, 5))])
    for rows in (1, 9):
        speculator.observe(rows, 1 + rows / 50, 0)
    copying = Request(
        [*range(100, 140), *range(100, 120)], SamplingParams(max_tokens=99), 0, (), 999
    )
    assert speculator.draft({copying: 6}, rows=1) == {copying: list(range(120, 126))}
    assert drafter.spent == 0
    novel = Request(list(range(100, 140)), SamplingParams(max_tokens=99), 0, (), 999)
    assert speculator.draft({novel: 6}, rows=1)[novel] and drafter.spent > 0


@pytest.mark.parametrize(
    ("tokens", "sizes", "expected"),
    [
        ([1, 2, 3, 9, 2, 4, 1, 2], range(1, 5), [3, 9, 2]),  # the longest match, not the latest
        ([5, 1, 5, 2, 5], range(1, 5), [2, 5, 2]),  # the latest of equals, running into itself
        ([5, 1, 5, 2, 5], range(2, 5), []),
        ([1, 2, 3], range(1, 5), []),
    ],
)
def test_ngram_drafts(tokens, sizes, expected):
    assert (
        NgramDrafter(sizes).offer(Request(tokens, SamplingParams(), 0, (), 999), 3).ready
        == expected
    )
