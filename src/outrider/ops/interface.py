"""The op interface.

Activations are float32 matrices with a row for each token. Model code may pass them from op to
op, but never looks inside them, so a backend is free to record the ops instead of running them.
It may also keep in 16 bits what only ever feeds a product: queries, and the results of `attend`
and of a gated `linear`. Indices that one op gives another are float32 too, which is exact up to 16
million.
"""

import gc
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider import resources
from outrider.config.options import CPU_CACHE_SHARE
from outrider.core.batch import Batch, Intermediates
from outrider.ops.pages import untouched_zeros
from outrider.ops.regions import Indices, Region, whole_blocks
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.types import (
    SCALE_DTYPE,
    SCALE_GROUP,
    Activation,
    Attended,
    Convolution,
    Function,
    HeadPart,
    HyperMix,
    KVStorage,
    Matrix,
    Norm,
    Recurrence,
    Rotation,
    Routing,
    RowStorage,
    Softmax,
    Stack,
)
from outrider.quant.quantized import Quantized
from outrider.quant.stored import Stored

Forward = Callable[[Batch], Intermediates]

BANDWIDTH_PROBE_BYTES = 1 << 30  # beyond any processor's cache


@dataclass
class PlainKV(KVStorage):
    """The layout of a backend that has none of its own: [KV slots, key or value, heads, head size],
    and in int8 a second tensor with a scale for each head."""

    tensors: list[Tensor]


class Elementwise(NamedTuple):
    """outer * function(inner * x) * factors + addend, so that one kernel serves several ops."""

    function: Function | Literal["tanh", "signed_root"] = "identity"
    inner: float = 1.0
    outer: float = 1.0
    factors: Tensor | None = None
    addend: Tensor | None = None


def sixteen_bits_or_float32(weights: torch.dtype) -> torch.dtype:
    """Never bfloat16, as keys need precision more than they need range."""
    return torch.float32 if weights == torch.float32 else torch.float16


def row_width(softmax: Softmax, recent: RowStorage | None, entries: RowStorage | None) -> int:
    """Checks the arguments of `attend_rows`, and returns the width of the rows."""
    if softmax.soft_cap is not None or softmax.chunked:
        raise ValueError("attend_rows does not support a soft_cap or chunks")
    if recent and not softmax.window:
        raise ValueError("attend_rows needs a window to read `recent`")
    [width] = {cache.width for cache in (recent, entries) if cache}
    return width


