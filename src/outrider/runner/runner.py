"""Declared weights and caches, made real on a backend."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from outrider.cache.kinds import AnyCache, Ring, Storage
from outrider.config.options import EngineOptions
from outrider.core.batch import Batch, BatchBuilder, Capacity, Intermediates, max_outputs
from outrider.core.spans import Span
from outrider.distributed.decode_context import DecodeContextOps
from outrider.distributed.group import Group
from outrider.distributed.parallel import shard_name
from outrider.distributed.prefill_context import SplitStep, deal
from outrider.layers.rope import Rope
from outrider.layers.weights import Precision, Weight
from outrider.loading.tensors import Index, TensorReader
from outrider.modeling.decoder import AroundLayer
from outrider.models.part import Part
from outrider.ops.base import Backend, Forward
from outrider.ops.pages import release_freed
from outrider.ops.threads import torch_on_one_thread
from outrider.progress import Advance
from outrider.runner.source import ModelSource

RELEASE_EVERY_BYTES = 128 << 20  # of weights loaded; conversion leaves large holes in the heap

# Runs spans on a received bundle. Its result is overwritten by its next call.
Pass = Callable[[list[Span], Intermediates], Intermediates]


def cache_storage(options: EngineOptions, auto: torch.dtype, alignment: int = 1) -> Storage:
    dtype = auto if options.kv_cache_dtype == "auto" else getattr(torch, options.kv_cache_dtype)
    speculation = options.speculation()
    # A span of drafts for each stage, and a head's own drafts beyond those.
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
    def weights(self) -> list[Weight]:
        return self._weights

    @property
    def weight_bytes(self) -> int:
        return self._precision.bytes_of(self.weights)

    @property
    def cache_bytes_per_token(self) -> float:
        return sum(cache.bytes_per_token(self.storage) for cache in self.caches)

    @property
    def cache_bytes_per_slot(self) -> int:
        return sum(cache.bytes_per_slot(self.storage) for cache in self.caches)

    def load(self, advance: Advance) -> None:
        reader = TensorReader(self._index)
        reader.fetch(name for weight in self.weights for name in weight.shapes())
        since_release = 0
        with torch_on_one_thread():
            for weight in self.weights:
                weight.load(reader, self.ops, self._precision)
                advance(size := weight.num_bytes(self._precision))
                if (since_release := since_release + size) > RELEASE_EVERY_BYTES:
                    release_freed()
                    since_release = 0
        release_freed()
        self.files = sorted(reader.paths.values())

    def _allocate(self, capacity: Capacity, ropes: list[Rope], inputs: dict[str, int]) -> None:
        for cache in self.caches:
            cache.allocate(self.ops, capacity, self.storage)
        with torch_on_one_thread():
            for rope in ropes:
                rope.tabulate(capacity.context, self.ops.device)
        self.batches = BatchBuilder(capacity, inputs, self.ops.device)

    def _capture(self, function: Callable[[Backend, Batch], Intermediates]) -> Forward:
        return self._record(functools.partial(function, self.ops))

    def _record(self, forward: Forward) -> Forward:
        return forward if self._eager else self.ops.capture(forward, self.batches.full)

    def _compile(self, function: Callable[[Backend, Batch], Intermediates]) -> Pass:
        batches, forward = self.batches, self._capture(function)
        return lambda spans, received: forward(batches.build(spans, received))

    @contextmanager
    def _snapshots(self, spans: list[Span]) -> Iterator[None]:
        """Restores rings before a pass over the spans, and takes snapshots of them after it."""
        self._copy_rings([(span.restore, span.slot) for span in spans if span.restore is not None])
        yield
        self._copy_rings(
            [(span.slot, span.snapshot) for span in spans if span.snapshot is not None]
        )

    def _copy_rings(self, moves: list[tuple[int, int]]) -> None:
        for source, target in moves:
            with torch_on_one_thread():
                for ring in self._rings:
                    ring.storage.copy_ring(source, target)


class Runner(BaseRunner):
    """A range of a model's layers, or all of them. With a group, one rank's part of that."""

    def __init__(
        self,
        source: ModelSource,
        layers: range | None,
        ops: Backend,
        options: EngineOptions,
        group: Group | None = None,
    ) -> None:
        self._group = group or Group(0, 1, ops.device)
        self.shard = shard_name(self._group.rank, options) if group else ""
        part = Part(source, options, self._group)
        self.model, self._peers, self._share = part.model, part.peers, part.share
        self.layers = layers or self.model.all_layers
        weights, caches = self.model.weights(self.layers), self.model.caches(self.layers)
        super().__init__(weights, caches, (source.index, source.precision), ops, options)
        decode = self._peers.decode
        self._layer_ops = DecodeContextOps(ops, decode, caches) if decode.size > 1 else ops
        self._forward = functools.partial(self.model.forward, self._layer_ops, self.layers)

    @property
    def weights(self) -> list[Weight]:
        """By now, a drafter may have borrowed more."""
        return self.model.weights(self.layers)

    def profile_run(self, options: EngineOptions) -> None:
        """Runs the largest step on a cache of one block, so that its memory can be measured."""
        tokens, size = options.max_num_batched_tokens, options.tokens_per_block
        outputs = max_outputs(tokens, options.max_num_seqs, options)
        capacity = Capacity(tokens, 1, outputs, 1, size, tokens)
        self._allocate(
            capacity, self.model.ropes, self.model.intermediate_widths(self.layers.start)
        )
        for rows in self.batches.full.received.values():
            rows.zero_()  # some may be indices
        span = Span(0, 0, [0] * tokens, outputs, 0, [0] * -(-tokens // size))
        with self._group.dry_run():
            self._complete(self._forward(self.batches.build([span], {})))

    def allocate(self, capacity: Capacity) -> None:
        self._allocate(
            capacity, self.model.ropes, self.model.intermediate_widths(self.layers.start)
        )
        with self._group.dry_run():
            self._captured = self._record(self._forward)

    def run(
        self, spans: list[Span], received: Intermediates, around_layer: AroundLayer | None = None
    ) -> Intermediates:
        """All ranks run the same spans on the same bundle. Only rank 0's result is complete."""
        with self._snapshots(spans):
            tensors = self._run(spans, self.batches.build(spans, received), around_layer)
        self._group.confirm()
        return tensors

    def _run(
        self, spans: list[Span], batch: Batch, around_layer: AroundLayer | None
    ) -> Intermediates:
        """All but plain steps go uncaptured, which a prompt hardly notices."""
        embedded = self._embed(spans, batch) if any(span.embeddings for span in spans) else None
        if turns := deal(spans, self._peers.prefill.size):
            step = SplitStep(self._layer_ops, self._peers.prefill, turns, batch, self.caches)
            embedded = None if embedded is None else step.own(embedded)
            tensors = self._uncaptured(step, step.batch, embedded, around_layer)
            return step.assemble(tensors) if self._peers.leads_to_rank_0 else tensors
        by_token = self._share and self._share.splits_by_token(len(batch.tokens))
        if embedded is not None or around_layer or by_token:
            return self._uncaptured(self._layer_ops, batch, embedded, around_layer)
        return self._complete(self._captured(batch))

    def _uncaptured(
        self, ops: Any, batch: Batch, embedded: Tensor | None, around_layer: AroundLayer | None
    ) -> Intermediates:
        with self._share.uncaptured(len(batch.tokens)) if self._share else nullcontext():
            around = around_layer or nullcontext
            return self._complete(self.model.forward(ops, self.layers, batch, embedded, around))

    def _complete(self, tensors: Intermediates) -> Intermediates:
        if self._share and "logits" in tensors:
            return tensors | {"logits": self._share.join_logits(tensors["logits"])}
        return tensors

    def _embed(self, spans: list[Span], batch: Batch) -> Tensor:
        """Takes the embeddings out of the spans, as no later stage needs them."""
        row, embedded = 0, self.model.embed(self.ops, batch)
        for span in spans:
            if span.embeddings:
                given = torch.frombuffer(span.embeddings, dtype=torch.float32).view(
                    -1, self.model.width
                )
                embedded[row : row + len(given)], span.embeddings = given, None
            row += len(span.tokens)
        return embedded
