"""Stages as processes: how they are laid out, and how they live and die."""

import gc
import itertools
import os
import subprocess
import sys
import threading
from random import Random

import psutil
import pytest

from outrider import SamplingParams, StageError, resources
from outrider.executor.partition import StageBudget, balance
from outrider.executor.stage import Stage
from support import tiny_models
from support.helpers import complete, cpu_llm, draft_model, eventually
from support.planning import place

GREEDY = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"

earlier_children = set()


@pytest.fixture(autouse=True)
def ignore_earlier_children(real_processes):
    """The server that other tests share has a stage too."""
    earlier_children.update(psutil.Process().children())


def workers(parent=None):
    children = [
        each
        for each in psutil.Process(parent).children()
        if each not in earlier_children and "outrider.executor.child" in each.cmdline()
    ]
    return sorted(children, key=lambda each: each.pid)


def test_balance_finds_the_best_cuts():
    random = Random(0)
    for _ in range(200):
        costs = [random.choice([1, 5, 5, 40]) for _ in range(random.randint(1, 9))]
        stages = random.randint(1, len(costs))

        def worst(cuts, costs=costs):
            return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

        counts = balance(costs, costs, [StageBudget()] * stages)
        assert len(counts) == stages and min(counts) > 0 and sum(counts) == len(costs)
        best = min(map(worst, itertools.combinations(range(1, len(costs)), stages - 1)))
        assert worst(list(itertools.accumulate(counts))[:-1]) == best


def test_the_default_partition_counts_the_head_and_the_drafter(tmp_path):
    target = tiny_models.make("llama", tmp_path / "target", num_hidden_layers=12, vocab_size=6144)
    drafter = tiny_models.make("llama", tmp_path / "drafter", num_hidden_layers=1)
    assert place(target, pipeline_parallel_size=2)[0].layer_counts == (8, 4)
    drafted, _ = place(target, pipeline_parallel_size=2, speculative_config=draft_model(drafter))
    assert drafted.layer_counts == (7, 5)


@pytest.mark.parametrize(("threads", "shares"), [(8, [3, 3, 2]), (2, [1, 1, 1])])
def test_stages_share_out_the_threads(llama, threads, shares):
    _, specs = place(llama, pipeline_parallel_size=3, num_threads=threads)
    assert [spec.threads for spec in specs] == shares


def test_a_stage_holds_only_its_own_weights_and_cache(llama):
    plan, specs = place(llama, pipeline_layer_partition=[1, 2, 3])
    stage, loaded = Stage(plan, specs[1]), []
    stage.load(loaded.append)
    layer_floats = 64 * (128 + 64 + 64) + 128 * 64 + 3 * 64 * 128 + 2 * 64
    assert sum(loaded) == 2 * layer_floats * 4
    assert stage.memory_report().footprint == (2 * (2 * 2 * 32 * 4), 0, 0)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        (
            {SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)},
            4,
        ),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert resources.usable_cores(write(tmp_path, files)) == cores


def test_free_memory_respects_a_cgroup(tmp_path):
    files = {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "1000",
        "sys/fs/cgroup/memory.stat": "anon 300\nfile 600",
    }
    assert resources.free_memory(write(tmp_path, files)) == 700


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_two_engines_share_a_process_sleep_and_leave_nothing_behind(llama):
    threads = set(threading.enumerate())
    first, second = (cpu_llm(llama, pipeline_parallel_size=2, num_threads=4) for _ in range(2))
    assert complete(first, [1], GREEDY) == complete(second, [1], GREEDY)
    processes = workers()
    assert len(processes) == 2
    assert {each.laddr.ip for worker in processes for each in worker.net_connections()} == {
        "127.0.0.1"
    }
    for task in [psutil.Process(task.id) for worker in processes for task in worker.threads()]:
        # A thread that spins is never seen asleep.
        eventually(lambda task=task: task.status() == psutil.STATUS_SLEEPING, 10)
    first.close()
    del second
    gc.collect()
    assert not workers() and set(threading.enumerate()) <= threads


def test_a_forked_child_is_told_to_make_its_own_engine(llama, monkeypatch):
    with cpu_llm(llama) as llm, monkeypatch.context() as in_child:
        in_child.setattr(os, "getpid", lambda: 0)
        with pytest.raises(StageError, match="fork"):
            complete(llm, [1], GREEDY)


def test_stages_do_not_outlive_a_killed_parent(llama):
    script = (
        "import sys; from outrider import LLM; "
        "llm = LLM(sys.argv[1], device='cpu', pipeline_parallel_size=2, skip_tokenizer_init=True); "
        "print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, llama], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        assert len(workers(parent.pid)) == 1
        parent.kill()
        assert parent.stdout.read() == b""  # the worker shares the pipe, so this waits for its exit
