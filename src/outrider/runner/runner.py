"""Declared weights and caches, made real on a backend."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from outrider import resources
from outrider.cache.kinds import Cache, CacheFormat, Footprint
from outrider.config.options import EngineOptions
from outrider.core.batch import Batch, BatchBuilder, Capacity, Intermediates, max_outputs
from outrider.core.spans import Span
from outrider.distributed.prefill_context import SplitStep, deal
from outrider.layers.rope import Rope
from outrider.layers.weights import Weight, total_bytes
from outrider.loading.tensors import TensorReader
from outrider.modeling.decoder import NO_EXPORTS, AroundLayer, Decoder, Exports
from outrider.ops.interface import Forward, Ops, sixteen_bits_or_float32
from outrider.ops.pages import release_freed
from outrider.ops.threads import torch_on_one_thread
from outrider.progress import Advance
from outrider.runner.source import ModelSource, WeightSource

RELEASE_EVERY_BYTES = 128 << 20  # of weights loaded; conversion leaves large holes in the heap


class Runner:
    """It knows its sizes from the start. To run, it needs `bind` and `load`, and then, once the
    room left for caches is known, `prepare`."""

    def __init__(
        self,
        source: WeightSource,
        weights: list[Weight],
        caches: dict[int, list[Cache]],
        options: EngineOptions,
    ) -> None:
        self.source, self.weights, self._options = source, weights, options
        self.caches_by_layer = caches
        self.caches = [cache for layer in caches.values() for cache in layer]
        self.format = CacheFormat.of(options, sixteen_bits_or_float32(source.precision.dtype))

    @property
    def weight_bytes(self) -> int:
        return total_bytes(self.weights, self.source.precision)

    @property
    def resident_bytes(self) -> int:
        """Of the weights, what a CPU has to keep in memory at all times."""
        precision = self.source.precision
        return total_bytes([x for x in self.weights if not x.is_paged(precision)], precision)

    @property
    def on_host(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.is_on_host]

    @property
    def footprint(self) -> Footprint:
        return Footprint.total(cache.footprint(self.format) for cache in self.caches)

    @property
    def scratch_bytes(self) -> int:
        """That its caches need for each token of a step."""
        return sum(cache.scratch_bytes(self.format) for cache in self.caches)

    def bind(self, ops: Ops, host: Ops | None = None) -> None:
        """A backend may pad rows, and has its own default type for them. `host` is for the weights
        that stay there."""
        self._host = host or ops
        self.ops, auto = ops, ops.cache_dtype(self.source.precision.dtype)
        self.format = CacheFormat.of(self._options, auto, ops.cache_alignment)

    def load(self, advance: Advance) -> None:
        reader, precision = TensorReader(self.source.index), self.source.precision
        reader.fetch(name for weight in self.weights for name in weight.shapes())
        held = [x for x in self.weights if not x.stays_on_disk]
        backends = {x: self._host if x.is_on_host else self.ops for x in self.weights}
        eager = [x for x in held if not (backends[x].maps_panels and x.is_paged(precision))]
        # Experts that do not all fit would otherwise push out weights that every step needs.
        is_paging = len(eager) < len(held)
        reader.files.is_short = is_paging and self.source.file_bytes > resources.free_memory()
        names = (name for weight in eager for name in weight.shapes())
        if maps := precision.packed_as and self.ops.maps_panels and not reader.files.is_short:
            reader.verify(names, self.ops.threads)
        else:
            reader.expect(names)
        copied = [x for x in self.weights if backends[x] is self._host and not precision.packed_as]
        since_release = 0
        with torch_on_one_thread(), self._host.loading(total_bytes(copied, precision)):
            for weight in self.weights:
                weight.load(reader, backends[weight], precision)
                advance(size := weight.num_bytes(precision))
                if (since_release := since_release + size) > RELEASE_EVERY_BYTES:
                    release_freed()
                    since_release = 0
        reader.files.let_go()
        release_freed()
        self.files = sorted(reader.files.paths.values())
        mapped = (weight for weight in eager if maps and weight.stays_mapped(precision))
        self.mapped_bytes = total_bytes(mapped, precision)  # that every step reads in its file

    def prepare(self, capacity: Capacity, ropes: list[Rope], inputs: dict[str, int]) -> None:
        for cache in self.caches:
            cache.allocate(self.ops, capacity, self.format)
        with torch_on_one_thread():
            for rope in ropes:
                rope.tabulate(capacity.context, self.ops.device)
        self.batches = BatchBuilder(capacity, inputs, self.ops.device)

    def capture(self, function: Callable[[Ops, Batch], Intermediates]) -> Forward:
        forward = functools.partial(function, self.ops)
        if self._options.enforce_eager:
            return forward
        return self.ops.capture(forward, self.batches.full)

    @contextmanager
    def snapshots(self, spans: list[Span]) -> Iterator[None]:
        """Restores state before a pass over the spans, and takes snapshots of it after."""
        self._copy([(span.restore, span.slot) for span in spans if span.restore is not None])
        yield
        self._copy([(span.slot, span.snapshot) for span in spans if span.snapshot is not None])

    def _copy(self, moves: list[tuple[int, int]]) -> None:
        for source, target in moves:
            with torch_on_one_thread():
                for cache in self.caches:
                    cache.copy_slot(source, target)


class ModelRunner(Runner):
    """One rank's part of a range of a model's layers, and what a drafter borrows of the model."""

    source: ModelSource

    def __init__(
        self,
        source: ModelSource,
        model: Decoder,
        layers: range,
        options: EngineOptions,
        exports: Exports = NO_EXPORTS,
        borrowed: Sequence[Weight] = (),
    ) -> None:
        weights = [*dict.fromkeys([*borrowed, *model.weights(layers)])]
        super().__init__(source, weights, {i: model.scopes[i].caches for i in layers}, options)
        self.model, self.layers, self._peers = model, layers, model.peers
        self._forward = functools.partial(model.forward, layers, exports)
        self.incoming = model.intermediate_widths(layers.start, exports)
        self.outgoing = model.intermediate_widths(layers.stop, exports)

    def profile_run(self) -> None:
        """Runs the largest step on a cache of one block, so that its memory can be measured."""
        options, window = self._options, max((cache.window for cache in self.caches), default=0)
        tokens, size = options.max_num_batched_tokens, options.tokens_per_block
        outputs = max_outputs(tokens, options.max_num_seqs, options)
        blocks = [0] * -(-tokens // size)
        capacity = Capacity(tokens, 1, outputs, 1, size, tokens, window=window, window_blocks=1)
        self.prepare(capacity, self.model.ropes, self.incoming)
        for rows in self.batches.full.received.values():
            rows.zero_()  # some may be indices
        span = Span(0, 0, [0] * tokens, outputs, 0, blocks, new_window_blocks=blocks)
        with self._peers.stage.dry_run():
            self._gathered(self._forward(self.ops, self.batches.build([span], {})))

    def allocate(self, capacity: Capacity) -> None:
        self.prepare(capacity, self.model.ropes, self.incoming)
        with self._peers.stage.dry_run():
            self._captured = self.capture(self._forward)

    def run(
        self, spans: list[Span], received: Intermediates, around_layer: AroundLayer | None = None
    ) -> Intermediates:
        """All ranks run the same spans on the same tensors. Only rank 0's result is complete."""
        if not self.layers:  # the stage has only a drafter
            return {}
        with self.snapshots(spans):
            tensors = self._run(spans, self.batches.build(spans, received), around_layer)
        self._peers.stage.confirm()
        return tensors

    def _run(self, spans: list[Span], batch: Batch, around: AroundLayer | None) -> Intermediates:
        """Only plain steps are captured. The others have prompt chunks, which hardly notice."""
        ops, peers = self.ops, self._peers
        embedded = self._embed(spans, batch) if any(span.embeddings for span in spans) else None
        if turns := deal(spans, peers.prefill.size):
            step = SplitStep(ops, peers.prefill, turns, batch)
            embedded = None if embedded is None else step.own(embedded)
            tensors = self._gathered(self._forward(ops, step.batch, embedded, around))
            return tensors if peers.tensor.rank or peers.decode.rank else step.assemble(tensors)
        if embedded is not None or around:
            return self._gathered(self._forward(ops, batch, embedded, around))
        return self._gathered(self._captured(batch))

    def _gathered(self, tensors: Intermediates) -> Intermediates:
        if "logits" not in tensors:
            return tensors
        return tensors | {"logits": self.model.lm_head.gather_logits(tensors["logits"])}

    def _embed(self, spans: list[Span], batch: Batch) -> Tensor:
        """Takes the embeddings out of the spans, as no later stage needs them."""
        row, embedded = 0, self.model.embed(self.ops, batch.tokens)
        for span in spans:
            if span.embeddings:
                given = torch.frombuffer(span.embeddings, dtype=torch.float32)
                given = given.view(-1, self.model.width)
                embedded[row : row + len(given)], span.embeddings = given, None
            row += len(span.tokens)
        return embedded
