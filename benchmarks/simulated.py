"""The real scheduler and speculator, on stages that only take time."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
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


class Cluster:
    """`stage_seconds(stage, step)` and `draft_seconds(rows)` are all that it knows of machines."""

    def __init__(
        self,
        stages: int,
        link_seconds: float,
        stage_seconds: Callable[[int, Step], float],
        draft_seconds: Callable[[int], float] | None = None,
        run_ahead: bool = True,
    ) -> None:
        self.now, self.texts = 0.0, list[Text]()
        self.ran: list[list[Step]] = [[] for _ in range(stages)]
        speculation = None
        if draft_seconds:
            drafters = [ScriptedDrafter(self, draft_seconds), NgramDrafter(range(1, 5))]
            speculation = Speculation(AdaptiveSpeculator(drafters), 7, run_ahead)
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

    def write(self, *texts: Text) -> tuple[float, float]:
        """Runs the texts at once. Returns the time to the first token, and the time after it."""
        requests, began, first = [self._request(text) for text in texts], self.now, None
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.has_requests:  # as in Engine.step
            while not self._results and (step := self.scheduler.plan()):
                self.spend(self._run(0, step))
                self._pass_on(0, step)
            while not self._results:
                self.spend(self._events[0][0] - self.now)
            if self.scheduler.apply(*self._results.popleft()) and first is None:
                first = self.now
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

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def _run(self, stage: int, step: Step) -> float:
        self.ran[stage].append(step)
        step.busy_seconds.append(self._stage_seconds(stage, step))
        return step.busy_seconds[-1]

    def _pass_on(self, stage: int, step: Step) -> None:
        if stage < self._last:
            self._after(self._link_seconds, partial(self._arrive, stage + 1, step))
            return
        result = StepResult(step.number, list(map(self._sample, step.spans)), step.busy_seconds)
        self._last_samples.note(step, result.spans)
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


class ScriptedDrafter(Drafter):
    """Right where the text says so. Like a draft model, it pays for the tokens it has not seen."""

    def __init__(self, cluster: Cluster, seconds: Callable[[int], float]) -> None:
        self._cluster, self._seconds = cluster, seconds
        self._seen: dict[Request, int] = {}

    def offer(self, request: Request, limit: int) -> Offer:
        return Offer([FIRST] + [LATER] * (limit - 1), setup_seconds=self._setup(request))

    def round_seconds(self, requests: int) -> float:
        return self._seconds(requests) if requests else 0.0

    def propose(self, orders: dict[Request, int]) -> dict[Request, list[int]]:
        for depth in range(max(orders.values(), default=0)):
            self._cluster.spend(self._seconds(sum(count > depth for count in orders.values())))
        drafts = {}
        for request, count in orders.items():
            self._cluster.spend(self._setup(request))
            text, start = self._cluster.texts[request.noise_key], len(request.tokens)
            self._seen[request] = start + count - 1
            places = range(start, start + count)
            drafts[request] = [text.tokens[at] + (not text.agrees[at]) for at in places]
        return drafts

    def forget(self, request: Request) -> None:
        self._seen.pop(request, None)

    def _setup(self, request: Request) -> float:
        behind = len(request.tokens) - self._seen.get(request, 0)
        return self._seconds(behind) - self._seconds(2) if behind > 2 else 0.0
