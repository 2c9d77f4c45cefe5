"""A forward pass recorded once on full-size buffers, and replayed for any smaller batch."""

import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.ops.cpu import _native
from outrider.ops.pages import untouched_zeros

# One int32 from which an op reads its number of rows each time it runs.
Counter = NDArray[np.int32]


class Recording:
    """Native programs with host ops between them. Most passes are one program."""

    def __init__(self, executor: _native.Executor, full: Batch) -> None:
        self.program = _native.Program()
        self._earlier: list[tuple[_native.Program, Callable[[], None]]] = []
        self._buffers: dict[int, Tensor] = {}
        self.outputs: Intermediates = {}
        self._executor = executor
        self._counts = np.zeros(3, np.int32)
        tokens, spans, outputs = np.split(self._counts, 3)
        per_token = (full.tokens, *full.received.values())
        self._counters = {tensor.data_ptr(): tokens for tensor in per_token}
        self._counters |= {full.slots.data_ptr(): spans, full.output_rows.data_ptr(): outputs}
        self._spare: dict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def rows_of(self, x: Tensor) -> Counter:
        return self._counters[x.data_ptr()]

    def allocate(self, like: Tensor, width: int) -> Tensor:
        """A buffer with as many rows as `like` has, now and in every replay.

        Ops replay in the order they were recorded, so once the model's code has dropped a tensor,
        later ops can have its memory. All layers end up sharing a few buffers, warm in the cache.
        """
        spare = self._spare[len(like), width]
        memory = spare.pop() if spare else untouched_zeros(len(like), width, dtype=torch.float32)
        lease = memory.numpy()
        weakref.finalize(lease, spare.append, memory)
        self._counters[memory.data_ptr()] = self.rows_of(like)
        self._buffers[memory.data_ptr()] = memory
        return torch.from_numpy(lease)

    def pause_for(self, op: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
        # Holding a tensor from `allocate` would keep its buffer from ever being reused, so this
        # holds the buffer beneath it.
        held = [(self._buffers.get(x.data_ptr(), x), self.rows_of(x)) for x in tensors]
        self._earlier.append((self.program, lambda: op(*(x[: rows.item()] for x, rows in held))))
        self.program = _native.Program()

    def __call__(self, batch: Batch) -> Intermediates:
        self._counts[:] = batch.tokens.shape[0], batch.slots.shape[0], batch.output_rows.shape[0]
        for program, host_op in self._earlier:
            self._executor.run(program)
            host_op()
        self._executor.run(self.program)
        return {name: rows[: self.rows_of(rows).item()] for name, rows in self.outputs.items()}
