"""A captured, padded step against the same step run op by op."""

import functools

import torch

from outrider.batch import BatchBuilder, Capacity
from outrider.spans import Span

WIDTH, SIZE, BLOCK = 32, 16, 4

# Each leaves stale rows in the buffers for the next, whose padding must not act on them.
STEPS = [
    [Span(0, 0, [1, 2, 3, 4], 1, 0, [0, 1, 2]), Span(1, 0, [5, 6], 0, 0, [3, 4])],
    [Span(1, 2, [7, 8, 9], 3, 2, [])],
    [Span(0, 4, [3], 1, 3, []), Span(1, 5, [2], 1, 2, []), Span(2, 0, [1], 1, 0, [5])],
    [Span(0, 5, [4, 4, 4], 0, 3, [])],
    [Span(2, 1, [6], 1, 1, [])],
]


class Head:
    """Takes a received tensor, and returns one with a row per token and one per output."""

    def __init__(self, ops, seed):
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        self.ops = ops
        self.table = ops.pack(draw(10, WIDTH))
        self.qkv = ops.pack(draw(4 * SIZE, 2 * WIDTH) / 8)
        self.rotations = draw(32, SIZE).to(ops.device)
        self.cache = ops.allocate_cache(8 * BLOCK, 1, SIZE, torch.float32).fill_(7)
        self.batches = BatchBuilder(Capacity(24, 4, 20, 8, BLOCK, 32), {"taps": WIDTH}, ops.device)

    def __call__(self, batch):
        ops = self.ops
        x = ops.join((ops.embed(batch.tokens, self.table), None), (batch.received["taps"], None))
        queries = ops.rotate_and_store(ops.linear(x, self.qkv), self.rotations, self.cache, batch)
        mixed = ops.attend(queries, self.cache, batch, 0.25)
        return {"hidden": mixed, "outputs": ops.take_rows(mixed, batch.output_rows)}


def test_padding_changes_no_result_and_no_slot(ops):
    """Two captures share the backend, and both results are read after both have run."""
    eager, captured = ([Head(ops, seed) for seed in (0, 1)] for _ in range(2))
    replays = [ops.capture(head, head.batches.full) for head in captured]
    for spans in STEPS:
        for head in captured:
            head.batches.full.received["taps"].fill_(torch.nan)
        taps = {"taps": torch.randn(sum(len(span.tokens) for span in spans), WIDTH)}
        actual = [run(head.batches.build(spans, taps)) for run, head in zip(replays, captured)]
        expected = [head(head.batches.build(spans, taps)) for head in eager]
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close([h.cache for h in captured], [h.cache for h in eager])


def test_the_ladder_holds_every_step_up_to_its_top(device):
    from outrider.backends.cuda.padding import MAX_PADDED_TOKENS, Size, ladder

    for full in (Size(1, 1, 1), Size(100, 7, 30), Size(2048, 64, 640)):
        sizes = ladder(full)
        assert all(limit >= count for size in sizes for limit, count in zip(full, size))
        for tokens in range(1, min(full.tokens, MAX_PADDED_TOKENS) + 1):
            step = Size(tokens, min(tokens, full.spans), min(tokens, full.outputs))
            padded = next(size for size in sizes if size.holds(step))
            assert padded.spans >= step.spans
            assert padded.tokens <= 2 * tokens
