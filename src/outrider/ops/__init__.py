"""The ops that models are written against, and their implementations."""

import functools
import importlib
import importlib.util
import logging
from collections import Counter

import torch

from outrider.config.options import EngineOptions
from outrider.ops.interface import Ops

logger = logging.getLogger(__name__)

OLDEST_CAPABILITY = 8  # Ampere's; older cards have no bfloat16 products

# The kinds of device that each backend runs on. On a CPU, Triton's kernels are interpreted.
RUNS_ON = {"cpu": ("cpu",), "cuda": ("cuda", "cpu"), "npu": ("npu", "cpu")}


def rank_devices(options: EngineOptions, stages: range) -> list[list[str]]:
    """The torch device of each rank of these stages, all of which run on this machine.

    Ranks that name no index take their kind's cards in turn; "cuda:2" means 2, 3 and so on.
    """
    names, ranks = options.device, options.ranks_per_stage
    turns: Counter[str] = Counter()
    devices = []
    every_rank = len(stages) * ranks
    for stage in stages:
        name = names if isinstance(names, str) else names[stage]
        name = _best_kind(options.backend, every_rank) if name == "auto" else name
        kind, _, index = name.partition(":")
        if kind not in RUNS_ON.get(options.backend, (kind,)):
            raise ValueError(
                f"backend {options.backend!r} cannot run on device {kind!r}; use backend 'auto'"
            )
        _require_compiler(_backend_for(options.backend, kind), kind)
        if kind == "cpu":
            devices.append([kind] * ranks)
            continue
        count = _count_cards(kind)
        last = int(index) + ranks - 1 if index else 0
        if last >= count:
            missing = f"{kind}:{last}" if index else kind
            raise ValueError(
                f"device: there is no {missing!r}, as PyTorch sees {count} {kind} devices; "
                "name one that it sees, or 'cpu'"
            )
        if ranks > count:
            raise ValueError(
                f"a stage of {ranks} ranks needs as many {kind} devices, but PyTorch sees {count}; "
                "lower the tensor and context sizes, or use device 'cpu'"
            )
        first = int(index or turns[kind])
        devices.append([f"{kind}:{(first + rank) % count}" for rank in range(ranks)])
        turns[kind] += ranks
    return devices


def create_backend(name: str, device: str, threads: int, seat: tuple[int, int] = (0, 1)) -> Ops:
    """`seat` is the rank's number among those of its machine, and how many they are."""
    kind = device.partition(":")[0]
    if kind == "npu":
        _count_cards(kind)  # a stage's own process has yet to load the plugin
        torch.get_device_module(kind).set_device(device)
    match _backend_for(name, kind):
        case "cpu":
            from outrider.ops.cpu.backend import CpuOps

            return CpuOps(threads, seat)
        case "cuda":
            from outrider.ops.cuda.backend import CudaOps

            return CudaOps(torch.device(device))
        case "npu":
            from outrider.ops.npu.backend import NpuOps

            return NpuOps(torch.device(device))
        case _:
            from outrider.ops.reference.backend import ReferenceOps

            return ReferenceOps(torch.device(device), threads)


def _best_kind(backend: str, ranks: int) -> str:
    """What device "auto" means. Never Triton's interpreter, which is too slow to get by chance."""
    if backend in ("cuda", "npu"):
        return backend
    if backend == "cpu" or not torch.cuda.is_available():
        return "cpu"
    if backend == "auto":
        for index in range(min(ranks, torch.cuda.device_count())):
            card = torch.cuda.get_device_properties(index)
            if card.major < OLDEST_CAPABILITY:
                _pass_over(f"cuda:{index} ({card.name})", f"{card.major}.{card.minor}")
                return "cpu"
    return "cuda"


@functools.cache  # so that it is said once, however often devices are chosen
def _pass_over(card: str, capability: str) -> None:
    logger.warning(
        "Using the CPU, as %s has compute capability %s and the GPU kernels need %d.0; "
        "to use a newer card, name it in device",
        card,
        capability,
        OLDEST_CAPABILITY,
    )


def _backend_for(name: str, kind: str) -> str:
    return kind if name == "auto" else name


def _require_compiler(backend: str, kind: str) -> None:
    if backend == kind == "npu":
        _count_cards(kind)  # torch_npu is the first thing to install
        remedy = "pip install 'outrider[npu]', use backend 'reference'"
        for package in ("triton", "triton.backends.ascend"):  # finding the second imports the first
            _require(package, "backend 'npu'", remedy)
    elif backend in ("cuda", "npu"):
        _require("triton", f"backend {backend!r}", "pip install 'outrider[cuda]'")


def _count_cards(kind: str) -> int:
    if kind == "npu":
        _require("torch_npu", "device 'npu'", "install the build that matches PyTorch and CANN")
        importlib.import_module("torch_npu")  # registers the device with PyTorch
    return torch.get_device_module(kind).device_count()


def _require(package: str, needed_by: str, remedy: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ValueError(f"{needed_by} needs {package}: {remedy}, or use device 'cpu'")
