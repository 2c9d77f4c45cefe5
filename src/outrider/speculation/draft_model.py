"""A small model that drafts for a large one, with the large one's sampling noise."""

import time
from dataclasses import dataclass, field
from typing import Self

import torch
from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.core.batch import Capacity
from outrider.core.request import Request
from outrider.core.spans import Span
from outrider.kv_transfer.draft_store import DraftStore
from outrider.kv_transfer.entries import digest
from outrider.kv_transfer.identity import Fingerprints, layer_fingerprints, model_id
from outrider.loading.repository import Repository
from outrider.modeling.decoder import Decoder
from outrider.runner.runner import ModelRunner
from outrider.runner.source import ModelSource, describe_model, open_model
from outrider.sampling.grammar import SMALL_GRAMMAR, Grammars
from outrider.sampling.sampler import Sampler
from outrider.speculation.confidence import confidence
from outrider.speculation.costs import CostCurve
from outrider.speculation.drafter import Drafter, Kind, Offer
from outrider.speculation.method import DraftMethod, DraftWorker, Target

FIRST, LATER = Kind("draft model, first", 0.65), Kind("draft model, later", 0.7)


class DraftModel(DraftMethod, frozen=True, tag="draft_model"):
    source: ModelSource

    @classmethod
    def open(cls, config: SpeculativeConfig, target: Target) -> Self:
        assert config.model is not None
        repository = Repository(config.model, config.revision)
        target.check_tokenizer(repository)
        quantization = config.quantization or target.options.quantization
        options = target.options.replace(hf_overrides=None, quantization=quantization)
        return cls((open_model if target.will_run else describe_model)(repository, options))

    def declare(self, target: Decoder, options: EngineOptions) -> DraftWorker:
        model = self.source.declare()
        runner = ModelRunner(self.source, model, model.all_layers, options)
        return ModelDrafter(runner, target.vocab_size)

    def drafter(
        self, config: SpeculativeConfig, worker: DraftWorker | None, store: DraftStore | None
    ) -> Drafter:
        assert isinstance(worker, ModelDrafter)
        worker.store = store
        return worker

    def store_id(self, target: bytes, own: Fingerprints, capacity: Capacity) -> bytes | None:
        model = self.source.declare()
        if any(cache.group == "state" for cache in model.caches(model.all_layers)):
            return None  # it takes no snapshots, so it could not resume from its blocks
        # It sees no prompt embeddings, so no target may take its rows.
        return digest(model_id(self.source, model, own, capacity, [""]), "draft")


@dataclass
class Cached:
    """How much of a request the drafter's own cache holds."""

    settled: int  # rows of accepted tokens
    tentative: list[int] = field(default_factory=list)  # the tokens of the rows after those
    blocks_sent: int = 0
    # Drafts that have been made and not sent, with their odds. They follow `ready_after`.
    ready: list[tuple[int, float]] = field(default_factory=list)
    ready_after: tuple[int, int] = (0, 0)  # the request's epoch, and its number of tokens

    @property
    def end(self) -> int:
        return self.settled + len(self.tentative)

    def drop_passed_drafts(self, request: Request) -> None:
        epoch, start = self.ready_after
        if self.ready:
            added = request.tokens[start:]
            holds = epoch == request.epoch and added == [x for x, _ in self.ready[: len(added)]]
            del self.ready[: len(added) if holds else None]
        self.ready_after = request.epoch, len(request.tokens)


