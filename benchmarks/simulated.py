"""The real scheduler and speculator, on stages that only take time."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from outrider import SamplingParams
from outrider.core.batch import Capacity
from outrider.core.request import Request
from outrider.core.spans import Span, SpanResult, Step, StepResult
from outrider.engine.scheduler import Scheduler, Speculation
from outrider.executor.stale import LastSamples, is_voided
from outrider.speculation.adaptive import AdaptiveSpeculator
from outrider.speculation.draft_model import FIRST, LATER
from outrider.speculation.drafter import Drafter, Offer
from outrider.speculation.ngram import NgramDrafter

CAPACITY = Capacity(tokens=512, slots=64, outputs=512, blocks=4096, block_size=16, context=8192)


@dataclass
class Text:
    """What the model writes, and where a draft model would have written the same."""

    tokens: list[int]
    prompt_length: int
    agrees: list[bool]
    confidences: list[float] = field(default_factory=list)  # the drafter's, if it tells them
    # Its odds for its second choice, and whether that is right
    seconds: list[tuple[float, bool]] = field(default_factory=list)


class Cluster:
    """`stage_seconds(stage, step)` and `draft_seconds(rows)` are all that it knows of machines.

    The engine sends only chains. To see what more would gain, a step here can also be charged a
    row for each second choice whose odds reach `branch_at`, and gains a token if one is right.
    """

    def __init__(
        self,
        stages: int,
        link_seconds: float,
        stage_seconds: Callable[[int, Step], float],
        draft_seconds: Callable[[int], float] | None = None,
        run_ahead: bool = True,
        branch_at: float = 1.0,
    ) -> None:
        self.now, self.texts = 0.0, list[Text]()
        self.ran: list[list[Step]] = [[] for _ in range(stages)]
        speculation = None
        if draft_seconds:
            drafters = [ScriptedDrafter(self, draft_seconds), NgramDrafter(range(1, 5))]
            speculator = AdaptiveSpeculator(drafters, depth=stages if run_ahead else 1)
            speculation = Speculation(speculator, 7, run_ahead)
        self.scheduler = Scheduler(CAPACITY, stages, False, speculation, lambda: self.now)
        self._last, self._link_seconds, self._stage_seconds = (
            stages - 1,
            link_seconds,
            stage_seconds,
        )
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._backlogs: list[deque[Step]] = [deque() for _ in range(stages)]
        self._busy: set[int] = set()
        self._results: deque[tuple[StepResult, float]] = deque()
        self._last_samples, self._in_slot = LastSamples(), dict[int, Text]()
        self._branch_at, self._branches = branch_at, dict[int, list[int]]()

    def write(self, *texts: Text) -> tuple[float, float]:
        """Runs the texts at once. Returns the time to the first token, and the time after it."""
        requests, began, first = [self._request(text) for text in texts], self.now, None
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.has_requests:  # as in Engine.step
            while not self._results and (step := self.scheduler.plan()):
                self._branches[step.number] = self._branch(requests[0], step)
                self.spend(self._run(0, step))
                self._pass_on(0, step)
            while not self._results:
                self.spend(self._events[0][0] - self.now)
            if self.scheduler.apply(*self._results.popleft()) and first is None:
                first = self.now
            if self._branch_at < 1 and first:  # the row of a second choice that held is cached
                requests[0].sent = max(requests[0].sent, requests[0].length - 1)
        assert [request.tokens for request in requests] == [text.tokens for text in texts]
        return first - began, self.now - first

    def spend(self, seconds: float) -> None:
        """The first stage is busy for this long, while the others go on."""
        until = self.now + seconds
        while self._events and self._events[0][0] <= until + 1e-12:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = until

    def _request(self, text: Text) -> Request:
        self.texts.append(text)
        params = SamplingParams(max_tokens=len(text.tokens) - text.prompt_length)
        prompt = text.tokens[: text.prompt_length]
        return Request(prompt, params, len(self.texts) - 1, (), CAPACITY.context)

    def _branch(self, request: Request, step: Step) -> list[int]:
        """The positions of a lone request's drafts at which a second choice goes too."""
        if self._branch_at == 1 or not step.spans:
            return []
        text, footing, found = self.texts[request.noise_key], 1.0, []
        for at in range(request.length, step.spans[0].end):
            if at >= step.spans[0].start and footing * text.seconds[at][0] >= self._branch_at:
                found.append(at)
            footing *= text.confidences[at]
        return found

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def _run(self, stage: int, step: Step) -> float:
        self.ran[stage].append(step)
        more = Span(0, 0, [0] * len(self._branches[step.number]), 0, 0, [])
        step.busy_seconds.append(self._stage_seconds(stage, Step(0, [*step.spans, more])))
        return step.busy_seconds[-1]

    def _pass_on(self, stage: int, step: Step) -> None:
        if stage < self._last:
            self._after(self._link_seconds, partial(self._arrive, stage + 1, step))
            return
        result = StepResult(step.number, list(map(self._sample, step.spans)), step.busy_seconds)
        self._last_samples.note(step, result.spans)
        if self._branch_at < 1:
            self._follow_branch(step.spans[0], result.spans[0].tokens)
        self._after(self._link_seconds, lambda: self._results.append((result, self.now)))

    def _arrive(self, stage: int, step: Step) -> None:
        self._backlogs[stage].append(step)
        self._work(stage)

    def _work(self, stage: int) -> None:
        backlog = self._backlogs[stage]
        while backlog and stage not in self._busy:
            step = backlog.popleft()
            if is_voided(step, backlog) or (
                stage == self._last and self._last_samples.rules_out(step)
            ):
                continue
            self._busy.add(stage)
            self._after(self._run(stage, step), partial(self._finish, stage, step))

    def _finish(self, stage: int, step: Step) -> None:
        self._busy.remove(stage)
        self._pass_on(stage, step)
        self._work(stage)

    def _sample(self, span: Span) -> SpanResult:
        if span.new_request:
            self._in_slot[span.slot] = self.texts[span.new_request.noise_key]
        truth, samples = self._in_slot[span.slot].tokens, []
        for position in range(span.end - span.num_outputs, span.end):
            if samples and samples[-1] != span.tokens[position - span.start]:
                break
            samples.append(truth[position + 1])
        return SpanResult(samples)

    def _follow_branch(self, span: Span, samples: list[int]) -> None:
        text, at = self._in_slot[span.slot], span.end - span.num_outputs + len(samples)
        request = next(iter(self.scheduler.cache_manager.running))
        is_missed = request.tokens[at : at + 1] not in ([], samples[-1:])
        was_sent = any(at in self._branches[step.number] for step in self._unanswered())
        if is_missed and was_sent and text.seconds[at][1]:
            samples += text.tokens[at + 1 : at + 2]

    def _unanswered(self) -> list[Step]:
        """A branch may be in the step behind, which is then counted as if it came as soon."""
        return [sent.step for sent in self.scheduler._in_flight]


