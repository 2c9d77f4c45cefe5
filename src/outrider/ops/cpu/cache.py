"""Keys and values in tiles of 16 KV slots, as `KVStorage` in csrc/ops.h lays them out."""

import numpy as np
import torch

from outrider.ops.cpu import _native
from outrider.ops.cpu.packing import TILE, kernel_name
from outrider.ops.pages import untouched_zeros
from outrider.ops.regions import Indices, Region
from outrider.ops.types import SCALE_DTYPE, KVStorage


class CpuKV(KVStorage):
    def __init__(self, kv_slots: int, heads: int, head_size: int, dtype: torch.dtype) -> None:
        self.heads, self.head_size = heads, head_size
        self._width = head_size + -head_size % TILE
        tile = 2 * TILE * (self._width + (SCALE_DTYPE.itemsize if dtype == torch.int8 else 0))
        self._tiles = untouched_zeros(-(-kv_slots // TILE), heads, tile, dtype=dtype, huge=True)
        as_bytes = self._tiles.view(torch.uint8).numpy()
        self.native = _native.KVStorage(as_bytes, kernel_name(dtype), head_size)

    def locate_blocks(self, blocks: Indices, size: int) -> list[Region]:
        if size % TILE == 0:
            return [Region(self._tiles.unflatten(0, (-1, size // TILE)), (blocks,))]
        # Blocks share tiles, so each KV slot is picked out of its own.
        half = TILE * self._width
        keys, values, scales = self._tiles.tensor_split([half, 2 * half], dim=2)
        by_kv_slot = [
            keys.unflatten(2, (-1, TILE)).movedim(3, 1),
            values.unflatten(2, (TILE, -1)).movedim(2, 1),
        ]
        if scales.numel():
            by_kv_slot.append(scales.view(SCALE_DTYPE).unflatten(2, (2, TILE)).movedim(3, 1))
        index = np.divmod(blocks[:, None] * size + np.arange(size), TILE)
        return [Region(part, index) for part in by_kv_slot]
