"""Where a token's rows are in a cache, and what the cache keeps of a float32 row."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from outrider.core.batch import Batch
from outrider.ops.types import SCALE_DTYPE, SCALE_GROUP, RowStorage, Softmax


@dataclass
class Token:
    batch: Batch
    row: int
    position: int
    slot: int
    span: range  # of rows

    def find(self, cache: RowStorage, start: int, stop: int) -> Tensor:
        """Where the request's rows are in a whole cache: positions in a ring, or paged entries."""
        indices = torch.arange(max(0, start), stop).to(cache.data.device)
        size = self.batch.block_size
        if cache.ring:
            rows = self.row - (self.position - indices)
            in_ring = self.slot * cache.ring + indices % cache.ring
            return torch.where(rows >= self.span.start, cache.fresh + rows, in_ring)
        completed_by = (indices + 1) * cache.ratio - 1
        blocks = self.batch.block_tables[self.slot, completed_by // size]
        return blocks * -(-size // cache.ratio) + completed_by % size // cache.ratio

    def last(self, cache: RowStorage, count: int | None = None) -> Tensor:
        """The newest `count` rows that it can see, or all of them."""
        visible = (self.position + 1) // cache.ratio
        return self.find(cache, visible - (count or visible), visible)

    def window(self, ring: RowStorage, softmax: Softmax) -> Tensor:
        assert softmax.window
        origin = self.position - (self.row - self.span[0]) * softmax.anchored
        last = self.position + (self.span[-1] - self.row) * softmax.whole_span
        return self.find(ring, origin + 1 - softmax.window, last + 1)


def read_rows(cache: RowStorage, rows: Tensor) -> Tensor:
    """Reads those of `rows` that the cache's shard holds."""
    return widened(cache.tensors, cache.shard.places(rows), SCALE_GROUP)


def write_rows(cache: RowStorage, rows: Tensor, x: Tensor) -> None:
    round_into(cache.tensors, cache.shard.places(rows), x[cache.shard.holds(rows)], SCALE_GROUP)


def each_token(batch: Batch) -> Iterator[Token]:
    positions = batch.positions.tolist()
    for slot, ends in zip(batch.slots.tolist(), pairwise(batch.span_starts.tolist())):
        yield from (Token(batch, row, positions[row], slot, range(*ends)) for row in range(*ends))


def round_into(tensors: list[Tensor], places: Tensor, x: Tensor, group: int) -> None:
    """`tensors` are the floats, or int8 codes and a scale for each `group` of columns."""
    data = tensors[0]
    if data.dtype.is_floating_point:
        limit = torch.finfo(data.dtype).max  # one outlier must not put an infinity in a cache
        data[places] = x.clamp(-limit, limit).to(data.dtype)
        return
    groups = functional.pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1) / 127).to(SCALE_DTYPE)
    divisors = _by_column(scales.where(scales > 0, 1), group, x.shape[-1])
    data[places] = (x / divisors).round().clamp(-127, 127).to(torch.int8)
    tensors[1][places] = scales


def widened(tensors: list[Tensor], places: Tensor, group: int) -> Tensor:
    data, *scales = (tensor[places] for tensor in tensors)
    return data * _by_column(scales[0], group, data.shape[-1]) if scales else data.float()


def _by_column(scales: Tensor, group: int, width: int) -> Tensor:
    return scales.float().repeat_interleave(group, dim=-1)[..., :width]
