"""The kernels of the sparse ops against the reference backend, on sizes that no tile divides."""

import math

import pytest
import torch

from outrider.ops.shard import WHOLE, Shard
from outrider.ops.types import Activation, HeadPart, HyperMix, Rotation, Routing, Softmax
from support.kernel_checks import (
    assert_attended_matches,
    assert_matches,
    assert_same_codes,
    batches,
    ggml_blocks,
    moved,
    quantized,
    random_norm,
)


def random_rows(reference, count, dtype, width, ratio=1, ring=0, fresh=0, shard=WHOLE):
    rows = reference.allocate_rows(
        count // shard.size, width, dtype, ratio=ratio, ring=ring, fresh=fresh, shard=shard
    )
    if dtype == torch.int8:
        rows.data.random_(-127, 128), rows.scales.uniform_(0.005, 0.02)
    else:
        rows.data.normal_()
    return rows


def random_entries(reference, batch, dtype, width, ratio, shard=WHOLE):
    count = batch.block_tables.numel() * -(-batch.block_size // ratio)
    return random_rows(reference, count, dtype, width, ratio, shard=shard)


def random_ring(reference, batch, dtype, width, size):
    fresh = len(batch.slots) * size
    return random_rows(reference, fresh + len(batch.tokens), dtype, width, 1, size, fresh)


def assert_same_rows(actual, expected):
    if expected.scales is None:
        assert_matches(actual.data, expected.data.float(), expected.data.dtype)
    else:
        assert_same_codes(actual.tensors, expected.tensors)


def test_join_heads(ops, reference, device):
    on_host, on_device, _ = batches([(9, 1), (2, 40)], 3, device)
    x, y = torch.randn(41, 3 * 50), torch.randn(41, 3 * 24)
    table, gains = torch.randn(42, 12), torch.rand(42)
    parts = (
        HeadPart(x, slice(5, 45), random_norm(40), rotation=Rotation(table, 28, inverse=True)),
        HeadPart(y, norm=random_norm(24), bias=torch.randn(24), rotation=Rotation(table, 3, False)),
        HeadPart(x, slice(45, None), gains=gains),
        HeadPart(y, slice(7)),
    )
    expected = reference.join_heads(on_host, 3, *parts)
    assert_matches(ops.join_heads(on_device, 3, *moved(parts, device)), expected)


@pytest.mark.parametrize(
    ("routing", "biased", "by_token"),
    [
        (Routing(3, "softmax", False), False, False),
        (Routing(4, "softmax", False, 16, groups=6, groups_kept=2, ranked_by=1), False, False),
        (Routing(5, "sigmoid", True, 2.5, groups=3, groups_kept=2), True, False),
        (Routing(6, "sqrtsoftplus", True, 1.5), True, False),
        (Routing(3, "sqrtsoftplus", False), False, True),
    ],
)
def test_route(ops, reference, device, routing, biased, by_token):
    on_host, on_device, _ = batches([(0, 6)], 4, device)
    for batch in (on_host, on_device):
        batch.tokens.copy_(torch.tensor([4, 0, 2, 2, 1, 3]))
    logits = torch.randn(6, 30) * 3
    logits[0], logits[1], logits[2] = 0, logits[1].sign(), logits[2] - 20  # ties, and tiny scores
    bias = torch.randn(30).round() if biased else None
    table = torch.randint(30, (5, routing.chosen)).float() if by_token else None
    choices, weights = reference.route(logits, routing, on_host, bias, table)
    actual = ops.route(logits.to(device), routing, on_device, *moved((bias, table), device))
    assert torch.equal(actual[0].cpu(), choices)
    assert_matches(actual[1], weights)


def dense(dtype):
    return lambda outputs, inputs, _: (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)


def fp8(outputs, inputs, _):
    return quantized(outputs, inputs, 8, 128, floating=True)


def fp4(outputs, inputs, _):
    return quantized(outputs, inputs, 4, 32, floating=True)


def lattice(outputs, inputs, _):
    return ggml_blocks("IQ2_XXS", outputs, inputs, start=32)


def gptq(outputs, inputs, expert):
    return quantized(outputs, inputs, 4, 64, offsets=expert % 2 == 1, ordered=expert != 1)


@pytest.mark.parametrize(
    ("make", "tokens", "experts", "chosen", "own_inputs", "gated", "limit"),
    [
        (dense(torch.float32), 1, 9, 3, False, True, 0.5),
        (dense(torch.float32), 150, 3, 2, True, False, math.inf),
        (dense(torch.bfloat16), 70, 3, None, True, False, math.inf),
        (dense(torch.float16), 2, 1, None, False, True, math.inf),
        (fp8, 20, 4, 2, False, True, 1.5),
        (fp4, 19, 9, 2, True, False, math.inf),
        (lattice, 3, 3, 2, True, True, math.inf),
        (gptq, 3, 3, 2, False, True, math.inf),
    ],
)
def test_routed_linear(
    ops, reference, device, make, tokens, experts, chosen, own_inputs, gated, limit
):
    weights = [make(44, 150, expert) for expert in range(experts)]
    x, choices = torch.randn(tokens, 150 * ((chosen or experts) if own_inputs else 1)), None
    if chosen:  # every token takes the last expert, and none takes the first
        choices = torch.randint(1, experts, (tokens, chosen)).float()
        choices[:, 0] = experts - 1
    activation = Activation(limit=limit) if gated else None
    stacks = [
        each.stack([each.pack(w, None, activation) for w in weights]) for each in (reference, ops)
    ]
    expected = reference.routed_linear(x, stacks[0], choices)
    actual = ops.routed_linear(x.to(device), stacks[1], moved(choices, device))
    assert_matches(actual, expected, stacks[1].joined.operand_dtype)


def test_a_stack_takes_over_its_members_memory(ops):
    members = [ops.pack(fp4(8, 32, expert)) for expert in range(3)]
    joined = ops.stack(members).joined
    for member in members:
        for part, whole in zip(member.tensors[:2], joined.tensors):
            assert part.untyped_storage().data_ptr() == whole.data_ptr()


@pytest.mark.parametrize("weighted", [False, True])
def test_combine(ops, reference, device, weighted):
    x, residual = torch.randn(5, 3 * 1100), torch.randn(5, 1100)
    extras = (torch.randn(5, 3), residual) if weighted else ()
    actual = ops.combine(x.to(device), 3, *moved(extras, device))
    assert_matches(actual, reference.combine(x, 3, *extras))


@pytest.mark.parametrize(("streams", "iterations"), [(4, 20), (3, 1)])
def test_hyper_connections(ops, reference, device, streams, iterations):
    size = (2 + streams) * streams
    mix = HyperMix(torch.randn(35, size), torch.randn(size), torch.rand(3) + 0.5, 1e-2)
    assert_matches(
        ops.hyper_gates(moved(mix, device), streams), reference.hyper_gates(mix, streams)
    )
    inputs = (torch.randn(3, streams * 520), torch.randn(3, 520), mix._replace(mix=mix.mix[:3]))
    actual = ops.hyper_merge(*moved(inputs, device), iterations)
    assert_matches(actual, reference.hyper_merge(*inputs, iterations))


@pytest.mark.parametrize(
    ("dtype", "width", "shard"),
    [(torch.float16, 80, WHOLE), (torch.int8, 150, Shard(1, 2, 2)), (torch.int8, 24, WHOLE)],
    ids=str,
)
def test_store_and_keep_rows(ops, reference, device, dtype, width, shard):
    """One span is longer than the ring."""
    on_host, on_device, _ = batches([(9, 1), (2, 7)], 4, device)
    x = torch.randn(8, width)
    x[0], x[-1, 0] = 0, 1e6
    paged = random_entries(reference, on_host, dtype, width, 1, shard)
    for expected in (paged, random_ring(reference, on_host, dtype, width, 5)):
        actual = moved(expected, device)
        for backend, cache, batch in ((reference, expected, on_host), (ops, actual, on_device)):
            backend.store_rows(x.to(backend.device), cache, batch)
            if cache.ring:
                backend.keep_rows(cache, batch)
        torch.testing.assert_close(moved(actual, "cpu").tensors, expected.tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("extents", "ratio", "overlap", "width", "block_size", "dtype", "shard"),
    [
        ([(0, 9), (22, 2), (4, 1)], 4, 2, 40, 6, torch.float32, WHOLE),
        ([(0, 17), (22, 2)], 4, 2, 72, 16, torch.int8, Shard(0, 2, 1)),
        ([(125, 4), (255, 1)], 128, 1, 130, 48, torch.bfloat16, WHOLE),
    ],
)
def test_compress(ops, reference, device, extents, ratio, overlap, width, block_size, dtype, shard):
    on_host, on_device, _ = batches(extents, block_size, device)
    half = overlap * width
    states = random_ring(reference, on_host, torch.float32, 2 * half, overlap * ratio + 3)
    rotation = Rotation(torch.randn(256, 16), width - 16)
    inputs = (states, torch.randn(ratio, half), random_norm(width), rotation)
    expected = random_entries(reference, on_host, dtype, width, ratio, shard)
    actual, before = moved(expected, device), expected.data.clone()
    reference.compress(*inputs, expected, on_host)
    ops.compress(*moved(inputs, device), actual, on_device)
    assert not torch.equal(expected.data, before)
    assert_same_rows(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "ratio", "heads", "programs"),
    [(torch.float32, 1, 2, 1), (torch.bfloat16, 4, 20, 9), (torch.int8, 4, 3, 1)],
    ids=str,
)
def test_select_top(ops, reference, device, monkeypatch, dtype, ratio, heads, programs):
    """Small integers make every score exact, and many of them equal."""
    monkeypatch.setattr("outrider.ops.cuda.indexer.SCRATCH_SCORES", 500)
    monkeypatch.setattr("outrider.ops.cuda.indexer.CHUNK", 64)
    ops.programs = programs
    on_host, on_device, _ = batches([(150 * ratio, 2), (11 * ratio - 1, 2), (0, 1)], 6, device)
    keys = random_entries(reference, on_host, dtype, 24, ratio)
    keys.data.random_(-2, 3)
    if dtype == torch.int8:
        keys.scales.random_(1, 3)
    queries = torch.randint(-1, 2, (5, heads * 24)).float()
    weights = torch.randint(-2, 3, (5, heads)).float()
    weights[0] = -1  # the best scores are zeros, of either sign
    expected = reference.select_top(queries, weights, keys, 11, on_host)
    actual = ops.select_top(*moved((queries, weights, keys), device), 11, on_device)
    assert torch.equal(actual.cpu(), expected)


