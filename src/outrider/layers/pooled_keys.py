"""An indexer's keys, when each stands for several tokens."""

import torch
from torch import Tensor

from outrider.cache.paged import PagedRows
from outrider.cache.ring import Ring
from outrider.core.batch import Batch
from outrider.layers.scope import Scope
from outrider.ops.interface import Ops
from outrider.ops.types import Norm, Rotation


class PooledKeys:
    """Every rank has them all, and so selects the same tokens."""

    def __init__(self, scope: Scope, size: int, ratio: int) -> None:
        self._states = scope.cache(Ring(2 * size, ratio, torch.float32))
        self._keys, self._ratio = scope.cache(PagedRows(size, ratio)), ratio

    def store(
        self,
        ops: Ops,
        states: Tensor,
        batch: Batch,
        position_bias: Tensor,
        norm: Norm | None = None,
        rotation: Rotation | None = None,
    ) -> None:
        """The arguments are those of `Ops.compress`."""
        ring, keys = self._states.storage, self._keys.storage
        for turn in self._states.feed(ops, states, batch):
            ops.compress(ring, position_bias, norm, rotation, keys, turn.batch)

    def select(
        self, ops: Ops, queries: Tensor, weights: Tensor | None, count: int, batch: Batch
    ) -> Tensor:
        """`count` tokens, in whole groups, and those of the group that is not yet complete."""
        groups = ops.select_top(queries, weights, self._keys.storage, count // self._ratio, batch)
        return ops.ungroup(groups, self._ratio, batch)