class Ops(ABC):
    name: str  # "reference", "cpu", "cuda" or "npu"
    device: torch.device
    cache_alignment = 1  # heads and rows are stored padded to a multiple of this
    maps_panels = False  # it multiplies a packed model's weights where they lie
    threads = 1  # that it may use while loading

    # Loading

    @abstractmethod
    def quantize(self, weight: Tensor, bits: int) -> Quantized: ...

    def pack(
        self, weight: Stored, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Matrix:
        """Takes [outputs, inputs]. A gated matrix has its gate rows first, then its up rows."""
        return self.pack_parts([weight], bias, activation)

    @abstractmethod
    def pack_parts(
        self,
        parts: Sequence[Stored],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        """The same for parts that are `alike`, one below the other."""

    @abstractmethod
    def stack(self, matrices: Sequence[Matrix]) -> Stack: ...

    def allocate_kv(
        self, kv_slots: int, heads: int, head_size: int, dtype: torch.dtype
    ) -> KVStorage:
        """Room for a key and a value for each KV slot and head. In int8, each has a scale."""
        tensors = [self._zeros(kv_slots, 2, heads, head_size, dtype=dtype)]
        if dtype == torch.int8:
            tensors.append(self._zeros(kv_slots, 2, heads, 1, dtype=SCALE_DTYPE))
        return PlainKV(tensors)

    def locate_blocks(self, cache: KVStorage, blocks: Indices, size: int) -> list[Region]:
        """Where blocks of `size` KV slots lie. These bytes, in this order, are what stores hold."""
        assert isinstance(cache, PlainKV)
        return whole_blocks(cache.tensors, blocks, size)

    def allocate_rows(
        self,
        count: int,
        width: int,
        dtype: torch.dtype,
        *,
        ratio: int = 1,
        ring: int = 0,
        fresh: int = 0,
        shard: Shard = WHOLE,
    ) -> RowStorage:
        data = self._zeros(count, width + -width % self.cache_alignment, dtype=dtype, huge=not ring)
        groups = -(-width // SCALE_GROUP)
        scales = self._zeros(count, groups, dtype=SCALE_DTYPE) if dtype == torch.int8 else None
        return RowStorage(data, scales, width, ratio, ring, fresh, shard)

    def allocate_states(self, slots: int, heads: int, key_size: int, value_size: int) -> Tensor:
        """A backend may arrange each head's floats as it likes."""
        values = value_size + -value_size % self.cache_alignment
        return self._zeros(slots, heads, key_size, values, dtype=torch.float32, huge=True)

    def _zeros(self, *shape: int, dtype: torch.dtype, huge: bool = False) -> Tensor:
        if self.device.type == "cpu":
            return untouched_zeros(*shape, dtype=dtype, huge=huge)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def loading(self, size: int) -> AbstractContextManager[None]:
        """Around the packing of matrices that will take at least this many bytes of their own."""
        return nullcontext()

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
        gc.collect()  # a closed engine's tensors may still be held by reference cycles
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
        """A faster `forward` for any `full.cut(...)`. Its next call overwrites its result."""
        return forward

    # The forward pass

    def host(self, op: Callable[..., None], *tensors: Tensor) -> None:
        """Runs Python between two ops, in every replay too. It may change `tensors` in place."""
        op(*tensors)

    def blank(self, like: Tensor, width: int) -> Tensor:
        """As many rows as `like` has, for a host op to fill."""
        return like.new_empty(len(like), width, dtype=torch.float32)

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix) -> Tensor: ...

    @abstractmethod
    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.join((x, norm))

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        """norm(x - mean(x)) + bias"""
        return self._place(None, 1, [HeadPart(x, norm=norm, bias=bias)])

    def join(self, *parts: tuple[Tensor, Norm | None]) -> Tensor:
        """The parts side by side, each after its own norm, if it has one."""
        return self._place(None, 1, [HeadPart(x, norm=norm) for x, norm in parts])

    def join_parts(self, *parts: HeadPart) -> Tensor:
        """Some columns of each. None of the parts has a rotation or gains."""
        return self._place(None, 1, parts)

    def repeat(self, x: Tensor, count: int) -> Tensor:
        return x if count == 1 else self.join(*[(x, None)] * count)

    def join_heads(self, batch: Batch, heads: int, *parts: HeadPart) -> Tensor:
        """Each head of the result is its parts side by side."""
        return self._place(batch.positions, heads, parts)

    @abstractmethod
    def _place(self, positions: Tensor | None, heads: int, parts: Sequence[HeadPart]) -> Tensor:
        """`join_heads`. Only parts with a rotation or gains need `positions`."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._elementwise(x, Elementwise(addend=y))

    def multiply(self, x: Tensor, y: Tensor, addend: Tensor | None = None) -> Tensor:
        """If `y` is narrower than `x`, each of its columns serves an equal run of them."""
        return self._elementwise(x, Elementwise(factors=y, addend=addend))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._elementwise(x, Elementwise(outer=float(factor)))

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._elementwise(x, Elementwise("tanh", inner=1 / cap, outer=float(cap)))

    def activate(
        self, x: Tensor, function: Function, inner: float = 1.0, outer: float = 1.0
    ) -> Tensor:
        return self._elementwise(x, Elementwise(function, float(inner), float(outer)))

    def signed_root(self, x: Tensor) -> Tensor:
        """sign(x) * sqrt(max(|x|, 1e-6))"""
        return self._elementwise(x, Elementwise("signed_root"))

    @abstractmethod
    def _elementwise(self, x: Tensor, formula: Elementwise) -> Tensor: ...

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """residual + scale * activation(norm(x) @ weight.T + bias)"""

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        cache: KVStorage,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        shard: Shard = WHOLE,
    ) -> Tensor:
        """Norms and rotates each query and key head, caches keys and values, returns the queries.

        `rotations` holds each position's cosines and then its sines. None means no RoPE.
        """

    @abstractmethod
    def attend(
        self,
        queries: Tensor,
        cache: KVStorage,
        batch: Batch,
        softmax: Softmax,
        shard: Shard = WHOLE,
    ) -> Attended:
        """Attention over the positions that the shard holds.

        Blocks that lie wholly before the window of a span's first token may have been freed: the
        result depends on neither their contents nor their (in-range) entries in the block table.
        """

    @abstractmethod
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        batch: Batch,
        bias: Tensor | None = None,
        table: Tensor | None = None,
        gains: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights. `bias` sways the choice but not the weights, and
        ties go to the lower expert. A `table` names the experts by token id instead. `gains`
        multiply each expert's final weight."""

    @abstractmethod
    def routed_linear(
        self, x: Tensor, stack: Stack, choices: Tensor | None = None, first: int | None = None
    ) -> Tensor:
        """One product for each of a row's choices, or for every matrix, side by side.

        A row of `x` is one input for them all, or one for each. Each matrix has the bias and
        activation that it was packed with. With `first`, the stack has only some of the matrices,
        from that number on, and choosing any other gives zeros.
        """

    @abstractmethod
    def combine(
        self, x: Tensor, count: int, weights: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """residual + the weighted sum of a row's `count` parts; with no weights, their mean."""

    @abstractmethod
    def store_rows(self, x: Tensor, cache: RowStorage, batch: Batch) -> None: ...

    @abstractmethod
    def keep_rows(self, cache: RowStorage, batch: Batch, x: Tensor | None = None) -> None:
        """Moves `x`, or else a ring's fresh rows, into the ring, once the step has read what they
        overwrite."""

    @abstractmethod
    def convolve(
        self, x: Tensor, history: RowStorage, convolution: Convolution, batch: Batch
    ) -> Tensor:
        """`history` is a float32 ring of earlier rows. Before position 0 there are zeros."""

    @abstractmethod
    def recur(
        self,
        x: Tensor,
        history: RowStorage,
        convolution: Convolution,
        rule: Recurrence,
        states: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Each span starts from its slot's state, which holds the positions before its base,
        and takes the rows from there to its own from `history`. It leaves the state holding the
        positions before its `settled`."""

    @abstractmethod
    def compress(
        self,
        states: RowStorage,
        position_bias: Tensor,
        norm: Norm | None,
        rotation: Rotation | None,
        entries: RowStorage,
        batch: Batch,
    ) -> None:
        """Writes an entry for each group of `entries.ratio` tokens that the step completes.

        A state is [values | logits], and an entry is a softmax-weighted sum over its group, channel
        by channel. If values are twice as wide as entries, the first half serves the next group.
        """

    @abstractmethod
    def select_top(
        self,
        queries: Tensor,
        weights: Tensor | None,
        keys: RowStorage,
        count: int,
        batch: Batch,
        block: int = 0,
    ) -> Tensor:
        """The entries with the highest sum over heads of weight * relu(query . key), ascending and
        padded with -1. Ties go to the earlier entry.

        With `block`, there is one head, the entries are the runs of that many keys before the
        token's own run, and each scores its highest query . key.
        """

    @abstractmethod
    def ungroup(
        self, selected: Tensor, ratio: int, batch: Batch, own_apart: bool = False
    ) -> Tensor:
        """From selected entries of `ratio` tokens each to those tokens, followed by the ones that
        are in no entry yet, and padded with -1. With `own_apart`, the token itself never is."""

    @abstractmethod
    def attend_rows(
        self,
        queries: Tensor,
        batch: Batch,
        softmax: Softmax,
        value_width: int,
        recent: RowStorage | None = None,
        entries: RowStorage | None = None,
        selected: Tensor | None = None,
    ) -> Attended:
        """One softmax over the last `softmax.window` rows of a ring, the visible or selected
        entries that their shard holds, and each head's sink. A row is a key, and its first
        `value_width` columns are its value."""

    @abstractmethod
    def hyper_gates(self, mix: HyperMix, streams: int) -> Tensor:
        """The weights with which the streams enter a block."""

    @abstractmethod
    def hyper_merge(
        self, streams: Tensor, update: Tensor, mix: HyperMix, iterations: int
    ) -> Tensor:
        """The streams, mixed by a Sinkhorn-normalised matrix, plus the gated update."""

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
