"""Reads a GGUF tensor as other checkpoints arrange it."""

import torch
from torch import Tensor

from outrider.loading.gguf.blocks import block_size, is_block_type, nearest_layout, read_blocks
from outrider.loading.index import StoredTensor
from outrider.loading.quantized import Load, cut
from outrider.loading.views import Shape
from outrider.quant.layouts import Layout
from outrider.quant.stored import Stored, columns_of, dense


class GgufTensor:
    """Blocks are loaded as rows of bytes."""

    def __init__(self, stored: StoredTensor) -> None:
        self._stored, self._dtype = stored, str(stored.dtype)
        self.layout = nearest_layout(self._dtype)

    def read(self, load: Load, *ranges: range) -> Stored:
        data = load(self._stored)
        if len(ranges) == 1:
            return cut(dense(read_blocks(data, self._dtype))[0], *ranges)
        (rows, columns), (weights, size) = ranges, block_size(self._dtype)
        first, stop = columns.start // weights, -(-columns.stop // weights)
        found = read_blocks(cut(data, rows, range(first * size, stop * size)), self._dtype)
        within = range(columns.start - first * weights, columns.stop - first * weights)
        return columns_of(found, within)


class SplitExpansion:
    """A latent's expansion. GGUF keeps each head's key part, transposed, apart from its values."""

    layout: Layout | None = None

    def __init__(self, keys: StoredTensor, values: StoredTensor, shape: Shape) -> None:
        self._keys, self._values = keys, values
        ranks_fit = len(keys.shape) == len(values.shape) == 3
        if not (
            ranks_fit
            and keys.shape[:2] == values.shape[::2]
            and (keys.shape[0] * (keys.shape[2] + values.shape[1]), keys.shape[1]) == shape
        ):
            raise ValueError(f"{keys.key} and {values.key} do not make a matrix of {list(shape)}")

    def read(self, load: Load, *ranges: range) -> Tensor:
        keys, values = (self._floats(load, each) for each in (self._keys, self._values))
        return cut(torch.cat([keys.mT, values], dim=1).flatten(0, 1), *ranges)

    @staticmethod
    def _floats(load: Load, stored: StoredTensor) -> Tensor:
        data, dtype = load(stored), str(stored.dtype)
        return (dense(read_blocks(data, dtype)) if is_block_type(dtype) else data).view(
            stored.shape
        )
