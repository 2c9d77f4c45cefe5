"""Embeddings of the n-grams that end at each token, from a hashed table that stays on disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from outrider.cache.ring import History
from outrider.core.batch import Batch
from outrider.layers.precision import Precision
from outrider.layers.scope import Scope
from outrider.layers.weights import Weight
from outrider.loading.tensors import TensorReader
from outrider.loading.views import Shape
from outrider.ops.interface import Ops
from outrider.ops.threads import torch_on_one_thread
from outrider.ops.types import Convolution
from outrider.quant.stored import Stored


@dataclass
class NgramShape:
    order: int  # of the longest n-gram; those of two tokens and more have equally many heads
    sizes: list[int]  # each head's rows, which follow those of the head before
    shards: list[int]  # the rows of each tensor that the table is stored in
    row_width: int
    separator: int  # the token that n-grams do not reach back across
    multipliers: list[int] | None = None  # of the hash, unless a tensor holds them


class NgramTable(Weight):
    """Every rank has the whole of it."""

    stays_on_disk = True

    def __init__(self, prefix: str, shape: NgramShape) -> None:
        self._shards = {
            f"{prefix}shard_{number}.weight": (rows, shape.row_width)
            for number, rows in enumerate(shape.shards)
        }
        self._shard_rows, self._width = shape.shards[0], shape.row_width
        self.fraction_used = len(shape.sizes) / sum(shape.shards)

    def shapes(self) -> dict[str, Shape]:
        return dict(self._shards)

    def num_bytes(self, precision: Precision) -> int:
        return 0

    def packed_bytes(self, precision: Precision) -> int:
        layout = precision.stored_layout(next(iter(self._shards)))
        rows = sum(rows for rows, _ in self._shards.values())
        return rows * precision.row_bytes(layout, "sensitive", range(self._width))

    def matrices(
        self, reader: TensorReader, ops: Ops, precision: Precision
    ) -> Iterator[tuple[str, Stored]]:
        return ((name, reader.read_matrix(name, shape)) for name, shape in self._shards.items())

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        self._readers = [reader.open_rows(name, shape) for name, shape in self._shards.items()]

    def __getitem__(self, rows: Tensor) -> Tensor:
        found = torch.empty(len(rows), self._width, dtype=torch.float32)
        shards, order = (rows // self._shard_rows).sort()
        numbers, counts = (each.tolist() for each in shards.unique_consecutive(return_counts=True))
        for number, places in zip(numbers, order.split(counts)):
            found[places] = self._readers[number](rows[places] % self._shard_rows).float()
        return found


class Constants(Weight):
    """The hash's multipliers, and the fixed weights that the layer uses as ops."""

    holds_integers = True

    def __init__(self, name: str, shape: NgramShape, streams: int, width: int) -> None:
        self._name, self._shape, self._streams, self._width = name, shape, streams, width

    def shapes(self) -> dict[str, Shape]:
        return {} if self._shape.multipliers else {self._name: (self._shape.order,)}

    def num_bytes(self, precision: Precision) -> int:
        return self._streams**2 * self._width * torch.float32.itemsize

    def load(self, reader: TensorReader, ops: Ops, precision: Precision) -> None:
        order, given = self._shape.order, self._shape.multipliers
        stored = torch.tensor(given) if given else reader.read_any(self._name, (order,))
        self.multipliers = stored.to(torch.int64, copy=True)
        # Column n becomes what it was n positions before.
        shifts = torch.eye(order, dtype=torch.float32, device=ops.device).flip(0)
        self.shifts = Convolution(shifts, function="identity")
        each_stream = torch.eye(self._streams, dtype=torch.float32)
        self.sums = ops.pack(each_stream.repeat_interleave(self._width, dim=1))


class NgramEmbedding:
    """Each stream takes in the n-grams' value as far as it agrees with their key."""

    def __init__(
        self, scope: Scope, shape: NgramShape, width: int, streams: int, taps: int, epsilon: float
    ) -> None:
        self._shape, self._width, self._streams = shape, width, streams
        inputs, whole = len(shape.sizes) * shape.row_width, streams * width
        prefix = (scope / "ple_embedding").prefix
        self._table = scope.add(NgramTable(f"{prefix}ngram_embedding.", shape))
        self._constants = scope.add(Constants(f"{prefix}layer_multipliers", shape, streams, width))
        scope.spare_prefixes.append(f"{prefix}ngram_heads_")  # sizes, which follow from the config
        self._key = scope.linear(inputs, key_proj=whole)
        self._value = scope.linear(inputs, value_proj=width)
        self._key_norm = scope.norm("norm_key", whole, epsilon)
        self._query_norm = scope.norm("norm_query", whole, epsilon)
        self._convolution_norm = scope.norm("norm_conv", whole, epsilon)
        self._taps = scope.taps(taps, dilation=shape.order, conv1d=whole)
        self._tokens = scope.cache(History(shape.order, shape.order - 1))
        self._values = scope.cache(History(whole, self._taps.reach))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """x, with the embeddings added."""
        embedded, n = self._embed(ops, batch), self._streams
        keys = self._key_norm.in_groups(ops, self._key(ops, embedded), n)
        products = ops.multiply(keys, self._query_norm.in_groups(ops, x, n))
        scores = ops.linear(products, self._constants.sums, scale=self._width**-0.5)
        gates = ops.activate(ops.signed_root(scores), "sigmoid")
        values = ops.multiply(ops.repeat(self._value(ops, embedded), n), gates)
        normed = self._convolution_norm.in_groups(ops, values, n)
        smoothed = self._values.convolve(ops, normed, self._taps.convolution, batch)
        return ops.add(x, ops.add(values, smoothed))

    def _embed(self, ops: Ops, batch: Batch) -> Tensor:
        ids = ops.blank(batch.tokens, self._shape.order)
        ops.host(_fill_with_ids, batch.tokens, ids)
        ngrams = self._tokens.convolve(ops, ids, self._constants.shifts, batch)
        embedded = ops.blank(ngrams, len(self._shape.sizes) * self._shape.row_width)
        ops.host(self._look_up, ngrams, embedded)
        return embedded

    @torch_on_one_thread()
    def _look_up(self, ngrams: Tensor, embedded: Tensor) -> None:
        shape, multipliers = self._shape, self._constants.multipliers
        ids = ngrams.cpu().long() - 1  # the latest first, and -1 before the text begins
        earlier = ids[:, 1:]
        is_cut_off = ((earlier < 0) | (earlier == shape.separator)).cummax(1).values
        earlier[is_cut_off] = shape.separator
        _, *hashes = accumulate((ids * multipliers).T, torch.bitwise_xor)
        by_head = torch.stack(hashes, 1).repeat_interleave(len(shape.sizes) // len(hashes), 1)
        sizes = torch.tensor(shape.sizes)
        rows = by_head % sizes + sizes.cumsum(0) - sizes
        embedded.copy_(self._table[rows.flatten()].view_as(embedded))


@torch_on_one_thread()
def _fill_with_ids(tokens: Tensor, ids: Tensor) -> None:
    """Counted from one, since a convolution gives zeros before the text begins."""
    ids.copy_(tokens[:, None] + 1)
