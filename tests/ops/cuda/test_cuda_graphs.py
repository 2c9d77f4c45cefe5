"""A captured, padded step against the same step run op by op."""

import functools
from unittest.mock import MagicMock, Mock

import pytest
import torch

from outrider.core.batch import BatchBuilder, Capacity
from outrider.core.spans import Span
from outrider.distributed.group import Group
from outrider.ops import create_backend
from outrider.ops.types import Softmax
from support import tiny_models
from support.kernel_checks import SMALL, SMALL_V4
from support.planning import open_runner
from support.ranks import connect, together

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
        self.ops, self.gain = ops, 0.0
        self.table = ops.pack(draw(10, WIDTH))
        self.qkv = ops.pack(draw(4 * SIZE, 2 * WIDTH) / 8)
        self.rotations = draw(32, SIZE).to(ops.device)
        self.cache = ops.allocate_kv(8 * BLOCK, 1, SIZE, torch.float32)
        self.cache.tensors[0].fill_(7)
        self.batches = BatchBuilder(Capacity(24, 4, 20, 8, BLOCK, 32), {"state": WIDTH}, ops.device)

    def between_ops(self, x):
        x.mul_(self.gain)  # a graph that held this would keep the gain that it was captured with

    def __call__(self, batch):
        ops = self.ops
        x = ops.join((ops.embed(batch.tokens, self.table), None), (batch.received["state"], None))
        ops.host(self.between_ops, x)
        queries = ops.rotate_and_store(ops.linear(x, self.qkv), self.rotations, self.cache, batch)
        mixed = ops.attend(queries, self.cache, batch, Softmax(0.25)).values
        return {"hidden": mixed, "outputs": ops.take_rows(mixed, batch.output_rows)}


def test_padding_changes_no_result_and_no_slot(ops):
    """Two captures share the backend, and both results are read after both have run."""
    eager, captured = ([Head(ops, seed) for seed in (0, 1)] for _ in range(2))
    replays = [ops.capture(head, head.batches.full) for head in captured]
    for number, spans in enumerate(STEPS):
        for head in (*eager, *captured):
            head.gain = 1 + number / 8
        for head in captured:
            head.batches.full.received["state"].fill_(torch.nan)
        state = {"state": torch.randn(sum(len(span.tokens) for span in spans), WIDTH)}
        actual = [run(head.batches.build(spans, state)) for run, head in zip(replays, captured)]
        expected = [head(head.batches.build(spans, state)) for head in eager]
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*([h.cache.tensors for h in side] for side in (captured, eager)))


def test_a_host_op_stands_between_two_graphs(monkeypatch):
    """With stand-ins for the graphs, so that the recorder runs where there is no GPU."""
    graphs = pytest.importorskip("outrider.ops.cuda.graphs")
    calls, ops = MagicMock(), create_backend("cuda", "cpu", 1)
    monkeypatch.setattr(torch, "cuda", MagicMock(CUDAGraph=Mock(side_effect=[calls.a, calls.b])))
    ops._recorder = graphs.Recorder(ops.device)
    columns = torch.zeros(3, 4)[1:, 2:]
    replay = ops._recorder.record(lambda: ops.host(calls.op, columns))
    replay()
    assert " ".join(name for name, *_ in calls.mock_calls) == (
        "op a.capture_begin a.capture_end b.capture_begin b.capture_end a.replay op b.replay"
    )
    calls.op.call_args.args[0].copy_(torch.tensor([[1, 2], [3, 4]]))
    assert columns.tolist() == [[1, 2], [3, 4]]


def test_padding_writes_to_no_ring_and_no_entry(device, backend, tmp_path):
    """The padding stands where the last step had tokens that completed an entry."""
    folder = tiny_models.make("deepseek_v4", tmp_path, **SMALL_V4)
    padded = open_runner(folder, device, backend=backend)
    plain = open_runner(folder, device, backend=backend, enforce_eager=True)
    caches = [[cache.storage.data.fill_(7) for cache in each.caches] for each in (padded, plain)]
    steps = [
        [Span(0, 0, [1, 2, 3, 4], 1, 0, [0, 1])],
        [Span(0, 4, [5], 1, 2, []), Span(1, 0, [6, 7], 2, 0, [2])],
    ]
    for spans in steps:
        torch.testing.assert_close(padded.run(spans, {}), plain.run(spans, {}))
        torch.testing.assert_close(*caches)


@pytest.mark.parametrize("device", ["cpu"], ids=["interpreter"], indirect=True)
def test_ranks_meet_inside_a_padded_step(device, backend, tmp_path):
    folder = tiny_models.make("deepseek_v32", tmp_path, **SMALL, index_topk=2)
    whole = open_runner(folder, device, backend="reference")
    for split in ("tensor_parallel_size", "decode_context_parallel_size"):
        groups = [Group(rank, 2, device) for rank in range(2)]
        ranks = [
            open_runner(folder, device, each, backend=backend, **{split: 2}) for each in groups
        ]
        spans = [Span(0, 0, [1, 300, 3], 2, 0, [1])]
        actual, _ = together(
            lambda _, rank, spans=spans: rank.run(spans, {}), connect(groups), ranks
        )
        torch.testing.assert_close(actual, whole.run(spans, {}), atol=1e-4, rtol=0)


def test_the_ladder_holds_every_step_up_to_its_top(device):
    from outrider.ops.cuda.padding import MAX_PADDED_TOKENS, Size, ladder

    for full in (Size(1, 1, 1), Size(100, 7, 30), Size(2048, 64, 640)):
        sizes = ladder(full)
        assert all(limit >= count for size in sizes for limit, count in zip(full, size))
        for tokens in range(1, min(full.tokens, MAX_PADDED_TOKENS) + 1):
            step = Size(tokens, min(tokens, full.spans), min(tokens, full.outputs))
            padded = next(size for size in sizes if size.holds(step))
            assert padded.spans >= step.spans
            assert padded.tokens <= 2 * tokens
