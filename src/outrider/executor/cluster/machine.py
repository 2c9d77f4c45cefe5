"""What a machine has to offer."""

import gc
import timeit

import msgspec
import torch

from outrider import resources
from outrider.config.nodes import housemates, stages_on
from outrider.config.options import EngineOptions
from outrider.executor.partition import StageBudget, share_threads
from outrider.ops import create_backend, rank_devices
from outrider.ops.cpu.instruction_sets import instruction_set
from outrider.ops.threads import torch_on_one_thread

PROBE_SHAPE, PROBE_ROWS, PROBE_RUNS = (16384, 4096), 4, 40  # too big for most processors' caches


class Memory(msgspec.Struct):
    """Of one device, for all the ranks on it."""

    free: int  # that the engine may fill
    swap: int = 0
    cache_bytes: int | None = None  # its node's kv_cache_memory_bytes


class Placement(msgspec.Struct):
    """Where one stage can run: a device and some threads for each of its ranks."""

    devices: list[str]
    threads: list[int]
    arithmetic: str  # names the kernels; other kernels round differently
    memory: list[Memory] = []  # of each rank's device
    budget: StageBudget | None = None  # not measured if nothing depends on it
    processor: str = ""  # its model
    seats: list[tuple[int, int]] = []  # see `RankSpec`
    host_memory: Memory | None = None


def find_placements(options: EngineOptions) -> list[Placement]:
    """For each of this node's stages."""
    mates, own = housemates(options), stages_on(options, options.node_rank or 0)
    stages = range(stages_on(options, mates[0]).start, stages_on(options, mates[-1]).stop)
    devices, size = rank_devices(options, stages), options.ranks_per_stage
    threads = share_threads(options.num_threads or resources.usable_cores(), len(stages) * size)
    placements = [
        Placement(ranks, threads[index * size :][:size], _arithmetic(options.backend, ranks[0]))
        for index, ranks in enumerate(devices)
    ]
    for index, placement in enumerate(placements):
        placement.seats = [(index * size + rank, len(threads)) for rank in range(size)]
        placement.host_memory = _memory("cpu", options, True)
    placements = placements[own.start - stages.start :][: len(own)]
    is_uniform = options.num_nodes == 1 and len({each.arithmetic for each in placements}) == 1
    is_measured = not (is_uniform or options.pipeline_layer_partition)
    if is_measured:
        everyone = [device for ranks in devices for device in ranks]
        places = {(each.devices[0], each.threads[0]) for each in placements}
        speeds = {place: _speed(options.backend, *place) for place in places}
        for placement in placements:
            free = min(_free_memory(each) // everyone.count(each) for each in placement.devices)
            speed = speeds[placement.devices[0], placement.threads[0]]
            placement.processor = resources.processor() if placement.devices[0] == "cpu" else ""
            placement.budget = StageBudget(speed, free, placement.devices[0] != "cpu")
    for placement in placements:
        placement.memory = [
            _memory(each, options, is_measured or each == devices[0][0])
            for each in placement.devices
        ]
    return placements


def _arithmetic(backend: str, device: str) -> str:
    kind = device.partition(":")[0]
    if kind != "cpu":
        return f"{torch.get_device_module(kind).get_device_name(device)} ({backend})"
    if backend not in ("auto", "cpu"):
        return f"cpu ({backend})"
    return "cpu (portable)" if instruction_set() == "portable" else "cpu"


def _speed(backend: str, device: str, threads: int) -> float:
    """Weights a second, in the kind of product that checks a few drafts."""
    with torch_on_one_thread():
        ops = create_backend(backend, device, threads)
        strip = ops.quantize(torch.ones(1, PROBE_SHAPE[1]), 8)
        outputs = PROBE_SHAPE[0] * (1 if device == "cpu" else 8)  # to outlast a kernel's launch
        matrix = ops.pack(strip[torch.zeros(outputs, dtype=torch.int64)])
        x = torch.ones(PROBE_ROWS, PROBE_SHAPE[1], device=ops.device)
        times = timeit.repeat(
            lambda: ops.linear(x, matrix)[0, 0].item(), number=1, repeat=PROBE_RUNS
        )
    return outputs * PROBE_SHAPE[1] / min(times)  # whatever else runs can only add time


def _memory(device: str, options: EngineOptions, is_open: bool) -> Memory:
    """Asking a card what is free opens it, which would keep hundreds of megabytes from the rank
    that runs there. So a card that this process has no other use for is taken to be empty."""
    cache_bytes = options.kv_cache_memory_bytes
    if device == "cpu":
        return Memory(resources.free_memory(), resources.free_swap(), cache_bytes)
    total = torch.get_device_module(device).get_device_properties(device).total_memory
    kept = 0 if cache_bytes else int(total * (1 - options.gpu_memory_utilization))
    return Memory(max(0, (_free_memory(device) if is_open else total) - kept), 0, cache_bytes)


def _free_memory(device: str) -> int:
    if device == "cpu":
        return resources.free_memory()
    runtime = torch.get_device_module(device)
    gc.collect()  # a closed engine's tensors may still be held by reference cycles
    runtime.empty_cache()
    return runtime.mem_get_info(device)[0]
