"""Plans steps, and decides from their results what is true. Plain Python, with no tensors."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from outrider.core.batch import Capacity
from outrider.core.request import Request
from outrider.core.spans import MAX_SCORED_ROWS, PENDING, Span, SpanResult, Step, StepResult
from outrider.engine.cache_manager import CacheManager
from outrider.engine.chunks import ChunkSizer
from outrider.engine.grammar_gate import GrammarGate
from outrider.kv_transfer.scheduler import OpenStore, Transfers
from outrider.outputs import Stats
from outrider.speculation.speculator import Drafts, Speculator

# Tokens, cached ones too, of the requests that begin in one step. Each is hashed and sent.
MOST_ADMITTED = 1 << 17


class Speculation(NamedTuple):
    speculator: Speculator
    max_drafts: int
    run_ahead: bool
    lookahead: int = 0  # tokens after a position that the drafter's cache row for it depends on
    block_rows: int = 0  # that the drafter takes in the cache, if it drafts in blocks


class SentSpan(NamedTuple):
    """A span in the pipeline. Its result counts only if the request's epoch is still the same."""

    request: Request
    epoch: int
    span: Span
    num_drafts: int

    @property
    def is_void(self) -> bool:
        return self.epoch != self.request.epoch


class SentStep(NamedTuple):
    """A step in the pipeline."""

    step: Step
    spans: list[SentSpan]
    at: float
    was_alone: bool  # no step was in front of it

    @property
    def is_stale(self) -> bool:
        return self.step.ahead and all(sent_span.is_void for sent_span in self.spans)


