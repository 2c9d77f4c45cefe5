"""What `test_pretend_npu.py` runs in a process of its own."""

import sys
import warnings
from unittest.mock import patch

import pytest
import torch

from outrider import LLM
from outrider.config.options import EngineOptions
from outrider.core.batch import BatchBuilder, Capacity
from outrider.core.spans import Span
from outrider.ops import create_backend, rank_devices
from outrider.ops.npu.graphs import NpuRecorder
from support import pretend_card, quick_interpreter

SECOND = "npu:1"  # which is not the thread's current device


def run(name, *arguments, card="Ascend910B3"):
    with pytest.MonkeyPatch.context() as patches, pretend_card.installed("npu", card):
        quick_interpreter.install(patches)
        return globals()[name](*arguments)


def generate(model, prompts, params, options):
    with LLM(model, device=SECOND, **options) as llm:
        return [result.outputs[0] for result in llm.generate(prompts, params)], llm.stats()


def open_backend():
    ops = create_backend("auto", SECOND, 1)
    return ops.name, ops.target.widening_products, vars(torch.npu.config)


def place(options, has_compiler=True):
    with patch.dict(sys.modules):
        if not has_compiler:
            del sys.modules["triton.backends.ascend"]
        return rank_devices(EngineOptions(model="any", **options), range(1))


def multiply_with_no_widening_product(x, weight):
    with patch.object(pretend_card, "_multiply", side_effect=RuntimeError("not supported")):
        ops = create_backend("npu", SECOND, 1)
        return ops.linear(x.to(SECOND), ops.pack(weight)).tolist()


def multiply_in_4_bits(x, weight):
    ops = create_backend("npu", SECOND, 1)
    return ops.linear(x.to(SECOND), ops.pack(ops.quantize(weight, 4))).tolist()


def replay_with_few_graphs(most):
    """A pass of two graphs, on a ladder of 1, 2, 4 and 8 tokens. Returns the results of each
    size, and the sizes whose Python ran again."""
    ops, ran = create_backend("npu", SECOND, 1), []
    batches = BatchBuilder(Capacity(8, 1, 1, 2, 4, 8), {"x": 2}, ops.device)

    def forward(batch):
        ran.append(len(batch.tokens))
        ops.host(torch.Tensor.neg_, x := batch.received["x"])
        return {"y": ops.add(x, ops.blank(x, 2).fill_(1))}

    with patch.object(NpuRecorder, "most_graphs", most), warnings.catch_warnings(action="error"):
        replay = ops.capture(forward, batches.full)
    ran.clear()
    results = []
    for tokens in (1, 2, 3, 8):
        spans = [Span(0, 0, [0] * tokens, 1, 0, [0, 1])]
        batch = batches.build(spans, {"x": torch.full((tokens, 2), float(tokens))})
        results.append(replay(batch)["y"].tolist())
    return results, ran
