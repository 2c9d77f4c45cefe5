"""Every kernel against the reference backend, on sizes that no tile divides."""

import numpy as np
import pytest
import torch

from outrider.ops import regions
from outrider.ops.interface import PlainKV
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.types import DRAW, SWIGLU, Softmax
from support.kernel_checks import (
    NAMED_TYPES,
    assert_attended_matches,
    assert_matches,
    assert_same_codes,
    batches,
    ggml_blocks,
    moved,
    nvfp4,
    quantized,
    random_norm,
)

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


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
    activation = SWIGLU if gated else None
    expected = reference.linear(x, reference.pack(weight, bias, activation), norm, residual)
    matrix = ops.pack(weight, bias, activation)
    actual = ops.linear(x.to(device), matrix, moved(norm, device), moved(residual, device))
    assert_matches(actual, expected, matrix.operand_dtype)


@pytest.mark.parametrize("stored", [torch.bfloat16, 8, 4], ids=str)
def test_embed(ops, device, reference, stored):
    table, tokens = torch.randn(50, 300), torch.randint(50, (19,), dtype=torch.int32)
    table = ops.quantize(table, stored) if stored in (4, 8) else table.to(stored)
    expected = reference.embed(tokens, reference.pack(table)).cpu()
    assert torch.equal(ops.embed(tokens.to(device), ops.pack(table)).cpu(), expected)


@pytest.mark.parametrize(
    "layout",
    [
        {"bits": 8, "group": 128, "floating": True},
        {"bits": 8, "group": 32, "floating": True},
        {"bits": 4, "group": 32, "floating": True},
        {"bits": 4, "group": 64, "offsets": True, "ordered": True},
        {"bits": 5, "group": 32, "offsets": True},
        {"bits": 6, "group": 16},
    ],
    ids=lambda layout: "-".join(f"{key}={value}" for key, value in layout.items()),
)
def test_stored_formats(ops, reference, device, layout):
    """Every code decodes exactly, and both kinds of product use it."""
    weight, tokens = quantized(36, 300, **layout), torch.arange(36, dtype=torch.int32)
    table = ops.embed(tokens.to(device), ops.pack(weight)).cpu()
    assert torch.equal(table, weight.dequantize())
    for x in (torch.randn(3, 300), torch.randn(130, 300)):
        expected = reference.linear(x, reference.pack(weight, activation=SWIGLU))
        actual = ops.linear(x.to(device), ops.pack(weight, activation=SWIGLU))
        assert_matches(actual.flatten(), expected.flatten(), torch.bfloat16)


@pytest.mark.parametrize("kind", NAMED_TYPES)
def test_blocks_run_as_stored(ops, reference, device, kind):
    weight, tokens = ggml_blocks(kind, 16, 200, start=112), torch.arange(16, dtype=torch.int32)
    matrix, x = ops.pack(weight), torch.randn(3, 200)
    assert torch.equal(ops.embed(tokens.to(device), matrix).cpu(), weight.dequantize())
    assert_matches(ops.linear(x.to(device), matrix), x @ weight.dequantize().T, torch.bfloat16)


