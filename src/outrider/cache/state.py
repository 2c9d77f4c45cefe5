"""The state of a recurrence, which sums up all that a request has seen."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from outrider.cache.kinds import Cache, CacheFormat, Footprint
from outrider.core.batch import Capacity
from outrider.ops import regions
from outrider.ops.interface import Ops
from outrider.ops.regions import Bytes, Region


class State(Cache):
    """One float32 copy for each slot. It takes in only settled tokens, so it is never rolled back:
    accepted drafts reach it a step later, replayed from a `History` of its inputs."""

    group = "state"

    def __init__(self, heads: int, key_size: int, value_size: int) -> None:
        self._shape = (heads, key_size, value_size)
        self.traffic = 2 * math.prod(self._shape) * torch.float32.itemsize

    def footprint(self, form: CacheFormat) -> Footprint:
        return Footprint(per_slot=self.place_bytes(form))

    def allocate(self, ops: Ops, capacity: Capacity, form: CacheFormat) -> None:
        self.storage = ops.allocate_states(capacity.slots + capacity.snapshots, *self._shape)

    def copy_slot(self, source: int, target: int) -> None:
        self.storage[target] = self.storage[source]

    def place_bytes(self, form: CacheFormat) -> int:
        heads, key_size, value_size = self._shape
        return heads * key_size * form.row_bytes(value_size, torch.float32)

    def read(self, places: Sequence[int], position: int) -> Bytes:
        return regions.read(self._locate(places))

    def write(self, places: Sequence[int], position: int, contents: Bytes) -> None:
        regions.write(self._locate(places), contents)

    def _locate(self, places: Sequence[int]) -> list[Region]:
        return [Region(self.storage, (np.array(places, np.int64),))]
