"""A range of a model's layers, loaded onto a backend with their caches."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from outrider.backends.base import Backend
from outrider.batch import BatchBuilder, Bundle, Capacity
from outrider.checkpoint.tensors import TensorReader
from outrider.models.source import ModelSource
from outrider.options import EngineOptions
from outrider.progress import Advance
from outrider.spans import Span


class Runner:
    """`load`, then `allocate` once the room left for caches is known, then `run`."""

    def __init__(
        self, source: ModelSource, layers: range | None, ops: Backend, options: EngineOptions
    ) -> None:
        self.model = source.declare()
        self.layers = layers or self.model.all_layers
        self.ops = ops
        self._source = source
        self._eager = options.enforce_eager
        self._caches = self.model.caches(self.layers)
        if options.kv_cache_dtype == "auto":
            self._cache_dtype = ops.cache_dtype(source.precision.dtype)
        else:
            self._cache_dtype = getattr(torch, options.kv_cache_dtype)

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(cache.bytes_per_token(self._cache_dtype) for cache in self._caches)

    def load(self, advance: Advance) -> None:
        reader, precision = TensorReader(self._source.index), self._source.precision
        with _torch_on_one_thread():
            for weight in self.model.weights(self.layers):
                weight.load(reader, self.ops, precision)
                advance(weight.num_bytes(precision))

    def allocate(self, capacity: Capacity) -> None:
        for cache in self._caches:
            cache.allocate(self.ops, capacity.blocks * capacity.block_size, self._cache_dtype)
        with _torch_on_one_thread():
            self.model.rope.tabulate(capacity.context, self.ops.device)
        received = self.model.bundle_widths(self.layers.start)
        self._batches = BatchBuilder(capacity, received, self.ops.device)
        forward = functools.partial(self.model.forward, self.ops, self.layers)
        self._forward = forward if self._eager else self.ops.capture(forward, self._batches.full)

    def run(self, spans: list[Span], received: Bundle) -> Bundle:
        """The result is overwritten by the next call."""
        return self._forward(self._batches.build(spans, received))


@contextmanager
def _torch_on_one_thread() -> Iterator[None]:
    """PyTorch's threads spin between ops, on the cores that the backend's own threads need."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
