"""Attention over int8 caches and over shards, against attention over plain float32 ones."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from outrider.core.batch import BatchBuilder, Capacity
from outrider.core.spans import Span
from outrider.ops import create_backend
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.types import Softmax

KV_SLOTS, CONTEXT = 960, 480
BACKENDS = [
    create_backend(name, "cpu", threads) for name, threads in [("cpu", 2), ("reference", 1)]
]
each_backend = pytest.mark.parametrize("ops", BACKENDS, ids=["cpu", "reference"])


def batches(block_size):
    """A long prompt and one of a single token, a decode, and a verification after a rollback."""
    torch.manual_seed(0)
    first, second = (half.tolist() for half in torch.randperm(KV_SLOTS // block_size).chunk(2))
    builder = BatchBuilder(Capacity(300, 2, 2, 0, block_size, CONTEXT), {}, torch.device("cpu"))
    for spans in (
        [Span(1, 0, [0] * 290, 0, 0, first), Span(0, 0, [0], 0, 0, second)],
        [Span(1, 290, [0], 0, 0, [])],
        [Span(0, 1, [0] * 9, 0, 0, []), Span(1, 289, [0] * 4, 0, 0, [])],
    ):
        yield builder.build(spans, {})


def on_int8_grid(x, group):
    """The documented rounding, written out."""
    parts = []
    for part in x.split(group, dim=1):
        scale = (part.abs().amax(1, keepdim=True) / 127).bfloat16().float()
        parts.append(torch.from_numpy(np.rint((part / scale).nan_to_num().numpy())) * scale)
    return torch.cat(parts, dim=1)


def uneven(rows, width):
    """Tokens and columns of many sizes, so that a misplaced scale shows; one token is all zeros."""
    x = torch.randn(rows, width) * torch.rand(rows, 1) * (0.1 + torch.rand(width) * 2)
    x[rows // 2] *= rows == 1
    return x


def merged(partials):
    if len(partials) == 1:
        assert partials[0].log_sum_exp is None
        return partials[0].values
    mixed, log_sum_exp = (torch.stack(each) for each in zip(*partials))
    by_head = mixed.unflatten(2, (log_sum_exp.shape[2], -1))
    assert not by_head[log_sum_exp == -torch.inf].any()
    return (by_head * log_sum_exp.softmax(0)[..., None]).sum(0).flatten(1)


def shards(size, run):
    return [Shard(rank, size, run) for rank in range(size)]


@each_backend
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "window", "split"),
    [
        (4, 2, 64, 16, None, [WHOLE]),
        (7, 1, 23, 5, 140, [WHOLE]),
        (4, 2, 32, 32, None, shards(2, 1)),
        (3, 1, 22, 24, 140, shards(3, 4)),
        (2, 2, 16, 48, 2, shards(3, 16)),
    ],
)
def test_keys_and_values(ops, dtype, heads, kv_heads, size, block_size, window, split):
    oracle, still = BACKENDS[1], torch.tensor([[1.0, 0.0]]).repeat(CONTEXT, 1)
    whole = oracle.allocate_kv(KV_SLOTS, kv_heads, size, torch.float32)
    caches = {
        each: ops.allocate_kv(KV_SLOTS // len(split), kv_heads, size, dtype) for each in split
    }
    for batch in batches(block_size):
        qkv = uneven(len(batch.tokens), (heads + 2 * kv_heads) * size)
        partials = []
        for shard, cache in caches.items():
            queries = ops.rotate_and_store(qkv, still, cache, batch, shard=shard)
            partials.append(ops.attend(queries, cache, batch, Softmax(0.2, window), shard))
        kept = on_int8_grid(qkv, size) if dtype == torch.int8 else qkv
        oracle.rotate_and_store(kept, still, whole, batch)
        assert_close(
            merged(partials), oracle.attend(queries, whole, batch, Softmax(0.2, window)).values
        )


@each_backend
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("width", "block_size", "selects", "split"),
    [(150, 5, False, [WHOLE]), (40, 16, True, shards(2, 1)), (128, 12, False, shards(3, 2))],
)
def test_rows(ops, dtype, width, block_size, selects, split):
    oracle, heads = BACKENDS[1], 3
    whole = oracle.allocate_rows(KV_SLOTS, width, torch.float32)
    caches = [ops.allocate_rows(KV_SLOTS // len(split), width, dtype, shard=each) for each in split]
    for batch in batches(block_size):
        x, queries = uneven(len(batch.tokens), width), torch.randn(len(batch.tokens), heads * width)
        oracle.store_rows(on_int8_grid(x, 64) if dtype == torch.int8 else x, whole, batch)
        weights = queries[:, :heads].contiguous()
        selected = oracle.select_top(queries, weights, whole, 3, batch) if selects else None
        partials = []
        for cache in caches:
            ops.store_rows(x, cache, batch)
            partials.append(
                ops.attend_rows(queries, batch, Softmax(0.1), 32, None, cache, selected)
            )
        expected = oracle.attend_rows(
            queries, batch, Softmax(0.1), 32, None, whole, selected
        ).values
        assert_close(merged(partials), expected)