class ScriptedDrafter(Drafter):
    """Right where the text says so. Like a draft model, it pays for the tokens it has not seen."""

    def __init__(self, cluster: Cluster, seconds: Callable[[int], float]) -> None:
        self._cluster, self._seconds = cluster, seconds
        self._made: dict[Request, tuple[int, list[int]]] = {}  # its last chain, by its position

    @property
    def extends(self) -> bool:
        return all(text.confidences for text in self._cluster.texts)

    def offer(self, request: Request, limit: int) -> Offer:
        offer = Offer([FIRST] + [LATER] * (limit - 1), setup_seconds=self._setup(request))
        if self.extends:
            text, start = self._cluster.texts[request.noise_key], len(request.tokens)
            count = min(limit, self._ready(request))
            offer.ready, offer.confidences = (
                self._drafts(request, count),
                text.confidences[start : start + count],
            )
        return offer

    def round_seconds(self, requests: int, depth: int = 0) -> float:
        return self._seconds(requests) if requests else 0.0

    def extend(self, requests: list[Request]) -> None:
        self._cluster.spend(self._seconds(len(requests)) + sum(map(self._setup, requests)))
        for request in requests:
            # The token before them tells whether the drafts still follow the request.
            drafts = self._drafts(request, self._ready(request) + 1)
            self._made[request] = len(request.tokens) - 1, [request.tokens[-1], *drafts]

    def propose(self, orders: dict[Request, int]) -> dict[Request, list[int]]:
        while short := [each for each, count in orders.items() if self._ready(each) < count]:
            self.extend(short)
        return {request: self._drafts(request, count) for request, count in orders.items()}

    def forget(self, request: Request) -> None:
        self._made.pop(request, None)

    def _ready(self, request: Request) -> int:
        start, chain = self._made.get(request, (0, []))
        since = request.tokens[start:]
        return len(chain) - len(since) if since and chain[: len(since)] == since else 0

    def _drafts(self, request: Request, count: int) -> list[int]:
        text, start = self._cluster.texts[request.noise_key], len(request.tokens)
        return [text.tokens[at] + (not text.agrees[at]) for at in range(start, start + count)]

    def _setup(self, request: Request) -> float:
        start, chain = self._made.get(request, (0, [0]))
        behind = len(request.tokens) - (start + len(chain) - 1)
        return self._seconds(behind) - self._seconds(2) if behind > 2 else 0.0
