"""Several sockets, many threads, and kernels that are new to their processor."""

import functools
import os
import re
from pathlib import Path

import psutil
import pytest
import torch

from outrider import resources
from outrider.ops import pages
from outrider.ops.cpu import _native, backend, instruction_sets, sockets
from outrider.ops.cpu.backend import CpuOps
from outrider.ops.cpu.sockets import NumaNode
from outrider.ops.reference.backend import ReferenceOps
from outrider.ops.types import SWIGLU
from support import same_text, tiny_models


@pytest.fixture
def four_nodes(tmp_path, monkeypatch):
    """With eight processors each, and a fifth that has only memory."""
    for node in range(5):
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        for name in ["cpulist", *(f"cpu{cpu}" for cpu in range(node, 32 * (node < 4), 4))]:
            (folder / name).touch()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    return lambda *given: [each.number for each in sockets.nodes_for(*given, root=tmp_path)]


@pytest.mark.parametrize(
    ("threads", "ranks", "expected"),
    [
        (32, 1, [[0, 1, 2, 3]]),
        (2, 1, [[0, 1]]),
        (16, 2, [[0, 1], [2, 3]]),
        (4, 8, [[0], [0], [1], [1], [2], [2], [3], [3]]),
        (10, 3, [[], [], []]),
        (40, 1, [[]]),
    ],
)
def test_ranks_share_out_the_nodes(four_nodes, threads, ranks, expected):
    assert [four_nodes(threads, (rank, ranks)) for rank in range(ranks)] == expected


def test_the_affinity_mask_and_the_switch_hold(four_nodes, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 5, 3, 7})
    assert four_nodes(4, (0, 1)) == [1, 3]
    monkeypatch.setenv("OUTRIDER_NUMA", "0")
    assert four_nodes(4, (0, 1)) == []


def use_nodes(monkeypatch, cpus):
    """All of them have this machine's first node's memory."""
    nodes = [NumaNode(0, each) for each in cpus]
    monkeypatch.setattr(backend, "nodes_for", lambda threads, seat: nodes)


@pytest.mark.parametrize(("nodes", "quantization"), [(2, None), (3, "int4")])
def test_spreading_keeps_every_bit(tmp_path, monkeypatch, nodes, quantization):
    model = tiny_models.make("deepseek_v3", tmp_path)
    same_text.plain(model, quantization=quantization)
    use_nodes(monkeypatch, [sorted(os.sched_getaffinity(0))] * nodes)
    same_text.check(model, quantization=quantization, num_threads=3)


@pytest.mark.parametrize("activation", [None, SWIGLU])
def test_each_node_has_the_panels_that_its_threads_take(monkeypatch, activation):
    rows = []
    monkeypatch.setattr(NumaNode, "attract", lambda _, memory: rows.append(memory))
    use_nodes(monkeypatch, [sorted(os.sched_getaffinity(0))] * 2)
    # Each weight is the node whose threads multiply it: the same part of both halves.
    weight = (torch.arange(256) % 128 // 64 + 1.0)[:, None].repeat(1, 32)
    matrix = CpuOps(2).pack(weight, None, activation)
    held = [set(row[: weight.nbytes].view(torch.float32).tolist()) for row in rows]
    assert held == [{0, 1}, {0, 2}]
    reference = ReferenceOps(torch.device("cpu"), torch.get_num_threads())
    assert torch.equal(matrix.copied_to(reference).stored, weight)


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA")
def test_the_system_takes_the_policy():
    number = min(resources.numa_nodes())
    NumaNode(number, []).attract(memory := pages.untouched_zeros(1 << 21))
    maps = Path("/proc/self/numa_maps").read_text()
    assert re.search(rf"^{memory.data_ptr():x} prefer:{number}\b", maps, re.MULTILINE)


def test_workers_are_pinned_and_the_caller_is_set_free(monkeypatch):
    before, known = os.sched_getaffinity(0), {each.id for each in psutil.Process().threads()}
    use_nodes(monkeypatch, [[min(before)], [max(before)]])
    ops = CpuOps(2)
    [worker] = {each.id for each in psutil.Process().threads()} - known
    for _ in range(10_000):  # until it has started
        ops.log_sum_exp(torch.ones(2, 16))
        if os.sched_getaffinity(worker) != before:
            break
    assert os.sched_getaffinity(worker) == {max(before)} and os.sched_getaffinity(0) == before


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_a_narrow_matrix_has_the_same_bits_in_pieces(rows):
    weight, x = torch.randn(40, 5000), torch.randn(rows, 5000)
    first, *others = (ops.linear(x, ops.pack(weight)) for ops in map(CpuOps, (1, 5, 64)))
    assert all(torch.equal(first, each) for each in others)


@pytest.mark.parametrize("cache", ["auto", "int8"])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("deepseek_v32", {"kv_lora_rank": 160, "index_topk": 70}), ("deepseek_v4", {"head_dim": 192})],
)
def test_sparse_attention_has_the_same_bits_in_pieces(tmp_path, family, sizes, cache):
    model = tiny_models.make(family, tmp_path, **sizes)
    same_text.check(model, num_threads=10, kv_cache_dtype=cache)


@pytest.fixture
def new_build(monkeypatch):
    monkeypatch.delenv("OUTRIDER_INSTRUCTION_SET", raising=False)
    monkeypatch.setattr(_native, "instruction_sets", lambda: ["avx512bw", "avx2"])
    fresh = functools.cache(instruction_sets._passes_trial.__wrapped__)
    monkeypatch.setattr(instruction_sets, "_passes_trial", fresh)


@pytest.mark.parametrize(
    ("trial", "chosen"),
    [
        ("print(1.3)", "avx512bw"),
        ("print(0.5)", "avx2"),
        ("print(0)", "avx2"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "avx2"),
    ],
)
def test_a_new_build_has_to_pass_its_trial(new_build, monkeypatch, trial, chosen):
    monkeypatch.setattr(instruction_sets, "TRIAL", trial)
    assert instruction_sets.instruction_set() == chosen
    assert instruction_sets.stored_name() == "avx2"


@pytest.mark.parametrize(
    "name", sorted(instruction_sets.STAND_INS.keys() & _native.instruction_sets())
)
def test_the_trial_tells_the_same_bits_from_others(name, monkeypatch):
    monkeypatch.setattr(instruction_sets, "LEAST_SPEED", 1e-9)
    assert instruction_sets._passes_trial.__wrapped__(name)
    assert _native.trial(name, "portable") == 0
