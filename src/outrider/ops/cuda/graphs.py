"""A forward pass as one CUDA graph for each padded size."""

import functools
import gc
import math
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.ops.cuda.padding import Size, ladder, pad
from outrider.ops.interface import Forward

Replay = Callable[[], None]


class Graphs:
    """Steps that are too long for the ladder run op by op.

    Results are copied out of the graphs, so these keep no memory between replays and can all share
    one pool. With no GPU there is nothing to record, and a replay runs the padded step afresh.
    """

    def __init__(self, forward: Forward, full: Batch, recorder: "Recorder | None") -> None:
        self._forward = forward
        self._full = full
        self._sizes = ladder(Size.of(full))
        top = self._sizes[-1]
        pad(full, Size(0, 0, 0), top)  # so the passes below write to no cache
        # With one token and no outputs, only the results that are per token have a row.
        probe = forward(full.cut(1, 1, 0))
        self._per_token = {name for name, rows in probe.items() if len(rows)}
        self._results = {
            name: rows.new_empty(self._rows(name, top), rows.shape[1])
            for name, rows in probe.items()
        }
        self._replays: dict[Size, Replay] = {}
        if recorder:
            gc.collect()  # freeing a closed engine's graph in mid-capture would break the capture
        # The smaller ones reuse the largest one's memory. If graphs are scarce, the smallest get
        # them, as they gain the most. The others are padded all the same, as other ranks may be.
        for remaining, size in reversed(list(enumerate(self._sizes, 1))):
            step = functools.partial(_run_into, self._results, forward, full.cut(*size))
            if recorder and (size == top or recorder.has_room_for(remaining)):
                self._replays[size] = recorder.record(step)
            else:
                self._replays[size] = step

    def __call__(self, batch: Batch) -> Intermediates:
        real = Size.of(batch)
        padded = next((size for size in self._sizes if size.holds(real)), None)
        if padded is None:
            return self._forward(batch)
        pad(self._full, real, padded)
        self._replays[padded]()
        return {name: rows[: self._rows(name, real)] for name, rows in self._results.items()}

    def _rows(self, name: str, size: Size) -> int:
        return size.tokens if name in self._per_token else size.outputs


class Recorder:
    """Records all of one backend's graphs, which never run at the same time.

    A host op ends one graph, and the next begins after it. Most passes are one graph.
    """

    most_graphs = math.inf

    def __init__(self, device: torch.device) -> None:
        self._stream = self._runtime.Stream(device)
        self._pool = self._runtime.graph_pool_handle()
        self._graphs: list[Any] = []  # a pool dies with its last graph
        self._segments: list[Replay] = []
        self.is_capturing = False

    @property
    def _runtime(self) -> Any:
        return torch.cuda

    @property
    def _native(self) -> ModuleType:
        return torch._C

    def _new_graph(self) -> Any:
        return torch.cuda.CUDAGraph()

    def has_room_for(self, passes: int) -> bool:
        """Of the kind that it recorded last. Those of one graph are too few to count."""
        each = (len(self._segments) + 1) // 2
        return each == 1 or len(self._graphs) + passes * each <= self.most_graphs

    def record(self, step: Replay) -> Replay:
        device = self._stream.device
        segments = self._segments = []
        self._runtime.synchronize(device)
        with self._runtime.device(device), self._runtime.stream(self._stream):
            step()  # compiles kernels and sets up cuBLAS, which a capture cannot
            self._begin()
            try:
                step()
            finally:
                self._end()
        self._runtime.synchronize(device)
        return functools.partial(_run_all, segments)

    def pause_for(self, op: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
        self._end()
        borrowed = [_borrow(each, self._native) for each in tensors]
        self._segments.append(functools.partial(op, *borrowed))
        self._begin()

    def _begin(self) -> None:
        self._graphs.append(self._new_graph())
        self._graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")
        self.is_capturing = True

    def _end(self) -> None:
        self.is_capturing = False
        with warnings.catch_warnings():  # a pass may begin with a host op
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graphs[-1].capture_end()
        self._segments.append(self._graphs[-1].replay)


def _borrow(x: Tensor, native: ModuleType) -> Tensor:
    """A view of `x` that does not own its memory, so later ops may reuse it once the model's code
    has dropped `x`. Owning it would pin a buffer for every host op in every graph."""
    owned = x.untyped_storage()
    memory = native._construct_storage_from_data_pointer(owned.data_ptr(), x.device, len(owned))
    return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())


def _run_all(segments: list[Replay]) -> None:
    for segment in segments:
        segment()


def _run_into(results: Intermediates, forward: Forward, batch: Batch) -> None:
    for name, rows in forward(batch).items():
        results[name][: len(rows)].copy_(rows)