@pytest.mark.parametrize("rows", [3, 130])
def test_nvfp4_alone_and_as_experts(ops, device, rows):
    weights, x = [nvfp4(16, 208) for _ in range(2)], torch.randn(rows, 208)
    first, second = (x @ each.dequantize().T for each in weights)
    assert_matches(ops.linear(x.to(device), ops.pack(weights[0])), first, torch.bfloat16)
    stack, choices = ops.stack([*map(ops.pack, weights)]), torch.ones(rows, 1, device=device)
    assert_matches(ops.routed_linear(x.to(device), stack, choices), second, torch.bfloat16)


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
    on_host, on_device, kv_slots = batches([(9, 1), (2, 4)], 3, device)
    qkv, rotations = torch.randn(5, (6 + 2 * 3) * size), torch.randn(10, rotated)
    qkv[0, -1] = 1e6  # beyond float16
    norms = [random_norm(size) if normed else None for _ in range(2)]
    expected_cache = PlainKV([torch.ones(kv_slots, 2, 3, size, dtype=dtype)])
    cache = moved(expected_cache, device)
    expected = reference.rotate_and_store(qkv, rotations, expected_cache, on_host, *norms)
    norms = [moved(norm, device) for norm in norms]
    actual = ops.rotate_and_store(qkv.to(device), rotations.to(device), cache, on_device, *norms)
    assert_matches(actual, expected, dtype)
    assert_matches(cache.tensors[0], expected_cache.tensors[0].float(), dtype)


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
def test_attend(ops, reference, device, extents, dtype, group, size, block_size, window, programs):
    ops.programs = programs
    on_host, on_device, kv_slots = batches(extents, block_size, device)
    queries = torch.randn(len(on_host.tokens), 2 * group * size).to(dtype)
    cache = torch.full((kv_slots, 2, 2, size), torch.nan, dtype=dtype)  # wherever no token is
    for slot, (start, length) in zip(on_host.slots, extents):
        context = torch.arange(start + length)
        used = on_host.block_tables[slot, context // block_size] * block_size + context % block_size
        cache[used] = torch.randn(len(used), 2, 2, size).to(dtype)
    cache, softmax = PlainKV([cache]), Softmax(size**-0.5, window)
    expected = reference.attend(queries.float(), cache, on_host, softmax)
    actual = ops.attend(queries.to(device), moved(cache, device), on_device, softmax)
    assert_attended_matches(actual, expected, dtype)


@pytest.mark.parametrize(
    ("dtype", "shard", "window", "programs"),
    [
        (torch.int8, WHOLE, None, 1),
        (torch.int8, Shard(1, 2, 4), 30, 6),
        (torch.float32, Shard(2, 3, 2), None, 1),
    ],
    ids=str,
)
def test_int8_and_sharded_caches(ops, reference, device, dtype, shard, window, programs):
    """Early tokens see nothing of the later shards."""
    ops.programs = programs
    on_host, on_device, kv_slots = batches([(80, 3), (0, 7)], 24, device)
    expected_cache = reference.allocate_kv(kv_slots // shard.size, 2, 24, dtype)
    if dtype == torch.int8:
        (
            expected_cache.tensors[0].random_(-127, 128),
            expected_cache.tensors[1].uniform_(0.005, 0.02),
        )
    else:
        expected_cache.tensors[0].normal_()
    cache = moved(expected_cache, device)
    inputs = torch.randn(10, (6 + 2 * 2) * 24), torch.rand(83, 16)
    inputs[0][:, -24:] = 0  # values that have no scale
    queries = reference.rotate_and_store(*inputs, expected_cache, on_host, shard=shard)
    ours = ops.rotate_and_store(*moved(inputs, device), cache, on_device, shard=shard)
    if dtype == torch.int8:
        assert_same_codes(cache.tensors, expected_cache.tensors)
    else:
        assert_matches(*cache.tensors, *expected_cache.tensors)
    expected = reference.attend(queries, expected_cache, on_host, Softmax(0.2, window), shard)
    actual = ops.attend(ours, cache, on_device, Softmax(0.2, window), shard)
    assert_attended_matches(actual, expected, ours.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_blocks_travel_as_the_reference_backends_bytes(ops, reference, dtype):
    def locate(backend):
        kv, rows = (
            backend.allocate_kv(12, 2, 24, dtype),
            backend.allocate_rows(6, 72, dtype, ratio=2),
        )
        blocks = np.array([2, 0, 1])
        return backend.locate_blocks(kv, blocks, 4) + regions.whole_blocks(rows.tensors, blocks, 2)

    ours, theirs = locate(ops), locate(reference)
    shape = (3, sum(region.piece_bytes for region in theirs))
    pieces = np.random.default_rng(0).integers(64, size=shape, dtype=np.uint8)
    for each in (ours, theirs):
        regions.write(each, pieces)
    assert np.array_equal(regions.read(ours), pieces)
    tensors = [[region.tensor for region in each] for each in (ours, theirs)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0, check_device=False)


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
