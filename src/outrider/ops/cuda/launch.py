"""Starts a kernel wherever its first argument lives."""

from typing import Any

import torch

from outrider.ops.cuda import interpreter


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if 0 in grid:
        return
    device = arguments[0].device
    if device.type == "cuda":
        with torch.cuda.device(device):  # Triton launches on the thread's current device
            kernel[grid](*arguments, **constants)
    else:
        interpreter.run(kernel, grid, *arguments, **constants)
