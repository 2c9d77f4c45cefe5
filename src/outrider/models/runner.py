"""Declared weights and caches, made real on a backend."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from outrider.backends.base import Backend
from outrider.batch import Batch, BatchBuilder, Bundle, Capacity, max_outputs
from outrider.cache.declarations import PagedCache
from outrider.checkpoint.tensors import Index, TensorReader
from outrider.layers.rope import Rope
from outrider.layers.weights import Precision, Weight
from outrider.models.source import ModelSource
from outrider.options import EngineOptions
from outrider.progress import Advance
from outrider.spans import Span

# Runs spans on a received bundle. Its result is overwritten by its next call.
Pass = Callable[[list[Span], Bundle], Bundle]


class BaseRunner:
    """First `load`; then, once the room left for caches is known, `allocate`."""

    def __init__(
        self,
        weights: list[Weight],
        caches: list[PagedCache],
        index: Index | None,
        precision: Precision,
        ops: Backend,
        options: EngineOptions,
    ) -> None:
        self.ops = ops
        self._weights, self._caches, self._index, self._precision = (
            weights,
            caches,
            index,
            precision,
        )
        self._eager = options.enforce_eager
        if options.kv_cache_dtype == "auto":
            self._cache_dtype = ops.cache_dtype(precision.dtype)
        else:
            self._cache_dtype = getattr(torch, options.kv_cache_dtype)

    @property
    def cache_bytes_per_token(self) -> int:
        alignment = self.ops.cache_alignment
        return sum(cache.bytes_per_token(self._cache_dtype, alignment) for cache in self._caches)

    def load(self, advance: Advance) -> None:
        reader = TensorReader(self._index)
        with torch_on_one_thread():
            for weight in self._weights:
                weight.load(reader, self.ops, self._precision)
                advance(weight.num_bytes(self._precision))

    def _allocate(self, capacity: Capacity, rope: Rope, input_widths: dict[str, int]) -> None:
        for cache in self._caches:
            cache.allocate(self.ops, capacity.blocks * capacity.block_size, self._cache_dtype)
        with torch_on_one_thread():
            rope.tabulate(capacity.context, self.ops.device)
        self.batches = BatchBuilder(capacity, input_widths, self.ops.device)

    def _compile(self, function: Callable[[Backend, Batch], Bundle]) -> Pass:
        batches, eager = self.batches, functools.partial(function, self.ops)
        forward = eager if self._eager else self.ops.capture(eager, batches.full)
        return lambda spans, received: forward(batches.build(spans, received))


class Runner(BaseRunner):
    """A range of a model's layers, or all of them."""

    run: Pass

    def __init__(
        self, source: ModelSource, layers: range | None, ops: Backend, options: EngineOptions
    ) -> None:
        self.model = source.declare()
        self.layers = layers or self.model.all_layers
        weights, caches = self.model.weights(self.layers), self.model.caches(self.layers)
        super().__init__(weights, caches, source.index, source.precision, ops, options)

    def rehearse(self, options: EngineOptions) -> None:
        """Runs the largest step on a cache of one block, so that its memory can be measured."""
        tokens, size = options.max_num_batched_tokens, options.block_size
        outputs = max_outputs(tokens, options.max_num_seqs, options)
        capacity = Capacity(tokens, options.max_num_seqs, outputs, 1, size, tokens)
        self._allocate(capacity, self.model.rope, self.model.bundle_widths(self.layers.start))
        span = Span(0, 0, [0] * tokens, outputs, 0, [0] * -(-tokens // size))
        self.model.forward(self.ops, self.layers, self.batches.build([span], {}))

    def allocate(self, capacity: Capacity) -> None:
        model, layers = self.model, self.layers
        self._allocate(capacity, model.rope, model.bundle_widths(layers.start))
        self.run = self._compile(lambda ops, batch: model.forward(ops, layers, batch))


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """PyTorch's threads spin between ops, on the cores that the backend's own threads need."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
