"""A forward pass as ACL graphs."""

import importlib
from types import ModuleType
from typing import Any

import torch

from outrider.ops.cuda.graphs import Recorder


class NpuRecorder(Recorder):
    # Each graph holds one of the card's streams, of which there are about 2,000, and HCCL and
    # drafters need some too.
    most_graphs = 1500

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._filler = torch.zeros(1, device=device)

    @property
    def _runtime(self) -> Any:
        return torch.get_device_module("npu")

    @property
    def _native(self) -> ModuleType:
        return importlib.import_module("torch_npu")._C

    def _new_graph(self) -> Any:
        return self._runtime.NPUGraph()

    def _begin(self) -> None:
        super()._begin()
        self._filler.zero_()  # a pass may begin with a host op, and ACL may refuse an empty graph
