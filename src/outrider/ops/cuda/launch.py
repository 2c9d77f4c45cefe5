"""Starts a kernel wherever its first argument lives."""

import math
from collections.abc import Callable
from typing import Any

import torch

from outrider.ops.cuda import interpreter

Keywords = dict[str, Any]

# By the type of device, for those whose compiler takes other options than NVIDIA's.
TRANSLATIONS: dict[str, Callable[[Keywords], Keywords]] = {}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if 0 in grid:
        return
    device = arguments[0].device
    if device.type == "cpu":
        interpreter.run(kernel, grid, *arguments, **constants)
        return
    if translate := TRANSLATIONS.get(device.type):
        constants = translate(constants)
    with getattr(torch, device.type).device(device):  # Triton uses the thread's current device
        kernel[grid](*arguments, **constants)


def launch_in_parts(
    most: int | None, axis: int, kernel: Any, grid: tuple[int, ...], *arguments: Any, **keys: Any
) -> None:
    """Cuts `axis` so that a launch has at most `most` programs, or else one place on that axis.
    The kernel's `skipped` is how many places the earlier launches took, or None with no limit."""
    if most is None or 0 in grid:
        launch(kernel, grid, *arguments, skipped=None, **keys)
        return
    each = max(1, most * grid[axis] // math.prod(grid))
    for skipped in range(0, grid[axis], each):
        part = (*grid[:axis], min(each, grid[axis] - skipped), *grid[axis + 1 :])
        launch(kernel, part, *arguments, skipped=skipped, **keys)
