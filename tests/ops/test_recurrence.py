"""Convolutions and recurrences on every backend, in sizes that no tile divides."""

from random import Random

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu
from torch.testing import assert_close

from outrider.cache.kinds import CacheFormat
from outrider.cache.ring import History
from outrider.cache.state import State
from outrider.core.batch import BatchBuilder, Capacity
from outrider.core.spans import Span
from outrider.ops import create_backend
from outrider.ops.types import Convolution, Recurrence
from support.kernel_checks import moved

SLACK, CAPACITY = 6, Capacity(128, 2, 2, 1, 128, 128)
KINDS = ["each head", "tiled", "each channel", "bounded", "mamba"]


class Layer:
    def __init__(self, ops, kind, heads=4, key_size=20, value_size=40):
        torch.manual_seed(0)
        decays = heads * (key_size if kind in ("each channel", "bounded") else 1)
        channels, rates = 4 * key_size + heads * value_size, torch.logspace(-2, 1, heads)
        rule = Recurrence(2, key_size, value_size, 0, heads // 2, rates, torch.randn(decays))
        rule = rule._replace(
            **{
                "tiled": {"first": 1, "run": 1},
                "bounded": {"floor": -5.0},
                "mamba": {"skip": torch.randn(heads)},
            }.get(kind, {})
        )
        bias = torch.randn(channels) if kind == "mamba" else None
        self.fixed = moved((Convolution(torch.randn(4, channels) / 2, bias), rule), ops.device)
        self.width = channels + decays + heads * (kind != "mamba")
        self.history, self.state = History(self.width, 3), State(heads, key_size, value_size)
        for cache in (self.history, self.state):
            cache.allocate(ops, CAPACITY, CacheFormat(None, 128, SLACK, ops.cache_alignment))
        self.state.storage.fill_(torch.nan)  # what an earlier request left
        self.ops, self.batches = ops, BatchBuilder(CAPACITY, {}, ops.device)

    def __call__(self, *parts):
        """Each part is a slot, a position, rows, and how many positions are not settled."""
        spans = [Span(s, at, [0] * len(x), 0, 0, [0], unsettled=n) for s, at, x, n in parts]
        x = torch.cat([part[2] for part in parts]).to(self.ops.device)

        def recur(rows, batch):
            return self.ops.recur(
                rows, self.history.storage, *self.fixed, self.state.storage, batch
            )

        y = self.history.run(self.ops, x, self.batches.build(spans, {}), recur)
        return y.cpu().split([len(span.tokens) for span in spans])


@pytest.mark.parametrize("kind", KINDS)
def test_a_miss_leaves_no_trace(ops, kind):
    layer = Layer(ops, kind, heads=2)
    x, y, wrong = torch.randn(3, 6, layer.width)
    expected = Layer(create_backend("reference", "cpu", 1), kind, heads=2)(
        (0, 0, x, 0), (1, 0, y[:1], 0)
    )
    first, other = layer((1, 0, torch.cat([x[:4], wrong[:1]]), 3), (0, 0, y[:1], 0))
    [second] = layer((1, 4, x[4:], 1))
    assert_close((torch.cat([first[:4], second]), other), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_native_kernel_keeps_its_bits_whatever_the_spans(kind):
    layer, random = Layer(create_backend("cpu", "cpu", 3), kind), Random(0)
    x = torch.randn(100, layer.width)
    [expected] = Layer(create_backend("cpu", "cpu", 1), kind)((0, 0, x, 0))
    [defined] = Layer(create_backend("reference", "cpu", 1), kind)((0, 0, x, 0))
    assert_close(expected, defined, atol=2e-5, rtol=1e-5)
    for _ in range(10):
        start = 0
        while start < len(x):
            sure, right, wrong = random.choice([1, 1, 5, 30]), *random.choices(range(4), k=2)
            kept = x[start : start + sure + right]
            drafts = max(0, len(kept) - sure) + wrong
            [y] = layer((1, start, torch.cat([kept, torch.randn(wrong, layer.width)]), drafts))
            assert torch.equal(y[: len(kept)], expected[start : start + len(kept)])
            start += len(kept)


def test_a_dilated_convolution(ops):
    x, taps, bias = torch.randn(12, 37), torch.randn(3, 37), torch.randn(37)
    expected = silu(conv1d(pad(x.T, (4, 0)), taps.T[:, None], bias, dilation=2, groups=37)).T
    history, batches = History(37, 4), BatchBuilder(CAPACITY, {}, ops.device)
    history.allocate(ops, CAPACITY, CacheFormat(None, 128, 0))
    convolution = moved(Convolution(taps, bias, dilation=2), ops.device)
    for start, stop in ((0, 1), (1, 9), (9, 12)):
        batch = batches.build([Span(1, start, [0] * (stop - start), 0, 0, [0])], {})
        y = history.convolve(ops, x[start:stop].to(ops.device), convolution, batch)
        assert_close(y.cpu(), expected[start:stop], atol=1e-5, rtol=1e-5)
