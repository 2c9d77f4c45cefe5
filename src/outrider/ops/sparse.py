"""The further ops that experts, latent and sparse attention, and hyper-connections need.

Indices are float32 like all other activations, which is exact up to 16 million.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.base import NO_SHARDS, Backend, Matrix, Norm, Partial
from outrider.ops.shard import WHOLE, Shard

Stack = Any  # a backend's own form of several matrices of one shape

# Columns of an int8 row that share a scale. A latent is normed and its rotary key is not, and in
# the released models this puts the two in separate groups.
SCALE_GROUP = 64


class Rotation(NamedTuple):
    """RoPE on the dimensions from `offset` on. Interleaved pairs are neighbours."""

    table: Tensor
    offset: int
    interleaved: bool = True
    inverse: bool = False


class HeadPart(NamedTuple):
    """Some columns of each head of `x`, and what is done to them, in this order."""

    x: Tensor
    columns: slice = slice(None)
    norm: Norm | None = None
    bias: Tensor | None = None  # makes the norm a LayerNorm
    rotation: Rotation | None = None
    gains: Tensor | None = None  # by position


@dataclass(frozen=True)
class Routing:
    chosen: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    normalize: bool
    scale: float = 1.0
    # Experts come only from the best groups, ranked by the sum of their `ranked_by` best scores.
    groups: int = 1
    groups_kept: int = 1
    ranked_by: int = 2


class HyperMix(NamedTuple):
    """A row's mix is [gates into the block, gates on its update, stream to stream]. Each of those
    parts is multiplied by its own `scale`, and `base` is added."""

    mix: Tensor
    base: Tensor
    scale: Tensor
    epsilon: float


@dataclass
class Rows:
    """A cache of rows that all heads share.

    Paged: each block has a row for every `ratio` of its tokens. A ring: `ring` rows for each slot,
    by position, and from `fresh` on a row for each token of the step. A span reads its own rows
    from there, so it may be longer than the ring.
    """

    data: Tensor
    width: int
    ratio: int = 1
    ring: int = 0
    fresh: int = 0
    native: Any = None
    scales: Tensor | None = None  # of int8 data: [rows, groups]
    shard: Shard = WHOLE

    @property
    def tensors(self) -> list[Tensor]:
        return [self.data] if self.scales is None else [self.data, self.scales]

    def copy_ring(self, source: int, target: int) -> None:
        for tensor in self.tensors:
            rings = tensor[: self.fresh].unflatten(0, (-1, self.ring))
            rings[target] = rings[source]


class SparseBackend(Backend):
    @abstractmethod
    def stack(self, matrices: list[Matrix]) -> Stack: ...

    @abstractmethod
    def allocate_rows(
        self,
        count: int,
        dtype: torch.dtype,
        width: int,
        ratio: int,
        ring: int,
        fresh: int,
        shard: Shard = WHOLE,
    ) -> Rows: ...

    @abstractmethod
    def join_heads(self, batch: Batch, heads: int, *parts: HeadPart) -> Tensor:
        """Each head of the result is its parts side by side."""

    @abstractmethod
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        batch: Batch,
        bias: Tensor | None = None,
        table: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights. `bias` sways the choice but not the weights, and
        ties go to the lower expert. A `table` names the experts by token id instead."""

    @abstractmethod
    def routed_linear(
        self, x: Tensor, stack: Stack, choices: Tensor | None = None, limit: float = math.inf
    ) -> Tensor:
        """One product for each of a row's choices, or for every matrix, side by side.

        A row of `x` is one input for them all, or one for each. `limit` clamps SwiGLU's inputs.
        """

    @abstractmethod
    def combine(
        self, x: Tensor, count: int, weights: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """residual + the weighted sum of a row's `count` parts; with no weights, their mean."""

    @abstractmethod
    def store_rows(self, x: Tensor, cache: Rows, batch: Batch) -> None: ...

    @abstractmethod
    def keep_rows(self, cache: Rows, batch: Batch) -> None:
        """Moves a ring's fresh rows into it, once the step has read what they overwrite."""

    @abstractmethod
    def compress(
        self,
        states: Rows,
        position_bias: Tensor,
        norm: Norm | None,
        rotation: Rotation,
        entries: Rows,
        batch: Batch,
    ) -> None:
        """Writes an entry for each group of `entries.ratio` tokens that the step completes.

        A state is [values | logits], and an entry is a softmax-weighted sum over its group, channel
        by channel. If values are twice as wide as entries, the first half serves the next group.
        """

    @abstractmethod
    def select_top(
        self, queries: Tensor, weights: Tensor, keys: Rows, count: int, batch: Batch
    ) -> Tensor:
        """The entries with the highest sum over heads of weight * relu(query . key), ascending and
        padded with -1. Ties go to the earlier entry."""

    @abstractmethod
    def attend_rows(
        self,
        queries: Tensor,
        batch: Batch,
        scale: float,
        value_width: int,
        *,
        recent: Rows | None = None,
        window: int = 0,
        entries: Rows | None = None,
        selected: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """One softmax over the last `window` rows of a ring, the visible or selected entries, and
        each head's sink. A row is a key, and its first `value_width` columns are its value."""

    def attend_rows_shard(
        self,
        queries: Tensor,
        batch: Batch,
        scale: float,
        value_width: int,
        recent: Rows | None,
        window: int,
        entries: Rows | None,
        selected: Tensor | None,
        sinks: Tensor | None,
    ) -> Partial:
        """`attend_rows`, over only the entries that their shard holds."""
        raise ValueError(NO_SHARDS)

    @abstractmethod
    def hyper_gates(self, mix: HyperMix, streams: int) -> Tensor:
        """The weights with which the streams enter a block."""

    @abstractmethod
    def hyper_merge(
        self, streams: Tensor, update: Tensor, mix: HyperMix, iterations: int
    ) -> Tensor:
        """The streams, mixed by a Sinkhorn-normalised matrix, plus the gated update."""