class ModelDrafter(Drafter, DraftWorker):
    """Its cache has the target's block ids, so it needs no allocator, and shares prefixes too.
    It falls behind while it is not asked for drafts, and catches up when it is."""

    runner: ModelRunner
    extends = True

    def __init__(self, runner: ModelRunner, target_vocab_size: int) -> None:
        self.runner, self._target_vocab_size = runner, target_vocab_size
        self.store: DraftStore | None = None
        self._costs = CostCurve()
        self._cached: dict[Request, Cached] = {}
        self._filled: dict[int, bytes] = {}  # the key of each block that it has computed in full

    @property
    def bytes_read(self) -> int:
        """One pass: under load it rests, and far ahead of the target n-grams take over."""
        return self.runner.weight_bytes

    def fingerprints(self) -> Fingerprints:
        return layer_fingerprints(self.runner)

    def allocate(self, capacity: Capacity, grammars: Grammars | None) -> None:
        self.runner.allocate(replace(capacity, window=0))
        self._capacity, self._has_state = capacity, self.runner.footprint.per_slot > 0
        self._sampler = Sampler(self.runner.ops, capacity.context, grammars)

    def offer(self, request: Request, limit: int) -> Offer:
        count = min(limit, self.runner.model.rope.max_context - len(request.tokens))
        if count <= 0:
            return Offer([])
        cached = self._reconcile(request)
        # A fully accepted run leaves it two tokens behind, which is an ordinary round.
        behind = len(request.tokens) - cached.end
        setup = self._costs.seconds(behind) - self._costs.seconds(2) if behind > 2 else 0.0
        tokens, confidences = (
            [x for x, _ in cached.ready[:count]],
            [x for _, x in cached.ready[:count]],
        )
        return Offer([FIRST] + [LATER] * (count - 1), tokens, setup, confidences)

    def round_seconds(self, requests: int, depth: int = 0) -> float:
        """Catching up says little of a round, so until one has run it is taken to be free."""
        return self._costs.seconds(requests) if self._costs.knows(max(requests, 2)) else 0.0

    def extend(self, requests: list[Request]) -> None:
        unseen = {}
        for request in requests:
            cached = self._reconcile(request)
            unseen[request] = (
                [cached.ready[-1][0]] if cached.ready else request.tokens[cached.end :]
            )
        while unseen:
            self._advance(unseen)

    def propose(self, orders: dict[Request, int]) -> dict[Request, list[int]]:
        ready = {request: self._reconcile(request).ready for request in orders}
        for depth in range(max(orders.values(), default=0)):
            if short := [x for x, count in orders.items() if len(ready[x]) == depth < count]:
                self.extend(short)
        if self.store:
            for request in orders:
                self.store.save(request)
        return {x: [token for token, _ in ready[x][:count]] for x, count in orders.items()}

    def forget(self, request: Request) -> None:
        if request in self._cached:
            self._reconcile(request)
            del self._cached[request]
        if self.store:
            self.store.forget(request)

    def _reconcile(self, request: Request) -> Cached:
        """Keeps the drafts that still follow the request, and the rows that lead to the last."""
        size = self._capacity.block_size
        if request not in self._cached:
            self._cached[request] = Cached(self._head_start(request) * size)
        cached = self._cached[request]
        cached.drop_passed_drafts(request)
        text = request.tokens[cached.settled : cached.end] + [token for token, _ in cached.ready]
        most, kept = len(request.tokens) + len(cached.ready) - 1 - cached.settled, 0
        for token, wanted in zip(cached.tentative[:most], text):
            if token != wanted:
                break
            kept += 1
        settled = min(cached.settled + kept, request.length - 1)
        for index in range(cached.settled // size, min(settled // size, len(request.block_keys))):
            self._filled[request.blocks[index]] = request.block_keys[index]
        cached.tentative = cached.tentative[settled - cached.settled : kept]
        cached.settled = settled
        return cached

    def _head_start(self, request: Request) -> int:
        """The leading blocks that it has computed for other requests, or can load."""
        if self._has_state:
            return 0  # it takes no snapshots of its state
        shared, keys = 0, request.block_keys[: (request.length - 1) // self._capacity.block_size]
        while shared < len(keys) and self._filled.get(request.blocks[shared]) == keys[shared]:
            shared += 1
        if self.store is None or (stored := self.store.stored(request)) <= shared:
            return shared
        for block in request.blocks[shared:stored]:
            self._filled.pop(block, None)
        loaded = self.store.load(request, shared)
        self._filled.update(zip(request.blocks[:loaded], keys))
        return loaded

    def _advance(self, unseen: dict[Request, list[int]]) -> None:
        """Runs one step over what fits of `unseen`; drafts for the requests that it finishes."""
        started, budget = time.perf_counter(), self._capacity.tokens
        spans: dict[Request, Span] = {}
        for request in list(unseen):
            if budget == 0:
                break
            tokens = unseen.pop(request)
            if rest := tokens[budget:]:
                unseen[request] = rest
            spans[request] = self._span(request, tokens[:budget], wants_draft=not rest)
            budget -= len(spans[request].tokens)
        step = list(spans.values())
        logits = self.runner.run(step, {})["logits"]
        if logits.shape[1] > self._target_vocab_size:
            logits[:, self._target_vocab_size :] = -torch.inf
        results = self._sampler(step, logits)
        rows = iter(logits)
        for (request, span), result in zip(spans.items(), results):
            row = next(rows) if span.num_outputs else None
            if row is not None and result.tokens:
                draw = self._sampler.next_draw(span, len(row))
                odds = confidence(row, result.tokens[0], draw)
                self._cached[request].ready.append((result.tokens[0], odds))
        self._costs.observe(self._capacity.tokens - budget, time.perf_counter() - started)

    def _span(self, request: Request, tokens: list[int], wants_draft: bool) -> Span:
        cached, size = self._cached[request], self._capacity.block_size
        start, sent = cached.end, cached.blocks_sent
        cached.tentative += tokens
        cached.blocks_sent = len(request.blocks)
        for block in request.blocks[start // size : (cached.end - 1) // size + 1]:
            self._filled.pop(block, None)
        # Ids past its vocabulary are the target's padding or extra special tokens: any id will do.
        known = [token if token < self.runner.model.vocab_size else 0 for token in tokens]
        # A large grammar would be compiled within the step, so its drafts go without.
        unmasked = (
            {"structured_outputs": None} if len(request.grammar or "") > 4 * SMALL_GRAMMAR else {}
        )
        new_request = (
            None if sent else request.new_request(logprobs=None, prompt_logprobs=None, **unmasked)
        )
        blocks = request.blocks[sent:]
        span = Span(request.slot, start, known, int(wants_draft), sent, blocks, new_request)
        span.unsettled = max(0, span.end - (request.length - 1))  # it may rerun the last token
        return span