MLA = {"width": 88, "value_width": 72, "ratio": 1}
V4 = {"width": 40, "value_width": 40, "ratio": 4, "window": 70}


@pytest.mark.parametrize(
    ("case", "dtype", "heads", "programs", "shard"),
    [
        (MLA, torch.float32, 3, 1, WHOLE),
        (MLA | {"width": 576, "value_width": 512}, torch.bfloat16, 40, 20, WHOLE),
        (MLA | {"count": 70}, torch.int8, 3, 8, WHOLE),
        (MLA, torch.float32, 3, 8, Shard(2, 3, 2)),
        (V4 | {"ratio": 0}, torch.float16, 3, 1, WHOLE),
        (V4 | {"ratio": 128}, torch.float32, 3, 12, WHOLE),
        (V4 | {"count": 9}, torch.float32, 20, 1, WHOLE),
        (V4 | {"count": 9}, torch.int8, 3, 1, Shard(1, 2, 1)),
    ],
    ids=str,
)
def test_attend_rows(ops, reference, device, case, dtype, heads, programs, shard):
    ops.programs = programs
    on_host, on_device, _ = batches([(133, 1), (0, 1), (6, 2)], 24, device)
    width, ratio, window = case["width"], case["ratio"], case.get("window")
    recent = random_ring(reference, on_host, dtype, width, window + 3) if window else None
    entries = random_entries(reference, on_host, dtype, width, ratio, shard) if ratio else None
    selected = None
    if count := case.get("count"):
        selected = torch.full((4, count), -1.0)
        for row, position in zip(selected, on_host.positions):
            some = torch.randperm((position + 1) // ratio)[:count].sort().values
            row[: len(some)] = some
    sinks = torch.randn(heads) if window else None
    queries, softmax = torch.randn(4, heads * width), Softmax(width**-0.5, window, sinks)
    arguments = (softmax, case["value_width"], recent, entries, selected)
    expected = reference.attend_rows(queries, on_host, *arguments)
    actual = ops.attend_rows(queries.to(device), on_device, *moved(arguments, device))
    assert (actual.log_sum_exp is None) == (shard == WHOLE)
    assert_attended_matches(actual, expected, torch.bfloat16 if dtype == torch.int8 else dtype)
