"""The values that ops take and give, besides tensors."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.ops.shard import WHOLE, Shard

# How to sample one row. `key` selects its noise; a `top_k` of 0 keeps every token.
DRAW = np.dtype(
    [("key", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")]
)

SCALE_DTYPE = torch.bfloat16  # of an int8 cache
# Columns of an int8 row that share a scale. A latent is normed and its rotary key is not, and in
# the released models this puts the two in separate groups.
SCALE_GROUP = 64

Function = Literal["identity", "silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "quick_gelu"]


class Matrix:
    """A weight matrix in a backend's own layout. Only that backend looks inside it."""


class Stack:
    """Matrices of one shape, in a backend's own layout."""


class KVStorage:
    """A key and a value for each KV slot and head, in a backend's own layout."""


@dataclass
class RowStorage:
    """Rows that all heads share.

    Paged: each block has a row for every `ratio` of its tokens. A ring: `ring` rows for each slot,
    by position, and from `fresh` on a row for each token of the step. A span reads its own rows
    from there, or from the op's input, so it may be longer than the ring.
    """

    data: Tensor
    scales: Tensor | None  # of int8 data: [rows, groups]
    width: int
    ratio: int = 1
    ring: int = 0
    fresh: int = 0
    shard: Shard = WHOLE

    @property
    def tensors(self) -> list[Tensor]:
        return [self.data] if self.scales is None else [self.data, self.scales]


class Curve(NamedTuple):
    """function(min(x, limit)), but for these:

    identity   clamp(x, -limit, limit)
    plus_one   that, plus 1
    soft_cap   limit * tanh(x / limit)
    situ       that, times sigmoid(x)
    """

    function: Function | Literal["plus_one", "soft_cap", "situ"] = "identity"
    limit: float = math.inf


class Activation(NamedTuple):
    """What follows a product: a curve. If gated, the matrix has its gate rows and then its up
    rows, and the result is the product of a curve on each."""

    function: Function | Literal["plus_one", "soft_cap", "situ"] = "silu"
    gated: bool = True
    limit: float = math.inf
    up: Curve | None = None  # if it is not the identity with the same limit

    @property
    def curves(self) -> list[Curve]:
        both = (Curve(self.function, self.limit), self.up or Curve(limit=self.limit))
        return [Curve(function, float(limit)) for function, limit in both[: 1 + self.gated]]


SWIGLU = Activation()


class Norm(NamedTuple):
    """x / sqrt(mean(x^2) + epsilon) * weight"""

    weight: Tensor
    epsilon: float


class Softmax(NamedTuple):
    """How attention weighs the positions that a query can see."""

    scale: float
    window: int | None = None  # it sees only this many, itself included
    sinks: Tensor | None = None  # a logit for each query head, which takes weight but has no value
    soft_cap: float | None = None  # on the scaled scores
    chunked: bool = False  # the window begins at a multiple of its size, and ends at the query
    # For a block of drafts:
    whole_span: bool = False  # a query also sees the rest of its span
    anchored: bool = False  # every query has the window of its span's first


class Attended(NamedTuple):
    """Over a shard, a query that sees nothing gets zeros and a `log_sum_exp` of minus infinity."""

    values: Tensor
    log_sum_exp: Tensor | None  # [tokens, heads]; only over a shard, to merge it with the others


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


class Convolution(NamedTuple):
    """function(bias + a weighted sum of each channel's latest values). The last tap is for the
    token itself, and those before are `dilation` positions apart."""

    taps: Tensor  # [taps, channels]
    bias: Tensor | None = None
    dilation: int = 1
    function: Function = "silu"


class Recurrence(NamedTuple):
    """How each head's state S, of [keys, values], takes in a token and answers its query.

    A row is [q | k | v | a | b], of which q, k and v are convolved. `a` has a column for each head
    or for each of its key channels, and with step = softplus(a + bias), S decays by
    exp(-rate * step). Then, by the gated delta rule, with k of length 1 and q of 1 / sqrt(size):

        S += k * sigmoid(b) * (v - k @ S), and the output is q @ S.

    With `skip` it is Mamba-2, which has no `b` and scales neither q nor k:

        S += k * step * v, and the output is q @ S + skip * v.
    """

    key_heads: int
    key_size: int
    value_size: int
    first: int  # head j has the query and key numbered (first + j) // run % key_heads
    run: int
    rates: Tensor  # [heads]
    bias: Tensor
    floor: float | None = None  # makes the decay exp(floor * sigmoid(rate * (a + bias)))
    skip: Tensor | None = None  # [heads]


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
