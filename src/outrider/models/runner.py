"""Declared weights and caches, made real on a backend."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from outrider.backends.base import Backend
from outrider.batch import Batch, BatchBuilder, Bundle, Capacity, max_outputs
from outrider.cache.declarations import AnyCache, Ring, Storage
from outrider.checkpoint.tensors import Index, TensorReader
from outrider.distributed.group import Group
from outrider.layers.rope import Rope
from outrider.layers.weights import Precision, Weight
from outrider.models.decoder import AroundLayer
from outrider.models.source import ModelSource
from outrider.options import EngineOptions
from outrider.parallel.plan import shard_name
from outrider.progress import Advance
from outrider.spans import Span

# Runs spans on a received bundle. Its result is overwritten by its next call.
Pass = Callable[[list[Span], Bundle], Bundle]


def cache_storage(options: EngineOptions, auto: torch.dtype, alignment: int = 1) -> Storage:
    dtype = auto if options.kv_cache_dtype == "auto" else getattr(torch, options.kv_cache_dtype)
    speculation = options.speculation()
    # A span of guesses for each stage, and a head's own drafts beyond those.
    span = speculation.num_speculative_tokens + 1 if speculation else 0
    return Storage(dtype, options.tokens_per_block, (options.num_stages + 1) * span, alignment)


class BaseRunner:
    """First `load`; then, once the room left for caches is known, `allocate`."""

    def __init__(
        self,
        weights: list[Weight],
        caches: list[AnyCache],
        source: tuple[Index | None, Precision],
        ops: Backend,
        options: EngineOptions,
    ) -> None:
        self.ops: Any = ops  # start-up has chosen one with all the ops that the model needs
        self._weights, self.caches = weights, caches
        self._index, self._precision = source
        self._eager = options.enforce_eager
        self._rings = [cache for cache in caches if isinstance(cache, Ring)]
        auto = ops.cache_dtype(self._precision.dtype)
        self.storage = cache_storage(options, auto, ops.cache_alignment)

    @property
    def weight_bytes(self) -> int:
        return self._precision.bytes_of(self._weights)

    @property
    def cache_bytes_per_token(self) -> float:
        return sum(cache.bytes_per_token(self.storage) for cache in self.caches)

    @property
    def cache_bytes_per_seat(self) -> int:
        return sum(cache.bytes_per_seat(self.storage) for cache in self.caches)

    def load(self, advance: Advance) -> None:
        reader = TensorReader(self._index)
        with torch_on_one_thread():
            for weight in self._weights:
                weight.load(reader, self.ops, self._precision)
                advance(weight.num_bytes(self._precision))

    def _allocate(self, capacity: Capacity, ropes: list[Rope], inputs: dict[str, int]) -> None:
        for cache in self.caches:
            cache.allocate(self.ops, capacity, self.storage)
        with torch_on_one_thread():
            for rope in ropes:
                rope.tabulate(capacity.context, self.ops.device)
        self.batches = BatchBuilder(capacity, inputs, self.ops.device)

    def _compile(self, function: Callable[[Backend, Batch], Bundle]) -> Pass:
        batches, eager = self.batches, functools.partial(function, self.ops)
        forward = eager if self._eager else self.ops.capture(eager, batches.full)
        return lambda spans, received: forward(batches.build(spans, received))

    @contextmanager
    def _snapshots(self, spans: list[Span]) -> Iterator[None]:
        """Restores rings before a pass over the spans, and takes snapshots of them after it."""
        self._copy_rings([(span.restore, span.seat) for span in spans if span.restore is not None])
        yield
        self._copy_rings(
            [(span.seat, span.snapshot) for span in spans if span.snapshot is not None]
        )

    def _copy_rings(self, moves: list[tuple[int, int]]) -> None:
        for source, target in moves:
            with torch_on_one_thread():
                for ring in self._rings:
                    ring.storage.copy_ring(source, target)


class Runner(BaseRunner):
    """A range of a model's layers, or all of them."""

    def __init__(
        self,
        source: ModelSource,
        layers: range | None,
        ops: Backend,
        options: EngineOptions,
        group: Group | None = None,
    ) -> None:
        self.model = source.declare()
        self.shard = shard_name(group.rank, options) if group else ""
        self.layers = layers or self.model.all_layers
        weights, caches = self.model.weights(self.layers), self.model.caches(self.layers)
        super().__init__(weights, caches, (source.index, source.precision), ops, options)

    def rehearse(self, options: EngineOptions) -> None:
        """Runs the largest step on a cache of one block, so that its memory can be measured."""
        tokens, size = options.max_num_batched_tokens, options.tokens_per_block
        outputs = max_outputs(tokens, options.max_num_seqs, options)
        capacity = Capacity(tokens, 1, outputs, 1, size, tokens)
        self._allocate(capacity, self.model.ropes, self.model.bundle_widths(self.layers.start))
        for rows in self.batches.full.received.values():
            rows.zero_()  # some may be indices
        span = Span(0, 0, [0] * tokens, outputs, 0, [0] * -(-tokens // size))
        self.model.forward(self.ops, self.layers, self.batches.build([span], {}))

    def allocate(self, capacity: Capacity) -> None:
        model, layers = self.model, self.layers
        self._allocate(capacity, model.ropes, model.bundle_widths(layers.start))
        self._forward = self._compile(lambda ops, batch: model.forward(ops, layers, batch))

    def run(
        self, spans: list[Span], received: Bundle, around_layer: AroundLayer | None = None
    ) -> Bundle:
        with self._snapshots(spans):
            embeds = any(span.embeddings for span in spans)
            if not (embeds or around_layer):
                return self._forward(spans, received)
            # Uncaptured, which a prompt hardly notices.
            batch = self.batches.build(spans, received)
            embedded = self._embed(spans, batch) if embeds else None
            return self.model.forward(
                self.ops, self.layers, batch, embedded, around_layer or nullcontext
            )

    def _embed(self, spans: list[Span], batch: Batch) -> Tensor:
        """Takes the embeddings out of the spans, as no later stage needs them."""
        row, embedded = 0, self.ops.embed(batch.tokens, self.model.embedding.matrix)
        for span in spans:
            if span.embeddings:
                given = torch.frombuffer(span.embeddings, dtype=torch.float32).view(
                    -1, self.model.width
                )
                embedded[row : row + len(given)], span.embeddings = given, None
            row += len(span.tokens)
        return embedded


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """PyTorch's threads spin between ops, on the cores that the backend's own threads need."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
