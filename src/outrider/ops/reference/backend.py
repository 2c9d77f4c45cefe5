"""Every op in float32, whatever the weights are stored in."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from outrider.core.batch import Batch
from outrider.ops.base import SCALE_DTYPE, Backend, Norm, Partial
from outrider.ops.pages import untouched_zeros
from outrider.ops.reference.rounding import round_into, widened
from outrider.ops.reference.sampling import sample
from outrider.ops.shard import WHOLE, Shard
from outrider.quant.quantize import quantize
from outrider.quant.quantized import Quantized

# [KV slots, key or value, heads, head size]; in int8, with a scale for each head.
Cache = Tensor | tuple[Tensor, Tensor]


class Matrix(NamedTuple):
    stored: Tensor | Quantized
    bias: Tensor | None
    gated: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def rows(self, index: Tensor | slice) -> Tensor:
        taken = self.stored[index]
        return taken.dequantize() if isinstance(taken, Quantized) else taken.float()


class ReferenceBackend(Backend):
    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        torch.set_num_threads(threads)

    def quantize(self, weight: Tensor, bits: int) -> Quantized:
        return quantize(weight.to(self.device), bits)

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, gated: bool = False
    ) -> Matrix:
        if isinstance(weight, Tensor):
            weight = weight.to(self.device, copy=True)  # lets go of the checkpoint's file
        else:
            weight = weight.to(self.device)
        return Matrix(weight, None if bias is None else bias.to(self.device), gated)

    def allocate_cache(
        self, kv_slots: int, heads: int, head_size: int, dtype: torch.dtype
    ) -> Cache:
        data = self._zeros(kv_slots, 2, heads, head_size, dtype=dtype)
        if dtype == torch.int8:
            return data, self._zeros(kv_slots, 2, heads, dtype=SCALE_DTYPE)
        return data

    def _zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":
            return untouched_zeros(*shape, dtype=dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return table.rows(tokens)

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def join(self, *parts: tuple[Tensor, Norm | None]) -> Tensor:
        return torch.cat([normalize(x, norm) for x, norm in parts], dim=1)

    def linear(
        self, x: Tensor, weight: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = functional.linear(normalize(x, norm), weight.rows(slice(None)), weight.bias)
        if weight.gated:
            gate, up = y.chunk(2, dim=-1)
            y = functional.silu(gate) * up
        return y if residual is None else y + residual

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: Cache,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        shard: Shard = WHOLE,
    ) -> Tensor:
        tensors = _tensors(cache)
        _, _, heads, size = tensors[0].shape
        queries, keys, values = qkv.unflatten(1, (-1, size)).tensor_split([-2 * heads, -heads], 1)
        rotation = rotations[batch.positions, None]
        rows = torch.stack([_rotate(normalize(keys, key_norm), rotation), values], dim=1)
        round_into(tensors, shard.places(batch.kv_slots), rows[shard.holds(batch.kv_slots)], size)
        return _rotate(normalize(queries, query_norm), rotation).flatten(1)

    def attend(
        self,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        return self.attend_shard(queries, cache, batch, scale, window, WHOLE).mixed

    def attend_shard(
        self,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        scale: float,
        window: int | None,
        shard: Shard,
    ) -> Partial:
        tensors = _tensors(cache)
        _, _, heads, size = tensors[0].shape
        outputs, log_masses = [], []
        for slot, (begin, end) in zip(batch.slots.tolist(), pairwise(batch.span_starts.tolist())):
            positions = batch.positions[begin:end]
            context = torch.arange(int(positions[-1]) + 1, device=self.device)
            blocks = batch.block_tables[slot, context // batch.block_size]
            kv_slots = blocks * batch.block_size + context % batch.block_size
            keys, values = widened(tensors, shard.places(kv_slots), size).unbind(1)
            grouped = queries[begin:end].unflatten(1, (heads, -1, size))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
            age = positions[:, None] - context[shard.holds(kv_slots)]
            hidden = (age < 0) | (age >= (window or len(context)))
            scores = scores.masked_fill(hidden, -torch.inf)
            weights = scores.softmax(-1).masked_fill(hidden, 0)  # a query may see nothing
            outputs.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
            log_masses.append(scores.logsumexp(-1).flatten(0, 1).T)
        return Partial(torch.cat(outputs), torch.cat(log_masses))

    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]:
        return [sample(row, draw) for row, draw in zip(logits, draws)]

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1)


def _tensors(cache: Cache) -> list[Tensor]:
    return [cache] if isinstance(cache, Tensor) else [cache[0], cache[1][..., None]]


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation.chunk(2, dim=-1)
    x, y, unrotated = heads.tensor_split([cos.shape[-1], rotation.shape[-1]], dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, unrotated], dim=-1)