@dataclass
class StepPlan:
    """A step in the making."""

    budget: int
    held_for_drafts: int = 0
    decodes: list[Request] = field(default_factory=list)
    chunks: dict[Request, int] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        stages: int,
        share_prefixes: bool,
        speculation: Speculation | None = None,
        clock: Callable[[], float] = time.perf_counter,
        store: OpenStore | None = None,
        is_asynchronous: bool = False,
    ) -> None:
        """`is_asynchronous` says that the first stage runs a step while the caller goes on."""
        positions = speculation.max_drafts if speculation else 0
        self.stats = Stats(
            draft_tokens_by_position=[0] * positions,
            accepted_tokens_by_position=[0] * positions,
            stage_busy_seconds=[0.0] * stages,
        )
        lookahead = speculation.lookahead if speculation else 0
        self.transfers = Transfers(store, self.stats) if store else None
        self.cache_manager = CacheManager(
            capacity, share_prefixes, lookahead, self.stats, self._forget, self.transfers
        )
        self.capacity, self._max_tokens = capacity, capacity.tokens
        self._stages = stages
        self._speculation = speculation
        # With a drafter, not even the next step's positions are known until this one has ended.
        self._prepares_early = is_asynchronous and stages == 1 and speculation is None
        self._numbers, self._gate = count(), GrammarGate()
        self._in_flight: deque[SentStep] = deque()
        self._voids: list[int] = []  # for the next step to announce
        self._chunks = ChunkSizer(stages, capacity.tokens)
        self._clock = clock
        self._link_seconds = 0.0
        self.longest_pause: float | None = None  # that prompts should cause a reply, in seconds

    @property
    def has_requests(self) -> bool:
        return bool(self.cache_manager.running or self.num_waiting)

    @property
    def num_waiting(self) -> int:
        return len(self.cache_manager.waiting) + len(self._gate)

    def add(self, request: Request) -> None:
        if not self._gate.holds(request):
            self.cache_manager.waiting.add(request)

    def abort(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish("abort")
            if not self._gate.remove(request):
                self.cache_manager.remove(request)

    def abort_all(self) -> None:
        manager = self.cache_manager
        for request in [*manager.running, *manager.waiting, *self._gate.requests]:
            self.abort(request)
        self.abandon_steps()

    def plan(self) -> Step | None:
        """The next step, if there is room and work for one. Decodes come first."""
        if len(self._in_flight) >= self._depth():
            return None
        plan = StepPlan(self._max_tokens)
        self.cache_manager.make_way()
        self.cache_manager.slide_prompts()
        self._add_decodes(plan)
        self._add_prompt_chunks(plan)
        sent = [*self._speculate(plan), *map(self._chunk, plan.chunks.items())]
        if not sent and (self._in_flight or not self._gate):
            return None  # or else an empty step asks after a grammar
        spans = [each.span for each in sent]
        ahead = bool(sent) and not (plan.decodes or plan.chunks)
        step, self._voids = Step(next(self._numbers), spans, [], ahead, self._voids), []
        step.grammar = None if ahead else self._gate.next_order()
        self._in_flight.append(SentStep(step, sent, self._clock(), not self._in_flight))
        return step

    def stop_drafting(self) -> None:
        """Only while it has no requests."""
        self._speculation = None

    def await_store(self) -> bool:
        """If no step is in flight, and none can be before a lookup ends, waits a little for it."""
        if self.transfers is None or self._in_flight:
            return False
        self.transfers.await_lookup(
            self.cache_manager.waiting.candidates(self.cache_manager.running)
        )
        return True

    def abandon_steps(self) -> None:
        """After an interruption: nothing in flight is awaited, so whoever was in it starts anew."""
        self._in_flight.clear()
        self._gate.send_again()
        if snapshots := self.cache_manager.snapshots.pool:
            snapshots.clear()  # some may never have been taken
        for request in reversed(list(self.cache_manager.running)):
            self.cache_manager.restart(request)

    def start_over(self) -> None:
        """After a stage was lost, and its cache with it."""
        self.abandon_steps()
        self.cache_manager.forget_prefixes()

    def apply(self, result: StepResult, arrived_at: float = 0.0) -> list[Request]:
        """Takes in the oldest step's result. Returns the requests that grew or ended."""
        for stage, seconds in enumerate(result.busy_seconds):
            self.stats.stage_busy_seconds[stage] += seconds
        if self.transfers:
            self.transfers.note(result.store_errors)
        if not self._in_flight or self._in_flight[0].step.number != result.number:
            return []  # stale or abandoned
        sent = self._in_flight.popleft()
        for request in self._gate.release(result.prepared):
            self.cache_manager.waiting.add(request)
        if not sent.spans:
            return []
        self.stats.steps += 1
        self._learn_costs(sent, result, arrived_at)
        grown = []
        for sent_span, outcome in zip(sent.spans, result.spans, strict=True):
            if sent_span.is_void:
                continue
            if outcome.first_bad is not None:
                self.cache_manager.fall_back(sent_span.request, outcome.first_bad)
                continue
            self._apply_span(sent_span, outcome)
            if outcome.tokens or outcome.error:
                grown.append(sent_span.request)
        if stale := [each.step.number for each in self._in_flight if each.is_stale]:
            self._in_flight = deque(each for each in self._in_flight if not each.is_stale)
            self._voids += stale
        return grown

    def _depth(self) -> int:
        """A step for each stage. While no reply is held up by it, prompt chunks may queue too,
        which hides the links' delay."""
        if self._stages == 1:
            return 1 + self._prepares_early
        only_prompts = all(each.is_prefilling for each in self.cache_manager.running)
        return self._stages * (1 + only_prompts)

    def _learn_costs(self, sent: SentStep, result: StepResult, arrived_at: float) -> None:
        if self.transfers and any(span.may_wait for span in sent.step.spans):
            return
        busy = result.busy_seconds
        if sent.was_alone:  # so the time that no stage accounts for went to the links
            self._link_seconds = max(0.0, arrived_at - sent.at - sum(busy))
        verifying = sum(busy) - sum(seconds for _, seconds in result.draft_rounds)
        if any(each.span.end <= each.request.prefill_end for each in sent.spans):
            self._chunks.note_pace(sent.step.num_tokens, verifying)
        if all(each.span.end <= each.request.prefill_end for each in sent.spans):
            self._chunks.observe(sent.step.spans, verifying)
        if self._speculation:
            speculator = self._speculation.speculator
            speculator.observe(sent.step.num_tokens, verifying + self._link_seconds, busy[0])
            speculator.drafter.observe_rounds(result.draft_rounds)

    def _add_decodes(self, plan: StepPlan) -> None:
        decoding = [each for each in self.cache_manager.running if not each.is_prefilling]
        # An even share: one big step would leave the other stages idle.
        rows_each, speculation = 1, self._speculation
        if speculation and not speculation.speculator.yields_to_prompts:
            rows_each = min(plan.budget, 1 + speculation.max_drafts)
        share = min(plan.budget // rows_each, -(-len(decoding) // self._stages))
        for request in decoding:
            if len(plan.decodes) < share and self._has_next_row(request):
                plan.decodes.append(request)
        plan.decodes = [each for each in plan.decodes if each in self.cache_manager.running]
        plan.budget -= len(plan.decodes)
        plan.held_for_drafts = len(plan.decodes) * (rows_each - 1)

    def _has_next_row(self, request: Request) -> bool:
        """Whether it has a token to run, and a place in the cache for it."""
        cache_manager, rows = self.cache_manager, request.length + 1
        if request.sent < request.length:
            cache_manager.make_room(request, request.length)
            return request in cache_manager.running
        goes_on = (
            self._prepares_early and request in cache_manager.running and rows < request.max_length
        )
        if goes_on and cache_manager.reserve(request, rows) == rows:
            request.tokens.append(PENDING)
        return goes_on and request.num_drafts > 0

    def _add_prompt_chunks(self, plan: StepPlan) -> None:
        prefilling = [each for each in self.cache_manager.running if each.is_prefilling]
        pending = sum(each.prefill_end - each.sent for each in prefilling)
        full, admitted = self._stages * self._max_tokens, 0
        # Short ones come in beyond what fills the pipeline, up to as much again.
        short = sum(
            left for x in prefilling if (left := x.prefill_end - x.sent) <= self._max_tokens
        )
        while (
            short < full
            and admitted < MOST_ADMITTED
            and (new := self.cache_manager.admit_next(pending >= full))
        ):
            prefilling.append(new)
            pending += (left := new.prefill_end - new.sent)
            admitted += new.length
            short += left * (left <= self._max_tokens)
        prefilling.sort(key=lambda x: (x.priority, x.prefill_end - x.sent > self._max_tokens))
        positions = [range(each.sent, each.prefill_end) for each in prefilling]
        share = min(self._chunks.next_size(positions), plan.budget - plan.held_for_drafts)
        if positions and self.longest_pause and len(self.cache_manager.running) > len(prefilling):
            share = min(share, self._chunks.most_within(self.longest_pause))
        scores = MAX_SCORED_ROWS
        for request in prefilling:
            # State can only be copied between spans.
            pause = self.cache_manager.snapshots.next_due(request, request.sent + 1)
            size = min(share, (pause or request.prefill_end) - request.sent)
            if request.needs_prompt_scores:
                size = min(size, scores)
                scores -= size
            size = self.cache_manager.reserve(request, request.sent + size) - request.sent
            if size:
                plan.chunks[request] = size
                share -= size
                plan.budget -= size

    def _speculate(self, plan: StepPlan) -> list[SentSpan]:
        """The step's decodes with their drafts. An empty step may run ahead on drafts alone."""
        if self._speculation is None:
            return [self._decode(request, []) for request in plan.decodes]
        rows = self._max_tokens - plan.budget
        candidates = plan.decodes
        if rows == 0 and self._speculation.run_ahead:
            candidates = [
                each
                for each in self.cache_manager.running
                if each.num_generated and not each.is_prefilling
            ]
        limits: dict[Request, int] = {}
        for index, request in enumerate(candidates):
            fair_share = -(-plan.budget // (len(candidates) - index))
            most, start = min(self._speculation.max_drafts, fair_share), len(request.tokens)
            # The last token of a completion needs no row, and drafts never preempt anyone.
            end = self.cache_manager.reserve(request, min(start + most, request.max_length - 1))
            if end > start:
                limits[request] = end - start
                plan.budget -= end - start
        drafts = self._draft(self._speculation.speculator, limits, rows) if limits else {}
        return [
            self._decode(request, drafts.get(request, []))
            for request in candidates
            if rows or drafts.get(request)
        ]

    def _draft(self, speculator: Speculator, limits: dict[Request, int], rows: int) -> Drafts:
        if rows:
            return speculator.draft(limits, rows)
        oldest = self._in_flight[0]
        return speculator.draft_ahead(limits, oldest.step.num_tokens, self._clock() - oldest.at)

    def _decode(self, request: Request, drafts: list[int]) -> SentSpan:
        request.tokens += drafts
        size = len(request.tokens) - request.sent
        return self._send(request, size, num_outputs=size, num_drafts=len(drafts))

    def _chunk(self, chunk: tuple[Request, int]) -> SentSpan:
        request, size = chunk
        is_last = request.sent + size == request.prefill_end
        sent_span = self._send(request, size, size if request.needs_prompt_scores else int(is_last))
        if self.transfers:
            is_due = self.cache_manager.snapshots.next_due(request, request.sent) == request.sent
            self.transfers.attach(request, sent_span.span, is_due)
        return sent_span

    def _send(self, request: Request, size: int, num_outputs: int, num_drafts: int = 0) -> SentSpan:
        start, known_blocks = request.sent, request.blocks_sent
        drafts_wanted = self._order_drafts(request, start + size)
        span = Span(
            request.slot,
            start,
            request.tokens[start : start + size],
            num_outputs,
            known_blocks,
            request.blocks[known_blocks:],
            None if known_blocks else request.new_request(),
            drafts_wanted,
        )
        if self._speculation:  # without one, a token past the accepted ones is PENDING, and final
            span.unsettled = max(0, span.end - request.length)
        is_loading = self.transfers and self.transfers.is_loading(request)
        self.cache_manager.snapshots.attach(request, span, is_sound=not is_loading)
        span.first_new_window_block = request.window_blocks_sent
        span.new_window_blocks = request.window_blocks[request.window_blocks_sent :]
        if request.embeddings is not None:
            span.embeddings = bytearray(request.embeddings[start : span.end].tobytes()) or None
        request.sent = span.end
        if num_drafts < size:  # a span sent ahead may be dropped, so its new blocks go again
            request.blocks_sent = len(request.blocks)
            request.window_blocks_sent = len(request.window_blocks)
        return SentSpan(request, request.epoch, span, num_drafts)

    def _order_drafts(self, request: Request, end: int) -> int:
        """For a drafter on the last stage. Each of its drafts but the last takes a cache row."""
        if self._speculation is None or end < request.prefill_end:
            return 0
        wanted = self._speculation.speculator.drafter.drafts_wanted(request)
        # If all the span's drafts hold, the new ones start from its very end.
        if wanted and (block := self._speculation.block_rows):
            is_due = end < request.max_length - 2 and end + block <= self.capacity.context
            fits = is_due and self.cache_manager.reserve(request, end + block) == end + block
            return wanted if fits else 0
        rows = min(end + wanted - 1, request.max_length - 2)
        return max(0, self.cache_manager.reserve(request, rows) - end + 1)

    def _apply_span(self, sent_span: SentSpan, outcome: SpanResult) -> None:
        request, span = sent_span.request, sent_span.span
        if self.transfers and span.start < request.prefill_end:
            self.cache_manager.count_hit(request, span.start)
            self.transfers.confirm(request, span)
        # After a preemption, some of the prompt is scored for the second time.
        request.prompt_logprobs += outcome.prompt_logprobs[
            len(request.prompt_logprobs) - span.start :
        ]
        for index, token in enumerate(outcome.tokens):
            if request.tokens[-1] == PENDING:
                request.tokens[-1] = token
            request.accept(token, outcome.logprobs[index] if outcome.logprobs else None)
            self.stats.generated_tokens += 1
            if request.finish_reason:
                break
        if outcome.error and not request.finish_reason:
            request.finish("error", outcome.error)
        if sent_span.num_drafts:
            self._count_drafts(sent_span)
        self.cache_manager.advance(request, min(span.end, request.length - 1))
        self.cache_manager.snapshots.confirm(request, span)
        if request.finish_reason:
            self.cache_manager.remove(request)
        elif self._speculation and outcome.tokens:
            self._speculation.speculator.drafter.receive(
                request, outcome.drafts, outcome.confidences
            )

    def _count_drafts(self, sent_span: SentSpan) -> None:
        stats, request, span = self.stats, sent_span.request, sent_span.span
        first = span.end - sent_span.num_drafts
        written = request.tokens[first : min(span.end, request.length)]
        accepted = sum(a == b for a, b in zip(written, span.tokens[first - span.start :]))
        request.drafted.update(range(first, first + accepted))
        request.num_drafted += sent_span.num_drafts
        stats.draft_rounds += 1
        stats.draft_tokens += sent_span.num_drafts
        stats.accepted_tokens += accepted
        for position in range(sent_span.num_drafts):
            stats.draft_tokens_by_position[position] += 1
            stats.accepted_tokens_by_position[position] += position < accepted

    def _forget(self, request: Request) -> None:
        if self._speculation:
            self._speculation.speculator.forget(request)
