"""A cache's contents leave as bytes, and serve again from any other place."""

import numpy as np
import pytest
import torch

from outrider.cache.kinds import CacheFormat
from outrider.cache.paged import PagedKV, PagedRows
from outrider.cache.ring import Ring
from outrider.core.batch import BatchBuilder, Capacity
from outrider.core.spans import Span
from outrider.ops import create_backend
from outrider.ops.types import Softmax

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8]
BLOCKS, WIDTH = 12, 22


@pytest.fixture(scope="module", params=["cpu", "reference"])
def ops(request):
    return create_backend(request.param, "cpu", 1)


def allocated(cache, ops, dtype, block_size, slack=0):
    capacity = Capacity(200, 3, 1, BLOCKS, block_size, 200)
    storage = CacheFormat(dtype, block_size, slack, ops.cache_alignment)
    cache.allocate(ops, capacity, storage)
    return cache, storage, BatchBuilder(capacity, {}, ops.device)


def step(ops, cache, builder, span):
    """Stores rows that depend only on the span's start, and attends to all that is there."""
    batch, generator = builder.build([span], {}), torch.Generator().manual_seed(span.start)
    x = torch.randn(len(span.tokens), 6 * WIDTH, generator=generator)
    if isinstance(cache, PagedKV):
        return cache.attend(
            ops, cache.store(ops, x, torch.ones(200, 2), batch, []), batch, Softmax(0.2)
        )
    rows = x[:, :WIDTH].contiguous()
    if isinstance(cache, PagedRows):
        cache.store(ops, rows, batch)
        return cache.attend(ops, x, batch, Softmax(0.2), WIDTH)
    softmax, turns = Softmax(0.2, cache.live), cache.feed(ops, rows, batch)
    [mixed] = [ops.attend_rows(x, batch, softmax, WIDTH, cache.storage).values for _ in turns]
    return mixed


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [1, 5, 16, 24, 32])
@pytest.mark.parametrize("declare", [lambda: PagedKV(2, WIDTH), lambda: PagedRows(WIDTH)])
def test_blocks_serve_from_other_places(ops, dtype, size, declare):
    source, storage, builder = allocated(declare(), ops, dtype, size)
    step(ops, source, builder, Span(0, 0, [0] * 3 * size, 0, 0, [7, 2, 3]))
    contents = source.read([7, 2, 3], 0)
    assert contents.shape == (3, source.place_bytes(storage))
    expected = step(ops, source, builder, Span(0, 3 * size, [0], 0, 3, [9]))

    target, _, builder = allocated(declare(), ops, dtype, size)
    target.write([0, 11, 5], 0, np.frombuffer(contents.tobytes(), np.uint8).reshape(3, -1))
    target.populate([11, 0])  # which may come late
    assert np.array_equal(target.read([0, 11, 5], 0), contents)
    assert not target.read([1, 4, 6, 10], 0).any()
    found = step(ops, target, builder, Span(1, 3 * size, [0], 0, 0, [0, 11, 5, 4]))
    assert torch.equal(found, expected)

    target.write([], 0, target.read([], 0))
    with pytest.raises(ValueError, match="bytes of shape"):
        target.write([0, 1, 2], 0, contents[:, 1:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("position", [3, 8, 29])
def test_a_ring_serves_with_another_slack(ops, dtype, position):
    table = [0, 1, 2]
    source, storage, builder = allocated(Ring(WIDTH, 8), ops, dtype, 16, slack=5)
    step(ops, source, builder, Span(2, 0, [0] * (position + 4), 0, 0, table))  # 4 wrong drafts
    contents = source.read([2], position)
    assert contents.shape == (1, source.place_bytes(storage))
    expected = step(ops, source, builder, Span(2, position, [0, 0], 0, 0, table))

    target, _, builder = allocated(Ring(WIDTH, 8), ops, dtype, 16)
    target.write([1], position, contents)
    assert np.array_equal(target.read([1], position), contents)
    assert torch.equal(step(ops, target, builder, Span(1, position, [0, 0], 0, 0, table)), expected)
