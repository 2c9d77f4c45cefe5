"""Times work on a device, without making the host wait for it."""

import time
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []
        self.lap()

    def lap(self) -> None:
        if self._device.type == "cpu":
            self._marks.append(time.perf_counter())
            return
        runtime = torch.get_device_module(self._device)
        self._marks.append(runtime.Event(enable_timing=True))
        self._marks[-1].record(runtime.current_stream(self._device))

    def read(self) -> list[float]:
        """Each lap's seconds."""
        if self._device.type == "cpu":
            return [end - start for start, end in pairwise(self._marks)]
        self._marks[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]
