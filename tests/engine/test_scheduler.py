"""Whatever happens around it, a request gets the plain result, and every block comes back."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from outrider import SamplingParams
from outrider.core.batch import Capacity
from outrider.core.request import Request
from outrider.engine.scheduler import Scheduler, Speculation
from outrider.kv_transfer import catalog
from outrider.speculation.adaptive import AdaptiveSpeculator
from outrider.speculation.ngram import NgramDrafter
from outrider.speculation.remote import RemoteDrafter
from outrider.speculation.speculator import FixedSpeculator
from support.fake_model import EOS, SPOILT, VOCAB, FakeDrafter, FakeHead, FakePipeline, continuation
from support.fake_store import StoringPipeline

ROOMY = Capacity(tokens=512, slots=16, outputs=512, blocks=1000, block_size=4, context=2000)


def make_request(prompt, capacity=ROOMY, noise_key=0, **params):
    params = SamplingParams(**{"ignore_eos": True} | params)
    return Request(prompt, params, noise_key, {EOS}, capacity.context)


def random_request(random, capacity):
    stem = [random.randrange(2)] * random.randrange(capacity.context)  # shared prefixes
    prompt = stem + [random.randrange(VOCAB) for _ in range(random.randint(1, 9))]
    return make_request(
        prompt[: capacity.context - 1],
        capacity,
        noise_key=random.randrange(3),
        max_tokens=random.choice([None, 1, 2, 7, 30]),
        ignore_eos=random.random() < 0.7,
        prompt_logprobs=random.choice([None, None, None, 0]),
    )


def assert_plain(request):
    prompt = request.tokens[: request.prompt_length]
    expected = continuation(prompt, request.noise_key, request.max_length - len(prompt))
    if EOS in expected and not request.params.ignore_eos:
        expected = expected[: expected.index(EOS) + 1]
    tokens = request.tokens[len(prompt) :]
    if request.finish_reason == "abort":
        assert tokens == expected[: len(tokens)]
        return
    assert tokens == expected
    if request.params.prompt_logprobs is not None:
        assert request.prompt_logprobs == list(range(1, len(prompt)))


class CheckedRemoteDrafter(RemoteDrafter):
    def receive(self, request, drafts, confidences):
        assert SPOILT not in drafts
        super().receive(request, drafts, [0.8] * len(drafts) * (request.length % 2))


def simulate(seed, with_store=False, with_head=False, with_window=False):
    random = Random(seed)
    size, context, tokens = (
        random.choice([1, 3, 4, 16]),
        random.randint(2, 60),
        random.choice([1, 5, 16, 200]),
    )
    blocks = -(-context // size) * random.choice([1, 1, 2, 9])
    shares = random.random() < 0.8
    snapshots = random.choice([0, 1, 3, 12]) * shares
    capacity = Capacity(tokens, random.randint(1, 6), tokens, blocks, size, context, snapshots)
    if with_window:
        window = random.choice([1, 2, 7, 16, 30])
        window_blocks = (-(-window // size) + 2) * random.choice([1, 2, 5, 30])
        capacity = replace(capacity, window=window, window_blocks=window_blocks)
    stages, accuracy, most = (
        random.randint(1, 4),
        random.choice([0, 0.6, 0.9, 1]),
        random.randint(1, 6),
    )
    drafter, ngrams = FakeDrafter(random, accuracy), NgramDrafter(range(1, 4))
    speculators = [None, FixedSpeculator(drafter), AdaptiveSpeculator([drafter, ngrams])]
    if with_head:
        remote = CheckedRemoteDrafter(most, most)
        speculators = [FixedSpeculator(remote, ahead=drafter), AdaptiveSpeculator([remote, ngrams])]
    speculator, run_ahead = random.choice(speculators), random.random() < 0.7
    speculation = speculator and Speculation(speculator, most, run_ahead, int(with_head))
    head, most = FakeHead(random, accuracy) if with_head else None, most if speculator else 0
    pipeline, store = FakePipeline(capacity, stages, max_drafts=most, head=head), None
    if with_store:
        has_rings = bool(snapshots) or (not shares and random.random() < 0.5)
        pipeline = StoringPipeline(capacity, stages, random, has_rings, most)
        store = pipeline.store
    scheduler = Scheduler(
        capacity, stages, shares, speculation, store=store, is_asynchronous=seed % 4 > 0
    )
    requests = [random_request(random, capacity) for _ in range(20)]
    arrived = 0
    for _ in range(100_000):
        event = random.random()
        if event < 0.1 and arrived < len(requests):
            scheduler.add(requests[arrived])
            arrived += 1
        elif event < 0.105 and arrived:
            scheduler.abort(random.choice(requests[:arrived]))
        elif event < 0.106:
            scheduler.abandon_steps()
            pipeline.results.clear()
        elif event < 0.3 and store and store.store.catch_up():
            pass
        elif event < 0.7 and (step := scheduler.plan()):
            pipeline.submit(step)
        elif pipeline.results:
            scheduler.apply(pipeline.results.popleft())
        elif scheduler.has_requests:
            while not (step := scheduler.plan()):  # with nothing in flight, there must be work
                assert store.store.catch_up()
            pipeline.submit(step)
        elif arrived == len(requests):
            break
    for request in requests:
        assert request.finish_reason
        assert_plain(request)
    assert scheduler.cache_manager.pool.num_free == capacity.blocks and not drafter.known
    assert not with_window or scheduler.cache_manager.windows.pool.num_free == window_blocks
    return scheduler.stats


@pytest.mark.parametrize(
    ("first_seed", "features"),
    [
        *((seed, {}) for seed in (0, 100, 200)),
        *((seed, {"with_head": True}) for seed in (300, 400)),
        *((seed, {"with_window": True}) for seed in (500, 600)),
        (700, {"with_head": True, "with_window": True}),
    ],
)
def test_random_workloads(first_seed, features):
    seen = Counter()
    for seed in range(first_seed, first_seed + 100):
        stats = simulate(seed, **features)
        rejected = stats.draft_tokens - stats.accepted_tokens
        seen.update(
            preempted=stats.preemptions,
            cached=stats.cached_tokens,
            accepted=stats.accepted_tokens,
            rejected=rejected,
        )
    assert min(seen.values()) > 20, seen


@pytest.mark.parametrize("with_window", [False, True])
def test_random_workloads_over_a_faulty_store(monkeypatch, caplog, with_window):
    monkeypatch.setattr(catalog, "RUN_TOKENS", 8)
    caplog.set_level("ERROR")
    runs = [simulate(seed, with_store=True, with_window=with_window) for seed in range(90)]
    for name in ("store_loaded_tokens", "store_errors", "preemptions", "accepted_tokens"):
        assert sum(getattr(stats, name) for stats in runs) > 20, name


def drain(scheduler, stages):
    """Keeps the pipeline as full as the scheduler will. Returns the steps."""
    pipeline, steps = FakePipeline(ROOMY, stages), []
    while scheduler.has_requests:
        while step := scheduler.plan():
            pipeline.submit(step)
            steps.append((step, len(pipeline.results)))
        scheduler.apply(pipeline.results.popleft())
    return steps


def test_decodes_come_before_prompt_chunks():
    scheduler, pipeline = Scheduler(ROOMY, 1, True), FakePipeline(ROOMY, 1)
    scheduler.add(make_request([1, 2]))
    pipeline.submit(scheduler.plan())
    scheduler.apply(pipeline.results.popleft())
    scheduler.add(make_request([3] * 600))
    assert [len(span.tokens) for span in scheduler.plan().spans] == [1, 511]


def test_requests_are_spread_over_the_stages():
    scheduler = Scheduler(ROOMY, 4, True)
    for first in range(8):
        scheduler.add(make_request([first] * 30, max_tokens=30))
    steady = drain(scheduler, 4)[20:-20]
    assert {(len(step.spans), in_flight) for step, in_flight in steady} == {(2, 4)}


def test_choices_compute_their_prompt_once():
    scheduler = Scheduler(ROOMY, 2, True)
    for choice in range(5):
        scheduler.add(make_request([1] * 401, noise_key=choice, max_tokens=1))
    assert sum(step.num_tokens for step, _ in drain(scheduler, 2)) == 400 + 5


@pytest.mark.parametrize(("run_ahead", "deepest"), [(False, 1), (True, 3)])
def test_running_ahead_fills_the_pipeline_with_one_request(run_ahead, deepest):
    speculation = Speculation(FixedSpeculator(FakeDrafter(Random(0), 1)), 4, run_ahead)
    scheduler = Scheduler(ROOMY, 3, True, speculation)
    scheduler.add(request := make_request([1], max_tokens=50))
    assert max(in_flight for _, in_flight in drain(scheduler, 3)) == deepest
    assert scheduler.stats.accepted_tokens == scheduler.stats.draft_tokens >= 39
    assert_plain(request)
