"""The op interface.

Activations are float32 matrices with a row for each token. Model code may pass them from op to
op, but never looks inside them, so a backend is free to record the ops instead of running them.
It may also keep in 16 bits what only ever feeds a product: queries, and the results of `attend`
and of a gated `linear`.
"""

import gc
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider import resources
from outrider.config.options import CPU_CACHE_SHARE
from outrider.core.batch import Batch, Intermediates
from outrider.ops.regions import Indices, Region, whole_blocks
from outrider.ops.shard import WHOLE, Shard
from outrider.quant.quantized import Quantized, concatenate

# A backend's own forms of a weight matrix and of one layer's cache.
Matrix = Any
Cache = Any

Forward = Callable[[Batch], Intermediates]

# How to sample one row. `key` selects its noise; a `top_k` of 0 keeps every token.
DRAW = np.dtype(
    [("key", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")]
)

SCALE_DTYPE = torch.bfloat16  # of an int8 cache

BANDWIDTH_PROBE_BYTES = 1 << 30  # beyond any processor's cache

NO_SHARDS = "this backend cannot share a cache among ranks; set decode_context_parallel_size to 1"


class Norm(NamedTuple):
    """x / sqrt(mean(x^2) + epsilon) * weight"""

    weight: Tensor
    epsilon: float


class Partial(NamedTuple):
    """Attention over one shard. A query that sees nothing there gets zeros and minus infinity."""

    mixed: Tensor
    log_mass: Tensor  # [tokens, heads], the log-sum-exp of the scores


def sixteen_bits_or_float32(weights: torch.dtype) -> torch.dtype:
    """Keys need precision more than they need range."""
    return torch.float32 if weights == torch.float32 else torch.float16


class Backend(ABC):
    device: torch.device
    cache_alignment = 1  # heads are stored padded to a multiple of this

    # Loading

    @abstractmethod
    def quantize(self, weight: Tensor, bits: int) -> Quantized: ...

    @abstractmethod
    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, gated: bool = False
    ) -> Matrix:
        """Takes [outputs, inputs]. A gated matrix has its gate rows first, then its up rows."""

    def pack_parts(self, parts: Sequence[Quantized], bias: Tensor | None = None) -> Matrix:
        """Stacks rows that are in different layouts. A backend may keep each as it is."""
        return self.pack(concatenate(parts), bias)

    @abstractmethod
    def allocate_cache(
        self, kv_slots: int, heads: int, head_size: int, dtype: torch.dtype
    ) -> Cache:
        """Room for a key and a value for each KV slot and head. In int8, each has a scale."""

    def locate_blocks(self, cache: Cache, blocks: Indices, size: int) -> list[Region]:
        """Where blocks of `size` KV slots lie. By default, a cache is a tensor with a row for each
        KV slot, or a tuple of those."""
        return whole_blocks([cache] if isinstance(cache, Tensor) else list(cache), blocks, size)

    def cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        """What `kv_cache_dtype="auto"` means."""
        return sixteen_bits_or_float32(weights)

    def cache_budget(
        self, gpu_memory_utilization: float, largest_step: Callable[[], object] = lambda: None
    ) -> int:
        """Bytes that caches on this device may take, now that the weights are there.

        An accelerator runs `largest_step` to see how much the activations need.
        """
        if self.device.type == "cpu":
            return int(resources.free_memory() * CPU_CACHE_SHARE)
        memory = torch.get_device_module(self.device)
        gc.collect()  # a closed engine's tensors may be waiting for it
        memory.reset_peak_memory_stats(self.device)
        largest_step()
        activations = memory.max_memory_allocated(self.device)
        activations -= memory.memory_allocated(self.device)
        memory.empty_cache()
        free, total = memory.mem_get_info(self.device)
        # Twice, because captured steps and the others draw on separate pools.
        return max(0, free - 2 * activations - int(total * (1 - gpu_memory_utilization)))

    def read_bandwidth(self) -> float:
        """The best that reading memory achieves, in bytes per second: decoding's ceiling."""
        read = self._reader(BANDWIDTH_PROBE_BYTES)
        return BANDWIDTH_PROBE_BYTES / min(timeit.repeat(read, number=1, repeat=7))

    def _reader(self, size: int) -> Callable[[], object]:
        data = torch.ones(size // 4, dtype=torch.float32, device=self.device)
        return lambda: data.sum().item()

    def capture(self, forward: Forward, full: Batch) -> Forward:
        """A faster `forward` for any cut of `full`. Its result lasts until its next call."""
        return forward

    # The forward pass

    def host(self, op: Callable[..., None], *tensors: Tensor) -> None:
        """Runs Python between two ops, in every replay too. It may change `tensors` in place."""
        op(*tensors)

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix) -> Tensor: ...

    @abstractmethod
    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor: ...

    @abstractmethod
    def join(self, *parts: tuple[Tensor, Norm | None]) -> Tensor:
        """The parts side by side, each after its own norm, if it has one."""

    @abstractmethod
    def linear(
        self, x: Tensor, weight: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """residual + f(norm(x) @ weight.T + bias), where f is SwiGLU if the weight is gated."""

    @abstractmethod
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
        """Norms and rotates each query and key head, caches keys and values, returns the queries.

        `rotations` holds each position's cosines and then its sines.
        """

    @abstractmethod
    def attend(
        self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        """Causal attention over the cache; with a window, over only that many positions."""

    def attend_shard(
        self,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        scale: float,
        window: int | None,
        shard: Shard,
    ) -> Partial:
        """`attend`, over only the positions that the shard holds."""
        raise ValueError(NO_SHARDS)

    # Sampling, which is never captured

    @abstractmethod
    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]:
        """A token for each row, with one DRAW each."""

    def sample_on_device(
        self, logits: Tensor, draws: NDArray[np.void], picks: Tensor | None = None
    ) -> Tensor:
        """`sample`, as int32 that the host need not wait for. Row i takes draw `picks[i]`."""
        tokens = self.sample(logits, draws if picks is None else draws[picks.cpu().numpy()])
        return torch.tensor(tokens, dtype=torch.int32, device=self.device)

    @abstractmethod
    def log_sum_exp(self, logits: Tensor) -> Tensor: ...
