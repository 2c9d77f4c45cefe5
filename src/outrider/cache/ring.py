"""A fixed number of recent rows for each slot."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.cache.kinds import Cache, CacheFormat, Footprint
from outrider.core.batch import Batch, Capacity, Turn
from outrider.ops import regions
from outrider.ops.interface import Ops
from outrider.ops.regions import Bytes, Region
from outrider.ops.threads import torch_on_one_thread
from outrider.ops.types import Convolution


class Ring(Cache):
    """A row for each of a request's last `live` tokens. The slack keeps a rejected draft from
    overwriting a row that is still needed, so rolling back copies nothing."""

    group = "state"

    def __init__(self, width: int, live: int, dtype: torch.dtype | None = None) -> None:
        self.width, self.live, self.dtype = width, live, dtype

    def footprint(self, form: CacheFormat) -> Footprint:
        rows = self.live + form.ring_slack
        return Footprint(per_slot=rows * form.row_bytes(self.width, self.dtype))

    def scratch_bytes(self, form: CacheFormat) -> int:
        return form.row_bytes(self.width, self.dtype)

    def allocate(self, ops: Ops, capacity: Capacity, form: CacheFormat) -> None:
        ring = self.live + form.ring_slack
        fresh = (capacity.slots + capacity.snapshots) * ring
        count = fresh + (capacity.tokens if self.scratch_bytes(form) else 0)
        self.storage = ops.allocate_rows(
            count, self.width, self.dtype or form.dtype, ring=ring, fresh=fresh
        )

    def feed(self, ops: Ops, x: Tensor, batch: Batch) -> Iterator[Turn]:
        """Writes a step's rows. Ops can read each turn's, and those before, while it is yielded."""
        for turn in batch.turns(x):
            ops.store_rows(turn.rows, self.storage, turn.batch)
            yield turn
            ops.keep_rows(self.storage, turn.batch)

    def copy_slot(self, source: int, target: int) -> None:
        for tensor in self.storage.tensors:
            rings = tensor[: self.storage.fresh].unflatten(0, (-1, self.storage.ring))
            rings[target] = rings[source]

    def place_bytes(self, form: CacheFormat) -> int:
        return self.live * form.row_bytes(self.width, self.dtype)

    def read(self, places: Sequence[int], position: int) -> Bytes:
        """Oldest row first, whatever the slack, after zeros where there are too few."""
        rows = regions.read(self._locate(places, position))
        return np.pad(rows, ((self.live - len(rows), 0), (0, 0))).reshape(1, -1)

    def write(self, places: Sequence[int], position: int, contents: Bytes) -> None:
        rows = contents.reshape(self.live, -1)[max(0, self.live - position) :]
        regions.write(self._locate(places, position), rows)

    def _locate(self, places: Sequence[int], position: int) -> list[Region]:
        [slot], ring = places, self.storage.ring
        rows = slot * ring + np.arange(max(0, position - self.live), position) % ring
        return [Region(tensor, (rows,)) for tensor in self.storage.tensors]


class History(Ring):
    """An op's earlier inputs, unrounded. The op reads a step's own rows where they are."""

    def __init__(self, width: int, live: int) -> None:
        super().__init__(width, max(1, live), torch.float32)

    def scratch_bytes(self, form: CacheFormat) -> int:
        return 0

    def run(
        self, ops: Ops, x: Tensor, batch: Batch, op: Callable[[Tensor, Batch], Tensor]
    ) -> Tensor:
        """Prefill-context ranks each run it on the whole step, and return their own rows."""
        results = []
        for part, rows, own in batch.turns(x):
            y = op(rows, part)
            ops.keep_rows(self.storage, part, rows)
            results += [y] if own else []
        with torch_on_one_thread():
            return torch.cat(results) if len(results) > 1 else results[0]

    def convolve(self, ops: Ops, x: Tensor, convolution: Convolution, batch: Batch) -> Tensor:
        return self.run(
            ops, x, batch, lambda rows, part: ops.convolve(rows, self.storage, convolution, part)
        )
