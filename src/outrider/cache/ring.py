"""A fixed number of recent rows for each slot."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.cache.kinds import Cache, CacheFormat, Footprint
from outrider.core.batch import Batch, Capacity, Turn
from outrider.ops import regions
from outrider.ops.interface import Ops
from outrider.ops.regions import Bytes, Region


class Ring(Cache):
    """A row for each of a request's last `live` tokens. The slack keeps a rejected draft from
    overwriting a row that is still needed, so rolling back copies nothing."""

    group = "state"

    def __init__(self, width: int, live: int, dtype: torch.dtype | None = None) -> None:
        self.width, self.live, self.dtype = width, live, dtype

    def footprint(self, form: CacheFormat) -> Footprint:
        rows = self.live + form.ring_slack
        return Footprint(per_slot=rows * form.row_bytes(self.width, self.dtype))

    def allocate(self, ops: Ops, capacity: Capacity, form: CacheFormat) -> None:
        ring = self.live + form.ring_slack
        fresh = (capacity.slots + capacity.snapshots) * ring
        self.storage = ops.allocate_rows(
            fresh + capacity.tokens, self.width, self.dtype or form.dtype, ring=ring, fresh=fresh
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
