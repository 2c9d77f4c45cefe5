"""The ops that models are written against, and their implementations."""

import torch

from outrider.backends.base import Backend
from outrider.options import EngineOptions


def stage_devices(options: EngineOptions) -> list[str]:
    """Each stage's torch device. Stages take the GPUs in turn."""
    if options.device != "cuda":
        return ["cpu"] * options.num_stages
    if options.backend == "cpu":
        raise ValueError("backend 'cpu' cannot run on device 'cuda'; use backend 'auto'")
    if not torch.cuda.is_available():
        raise ValueError("device: PyTorch sees no CUDA device; use device 'cpu'")
    return [f"cuda:{stage % torch.cuda.device_count()}" for stage in range(options.num_stages)]


def create_backend(name: str, device: str, threads: int) -> Backend:
    if name == "reference" or device != "cpu":
        from outrider.backends.reference.backend import ReferenceBackend

        return ReferenceBackend(torch.device(device), threads)
    from outrider.backends.cpu.backend import CpuBackend

    return CpuBackend(threads)
