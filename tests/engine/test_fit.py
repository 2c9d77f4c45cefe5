"""A model that cannot fit is refused before it loads, and `outrider plan` knows it beforehand."""

import json
import re

import pytest
from safetensors.torch import load_file

from outrider import LLM, resources
from outrider.config.options import EngineOptions
from outrider.engine.fit import size
from outrider.engine.sizing import size_up
from outrider.executor.local import Executor
from outrider.packer.pack import pack_model
from outrider.runner.runner import Runner
from support import tiny_models
from support.helpers import draft_model, plan

# Small steps, so that the weights and the cache decide.
SMALL = {"device": "cpu", "num_threads": 1, "max_num_batched_tokens": 16, "max_num_seqs": 2}


@pytest.fixture
def machine(monkeypatch):
    """Sets the free memory. Weights take from it, unless they stay in their file's pages."""
    load = Runner.load

    def set_free(memory, swap=0):
        def load_and_take(runner, advance):
            load(runner, advance)
            set_free(memory - runner.resident_bytes + runner.mapped_bytes, swap)

        monkeypatch.setattr(resources, "free_memory", lambda: max(0, memory))
        monkeypatch.setattr(resources, "free_swap", lambda: swap)
        monkeypatch.setattr(Runner, "load", load_and_take)

    return set_free


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Its routed experts are most of it."""
    folder = tmp_path_factory.mktemp("sparse")
    return tiny_models.make("deepseek_v3", folder, num_hidden_layers=3, n_routed_experts=64)


@pytest.fixture(scope="module")
def packed(sparse, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    pack_model(EngineOptions(model=str(sparse), num_threads=1), folder)
    return folder


def fit(model, **options):
    return size_up(EngineOptions(model=str(model), **SMALL | options)).fit


def context_of_a_run(model, **options):
    with LLM(model, skip_tokenizer_init=True, **SMALL | options) as llm:
        return llm._engine.capacity.context


def stored_bytes(folder, pattern=""):
    tensors = load_file(folder / "model.safetensors").items()
    return sum(each.nbytes for name, each in tensors if re.search(pattern, name))


def test_a_refusal_comes_before_the_load_with_sizes_and_ways_out(llama, machine, monkeypatch):
    monkeypatch.delattr(Executor, "load")
    machine(1_000_000)
    with pytest.raises(ValueError, match="the model does not fit") as refusal:
        context_of_a_run(llama)
    message, planned = str(refusal.value), fit(llama)
    assert (planned.fits, planned.max_model_len, planned.refusal) == (False, 0, message)
    assert f"weights {size(stored_bytes(llama))}" in message and "1.00 MB free" in message
    assert "check_memory" in message and "outrider pack" not in message
    assert "It would be refused on this machine: the model does not fit" in plan(llama)


def test_the_smallest_machine_that_is_not_refused(llama, machine):
    needed = fit(llama).devices[0].needed_bytes
    machine(needed - 1)
    assert not fit(llama).fits
    machine(needed)
    assert fit(llama).max_model_len == context_of_a_run(llama) > 0


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("memory", [300_000, 450_000, 900_000])
def test_a_way_out_says_whether_it_is_enough(llama, machine, scheme, memory):
    machine(memory)
    then = fit(llama, quantization=scheme)
    verdict = "" if then.fits else ", still too much"
    weights = size(then.devices[0].resident_bytes)
    assert f"quantization {scheme} (weights {weights}{verdict})" in fit(llama).refusal


def test_a_drafter_counts(llama, small_llama, machine):
    machine(fit(llama).devices[0].needed_bytes + 100_000)
    drafted = fit(llama, speculative_config=draft_model(small_llama))
    assert drafted.devices[0].resident_bytes == stored_bytes(llama) + stored_bytes(small_llama)
    assert "no drafter" in drafted.refusal


def test_ranks_on_one_device_add_up_and_nodes_do_not(llama):
    [shared] = fit(llama, pipeline_parallel_size=2).devices
    apart = [each.resident_bytes for each in fit(llama, nnodes=2).devices]
    assert len(apart) == 2 and sum(apart) == shared.resident_bytes == stored_bytes(llama)


def test_the_check_can_be_turned_off(llama, machine):
    machine(1000)
    assert context_of_a_run(llama, check_memory=False, kv_cache_memory_bytes=64 << 20) == 2048


def test_swap_counts_with_a_warning(llama, machine, caplog):
    machine(1_000_000, swap=10**9)
    assert context_of_a_run(llama, kv_cache_memory_bytes=64 << 20) == 2048
    assert "fits only with swap" in caplog.text


def test_a_context_that_was_asked_for_has_to_fit(llama, machine):
    machine(stored_bytes(llama) + 1_000_000)
    assert fit(llama).fits
    assert "a smaller cache (max_model_len" in fit(llama, max_model_len=2048).refusal


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantization": "int4", "kv_cache_dtype": "int8"},
        {"kv_cache_memory_bytes": 100_000},
        {"kv_cache_memory_bytes": 100_000, "pipeline_parallel_size": 2},
        {"kv_cache_memory_bytes": 100_000, "tensor_parallel_size": 2},
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v32"])
def test_the_planned_context_is_a_runs(tmp_path, machine, family, options):
    folder = tiny_models.make(family, tmp_path, num_hidden_layers=2)
    [device] = fit(folder, **options).devices
    machine(device.needed_bytes + 200_000)
    assert 0 < fit(folder, **options).max_model_len == context_of_a_run(folder, **options) < 2048


def test_packing_is_the_way_out_for_experts(sparse, packed, machine, caplog):
    experts = stored_bytes(sparse, r"\.experts\.")
    rest = stored_bytes(sparse) - experts
    machine(rest + 500_000)
    assert f"experts need not fit (the rest is {size(rest)})" in fit(sparse).refusal
    planned = fit(packed)
    assert (planned.devices[0].resident_bytes, planned.devices[0].mapped_bytes) == (rest, experts)
    assert 0 < planned.max_model_len == context_of_a_run(packed) < 2048
    assert f"experts are read from disk as needed: they take {size(experts)}" in caplog.text


def test_the_command_tells_of_the_context_and_of_experts_on_disk(sparse, packed):
    experts, text = stored_bytes(sparse, r"\.experts\."), plan(packed, "--device", "cpu")
    assert "It fits on this machine, with a context of 2,048 tokens." in text
    assert f"besides {size(experts)} of experts that can stay on disk" in text
    assert "on disk" not in plan(sparse, "--device", "cpu")
    assert json.loads(plan(packed, "--device", "cpu", "--json"))["fit"]["fits"]


@pytest.mark.parametrize(
    ("limit", "expected"), [(None, 2 << 20), ("max", 2 << 20), ("5000", 4000), ("10", 0)]
)
def test_swap_within_a_cgroups_limit(tmp_path, monkeypatch, limit, expected):
    monkeypatch.setattr(resources.sys, "platform", "linux")
    files = {"proc/meminfo": "SwapTotal: 4096 kB\nSwapFree: 2048 kB", "proc/self/cgroup": "0::/a"}
    if limit:
        files["sys/fs/cgroup/a/memory.swap.max"] = limit
        files["sys/fs/cgroup/a/memory.swap.current"] = "1000"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.free_swap(tmp_path) == expected
