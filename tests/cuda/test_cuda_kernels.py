"""Every kernel against the reference backend, on sizes that no tile divides."""

import numpy as np
import pytest
import torch

from outrider.backends.base import DRAW, Norm
from outrider.batch import BatchBuilder, Capacity
from outrider.spans import Span

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(actual, expected, dtype=torch.float32):
    """Row by row. A 16-bit op rounds up to four times, by half an epsilon each; in float32, the
    order of a sum matters more."""
    assert actual.shape == expected.shape
    errors = (actual.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < (1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps)


def random_norm(width):
    return Norm(torch.rand(width) + 0.5, 1e-2)


def moved(value, device):
    if isinstance(value, Norm):
        return Norm(value.weight.to(device), value.epsilon)
    return None if value is None else value.to(device)


def batches(extents, block_size, device):
    """The same step on the host and on the device, from each span's (start, length)."""
    context = max(start + length for start, length in extents)
    each, seats = -(-context // block_size), len(extents)
    tables = torch.randperm(each * seats).view(seats, each).tolist()
    spans = [
        Span(seats - 1 - index, start, [0] * length, 1, 0, tables[index])
        for index, (start, length) in enumerate(extents)
    ]
    capacity = Capacity(256, seats, seats, each * seats, block_size, context)
    builders = [BatchBuilder(capacity, {}, torch.device(where)) for where in ("cpu", device)]
    return *(builder.build(spans, {}) for builder in builders), each * seats * block_size


@pytest.mark.parametrize("stored", [*FLOATS, 8, 4], ids=str)
@pytest.mark.parametrize(
    ("rows", "inputs", "gated", "extras"),
    [(1, 1024, False, False), (5, 300, True, True), (40, 72, False, True), (131, 72, True, False)],
)
def test_linear(ops, reference, device, stored, rows, inputs, gated, extras):
    x, weight = torch.randn(rows, inputs), torch.randn(140, inputs) / inputs**0.5
    weight = reference.quantize(weight, stored) if stored in (4, 8) else weight.to(stored)
    bias, norm, residual = None, None, None
    if extras:
        bias, norm = torch.randn(140), random_norm(inputs)
        residual = torch.randn(rows, 70 if gated else 140)
    expected = reference.linear(x, reference.pack(weight, bias, gated), norm, residual)
    matrix = ops.pack(weight, bias, gated)
    actual = ops.linear(x.to(device), matrix, moved(norm, device), moved(residual, device))
    assert_matches(actual, expected, matrix.operand_dtype)


@pytest.mark.parametrize("stored", [torch.bfloat16, 8, 4], ids=str)
def test_embed(ops, device, reference, stored):
    table, tokens = torch.randn(50, 300), torch.randint(50, (19,), dtype=torch.int32)
    table = ops.quantize(table, stored) if stored in (4, 8) else table.to(stored)
    expected = reference.embed(tokens, reference.pack(table)).cpu()
    assert torch.equal(ops.embed(tokens.to(device), ops.pack(table)).cpu(), expected)


def test_take_rows_and_join(ops, reference, device):
    a, b, norm = torch.randn(70, 100), torch.randn(70, 37), random_norm(37)
    indices = torch.tensor([69, 0, 3, 3], dtype=torch.int32)
    assert torch.equal(ops.take_rows(a.to(device), indices.to(device)).cpu(), a[indices])
    joined = ops.join((a.to(device), None), (b.to(device), moved(norm, device)))
    assert_matches(joined, reference.join((a, None), (b, norm)))


@pytest.mark.parametrize(
    ("dtype", "size", "rotated", "normed"),
    [(torch.float32, 24, 16, True), (torch.bfloat16, 128, 128, False), (torch.half, 80, 80, True)],
    ids=str,
)
def test_rotate_and_store(ops, reference, device, dtype, size, rotated, normed):
    on_host, on_device, slots = batches([(9, 1), (2, 4)], 3, device)
    qkv, rotations = torch.randn(5, (6 + 2 * 3) * size), torch.randn(10, rotated)
    qkv[0, -1] = 1e6  # beyond float16
    norms = [random_norm(size) if normed else None for _ in range(2)]
    expected_cache = torch.ones(slots, 2, 3, size, dtype=dtype)
    cache = expected_cache.to(device, copy=True)
    expected = reference.rotate_and_store(qkv, rotations, expected_cache, on_host, *norms)
    norms = [moved(norm, device) for norm in norms]
    actual = ops.rotate_and_store(qkv.to(device), rotations.to(device), cache, on_device, *norms)
    assert_matches(actual, expected, dtype)
    assert_matches(cache, expected_cache.float(), dtype)


DECODES, MIXED = [(200, 1), (0, 1), (126, 6)], [(90, 1), (33, 4), (70, 67), (0, 2)]


@pytest.mark.parametrize(
    ("extents", "dtype", "group", "size", "block_size", "window", "programs"),
    [
        (DECODES, torch.bfloat16, 4, 128, 16, None, 1),
        (DECODES, torch.float32, 3, 24, 5, None, 20),
        (DECODES, torch.float32, 1, 8, 1, 66, 8),
        (DECODES[:1], torch.float16, 20, 80, 48, 1, 4),
        (MIXED, torch.bfloat16, 4, 128, 16, None, 1),
        (MIXED, torch.float32, 1, 256, 7, 37, 20),
    ],
)
def test_attend(reference, device, extents, dtype, group, size, block_size, window, programs):
    from outrider.backends.cuda.attention import attend

    on_host, on_device, slots = batches(extents, block_size, device)
    queries = torch.randn(len(on_host.tokens), 2 * group * size).to(dtype)
    cache = torch.full((slots, 2, 2, size), torch.nan, dtype=dtype)  # wherever no token is
    for seat, (start, length) in zip(on_host.seats, extents):
        context = torch.arange(start + length)
        used = on_host.block_tables[seat, context // block_size] * block_size + context % block_size
        cache[used] = torch.randn(len(used), 2, 2, size).to(dtype)
    expected = reference.attend(queries.float(), cache, on_host, size**-0.5, window)
    actual = attend(queries.to(device), cache.to(device), on_device, size**-0.5, window, programs)
    assert_matches(actual, expected, dtype)


@pytest.mark.parametrize("vocabulary", [300, 9001])
def test_sample_draws_the_same_tokens(ops, reference, device, vocabulary):
    settings = [  # temperature, top_p, min_p, top_k
        (0, 1, 0, 0),
        (1, 1, 0, 0),
        (1e-6, 1, 0, 0),
        (3, 1, 0, 5),
        (2, 0.3, 0, 0),
        (3, 1, 0.5, 0),
        (3, 1, 1, 0),
        (2, 0.6, 0.01, 40),
        (1, 1, 0, vocabulary),
    ] * (2 if device == "cpu" else 40)
    keys = np.random.default_rng(0).integers(2**64, size=len(settings), dtype=np.uint64)
    draws = np.array([(key, *each) for key, each in zip(keys, settings)], DRAW)
    logits = torch.randn(len(draws), vocabulary) * 2
    logits[: len(draws) // 2].round_()  # ties
    logits[:, ::7] = -torch.inf
    assert ops.sample(logits.to(device), draws) == reference.sample(logits, draws)


def test_log_sum_exp(ops, reference, device):
    logits = torch.randn(3, 9001) * 5 + 100
    logits[:, ::7] = -torch.inf
    actual = ops.log_sum_exp(logits.to(device)).cpu()
    torch.testing.assert_close(actual, reference.log_sum_exp(logits))
