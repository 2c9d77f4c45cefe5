"""A cache interleaved over ranks gives the logprobs that one rank does."""

import functools

import pytest
import torch
from torch.testing import assert_close

from outrider.core.batch import Capacity
from outrider.core.spans import Span
from outrider.distributed import mesh
from support import tiny_models
from support.planning import load_runner, plan_for
from support.ranks import connect, groups_of, together

CONTEXT, TEXT = 300, tiny_models.prompt(300)
# Each span's slot, start and length. A prompt of one token, chunks, decodes, and verifications
# that overwrite wrong drafts, also across 256, where V4's compressors both emit.
STEPS = [
    [(0, 0, 1), (1, 0, 131)],
    [(0, 1, 1), (1, 131, 122)],
    [(1, 253, 5), (0, 2, 4)],
    [(1, 254, 4), (0, 3, 1)],
    [(1, 258, 1)],
]
NUMBERED = list(enumerate(STEPS))  # each step's text is shifted by its number


@pytest.fixture(autouse=True)
def no_spinning(monkeypatch):
    monkeypatch.setattr(mesh, "SPIN_SECONDS", 0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: tiny_models.make(name, tmp_path_factory.mktemp(name)))


def run(group, folder, interleave=1, backend="cpu", steps=NUMBERED, **settings):
    """Every token's logprobs, and the runner."""
    split = {"decode_context_parallel_size": group.size, "cp_kv_cache_interleave_size": interleave}
    plan = plan_for(folder, dtype="float32", backend=backend, **split, **settings)
    runner, size = load_runner(plan, group), plan.options.block_size
    runner.format = runner.format._replace(ring_slack=4)
    blocks = -(-CONTEXT // size)
    runner.allocate(Capacity(140, 2, 140, 2 * blocks, size, CONTEXT))
    tables, logits = [list(range(slot, 2 * blocks, 2))[::-1] for slot in (0, 1)], []
    for number, step in steps:
        spans = [
            Span(slot, start, TEXT[start + number :][:length], length, 0, tables[slot])
            for slot, start, length in step
        ]
        logits.append(runner.run(spans, {})["logits"].log_softmax(-1))
    return torch.cat(logits), runner


@functools.cache
def alone(folder, **options):
    return run(groups_of(1)[0], folder, **options)


def on_ranks(size, folder, **options):
    groups = connect(groups_of(size))
    try:
        return together(functools.partial(run, folder=folder, **options), groups)
    finally:
        for group in groups:
            group.close()


@pytest.mark.parametrize(
    ("family", "size", "options"),
    [
        ("llama", 2, {}),
        ("llama", 3, {"interleave": 4, "enforce_eager": True}),
        ("mistral", 2, {"interleave": 16}),
        ("deepseek_v3", 2, {}),
        ("deepseek_v32", 3, {"interleave": 2}),
        ("deepseek_v4", 3, {"interleave": 8}),
        ("deepseek_v4", 2, {"backend": "reference"}),
    ],
)
def test_ranks_agree_with_one(models, family, size, options):
    (first, _), *others = on_ranks(size, models(family), **options)
    assert_close(first, alone(models(family))[0], rtol=0, atol=1e-4)
    assert all(torch.equal(logprobs, first) for logprobs, _ in others)


@pytest.mark.parametrize(("family", "size"), [("llama", 2), ("deepseek_v3", 3), ("deepseek_v4", 2)])
def test_a_row_does_not_depend_on_its_neighbours(models, family, size):
    apart = [
        (number, [(slot, first, min(3, start + length - first))])
        for number, step in NUMBERED
        for slot, start, length in step
        for first in range(start, start + length, 3)
    ]
    (batched, _), *_ = on_ranks(size, models(family))
    (in_pieces, _), *_ = on_ranks(size, models(family), steps=apart)
    assert torch.equal(batched, in_pieces)


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("llama", {}),
        ("deepseek_v32", {}),
        ("deepseek_v4", {"compress_ratios": [4], "num_hash_layers": 1}),
        ("deepseek_v4", {"compress_ratios": [128], "num_hash_layers": 1}),
    ],
)
def test_each_of_two_ranks_holds_half_of_an_int8_cache(family, layer, tmp_path):
    """With one layer, no merge comes before the cache, so no last bit can round to another code."""
    folder = tiny_models.make(family, tmp_path, num_hidden_layers=1, **layer)
    expected, whole = alone(folder, kv_cache_dtype="int8")
    for logprobs, runner in on_ranks(2, folder, kv_cache_dtype="int8"):
        assert_close(logprobs, expected, rtol=0, atol=1e-4)
        indexers = {"deepseek_v32": 1, "deepseek_v4": layer.get("compress_ratios") == [4]}
        paged = [pair for pair in zip(runner.caches, whole.caches) if pair[0].group == "paged"]
        assert sum(ours.shard.size == 1 for ours, _ in paged) == indexers.get(family, 0)
        for ours, theirs in paged:
            per_token = ours.footprint(runner.format).per_token
            assert per_token * ours.shard.size == theirs.footprint(whole.format).per_token
            assert ours.read([0], 0).size == per_token * runner.format.block_size


def test_block_sizes(models):
    def block_size(family, size, interleave, given=None):
        split = {"decode_context_parallel_size": size, "cp_kv_cache_interleave_size": interleave}
        return plan_for(models(family), block_size=given, **split).options.block_size

    assert [block_size("llama", size, 1) for size in (1, 2, 3)] == [16, 32, 48]
    assert [block_size("deepseek_v4", size, 1) for size in (1, 2)] == [128, 256]
    assert block_size("llama", 2, 3) == 96
    assert block_size("llama", 2, 3, 6) == 6
    assert block_size("deepseek_v4", 1, 64, 5) == 5
    with pytest.raises(ValueError, match=r"block_size 16 .* use 6, 12, 18 or another multiple"):
        block_size("llama", 2, 3, 16)
    with pytest.raises(ValueError, match="use 256, 512"):
        block_size("deepseek_v4", 2, 1, 128)
