"""Scattered pieces of a cache, moved to and from host memory bit for bit."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.ops import pages

Bytes = NDArray[np.uint8]
Indices = NDArray[np.int64]

_SAME_SIZE_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Region(NamedTuple):
    """`tensor[where]`, whose first dimension runs over the pieces."""

    tensor: Tensor
    where: tuple[Indices, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.where[0].shape + self.tensor.shape[len(self.where) :]

    @property
    def piece_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.tensor.itemsize

    def read(self) -> Bytes:
        taken = self._integers()[self.where]
        array = taken.cpu().numpy() if isinstance(taken, Tensor) else taken
        return np.ascontiguousarray(array).view(np.uint8).reshape(len(array), self.piece_bytes)

    def write(self, pieces: Bytes) -> None:
        target, given = self._integers(), pieces.view(f"i{self.tensor.itemsize}")
        on_host = isinstance(target, np.ndarray)
        source = given if on_host else torch.tensor(given, device=target.device)
        target[self.where] = source.reshape(self.shape)

    def populate(self) -> None:
        """Faults in the pages of the pieces, and of whatever lies between them."""
        if self.tensor.is_cpu:
            pages.populate(self.tensor[self.where[0].min() : self.where[0].max() + 1])

    def _integers(self) -> Any:
        """As NumPy on the host, which copies whole runs and wakes none of PyTorch's threads."""
        integers = self.tensor.view(_SAME_SIZE_INTEGERS[self.tensor.itemsize])
        return integers.numpy() if integers.is_cpu else integers


def whole_blocks(tensors: list[Tensor], blocks: Indices, size: int) -> list[Region]:
    """For tensors that have `size` consecutive rows for each block."""
    return [Region(tensor.unflatten(0, (-1, size)), (blocks,)) for tensor in tensors]


def read(regions: list[Region]) -> Bytes:
    """A row for each piece, with its bytes from every region end to end."""
    parts = [region.read() for region in regions]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def write(regions: list[Region], pieces: Bytes) -> None:
    ends = np.cumsum([region.piece_bytes for region in regions])
    if pieces.shape != (wanted := (regions[0].shape[0], int(ends[-1]))):
        raise ValueError(f"the cache takes bytes of shape {wanted}, not {pieces.shape}")
    for region, part in zip(regions, np.split(pieces, ends[:-1], axis=1)):
        region.write(part)
