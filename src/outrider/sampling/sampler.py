"""Samples every output row of a step, and checks each span's drafts against the samples."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from outrider.core.spans import NewRequest, Span, SpanResult, Step
from outrider.ops.interface import Ops
from outrider.ops.types import DRAW
from outrider.sampling import logprobs
from outrider.sampling.budget import ThoughtBudget
from outrider.sampling.grammar import GrammarError, Grammars, Matcher
from outrider.sampling.keys import position_key
from outrider.sampling.processors import edit_logits, edits_logits, mask_logits

Draw = tuple[int, float, float, float, int]  # the fields of a DRAW
IDLE_WAIT_SECONDS = 0.02  # for a grammar, in a step that has nothing else to do
LEAST_TOP_P = 1e-9  # which keeps only the likeliest token


class Slot:
    """A request as the sampler knows it, with its tokens by position."""

    def __init__(self, request: NewRequest, context: int, grammars: Grammars | None) -> None:
        self.request = request
        self.edits_logits = edits_logits(request)
        self.history = np.empty(context, np.int64)
        self.history[: len(request.tokens)] = request.tokens
        wanted = request.params.structured_outputs
        lark = wanted.grammar if wanted else None  # the engine has turned every form into this
        self.matcher = Matcher(grammars, grammars.compiled(lark)) if grammars and lark else None
        self.budget = None
        if (
            grammars
            and request.thought
            and (most := request.params.thinking_token_budget) is not None
        ):
            self.budget = ThoughtBudget(request.thought, most, grammars.tokenizer)
        self.dead_ends: dict[int, str] = {}  # grammar errors in the latest span, by position

    @property
    def reads_history(self) -> bool:
        """Whether the host has to know a row's position and earlier tokens to sample it."""
        return self.edits_logits or self.matcher is not None or self.budget is not None

    def write(self, span: Span) -> None:
        self.history[span.start : span.end] = span.tokens
        if self.matcher:
            self.matcher.rewind(max(0, span.start - self.request.prompt_length))
            self.dead_ends.clear()

    def draw(self, position: int, vocabulary: int) -> Draw:
        params, key = self.request.params, position_key(self.request.noise_key, position)
        top_k = min(max(params.top_k, 0), vocabulary)
        return key, params.temperature, params.top_p or LEAST_TOP_P, params.min_p, top_k

    def edit(self, row: Tensor, position: int) -> None:
        if self.edits_logits:
            edit_logits(row, self.request, self.history[:position])
        start = self.request.prompt_length
        if self.budget and (forced := self.budget.forced(self.history[start:position])) is not None:
            row.fill_(-math.inf)[forced : forced + 1] = 0
        if self.matcher and position >= start and not self.dead_ends:
            try:
                mask_logits(row, self.matcher.allowed(self.history[start:position]))
            except GrammarError as error:
                # Nearly always this row follows a draft that the grammar forbids. That draft is
                # then rejected, and the error is never reported.
                self.dead_ends[position] = str(error)


NO_TOKEN = -1
NOT_FINITE = (
    "the model's logits are not finite: its weights are damaged, or its activations overflow "
    "(try another dtype or kv_cache_dtype)"
)


class Samples:
    """A token for each output row. The host does not wait for them until it asks for results."""

    def __init__(self, tokens: Tensor, judge: Callable[[list[int]], list[SpanResult]]) -> None:
        self.tokens = tokens
        self._judge = judge
        self._results: list[SpanResult] | None = None

    def results(self) -> list[SpanResult]:
        """Has to be called before the sampler's next step."""
        if self._results is None:
            self._results = self._judge(self.tokens.tolist())
        return self._results


class Sampler:
    """Without `grammars` it applies no masks, which only a drafter can afford."""

    def __init__(self, ops: Ops, context: int, grammars: Grammars | None = None) -> None:
        self._grammars = grammars
        self._ops = ops
        self._context = context
        self._slots: dict[int, Slot] = {}

    def __call__(self, spans: list[Span], logits: Tensor) -> list[SpanResult]:
        return self.draw(spans, logits).results()

    def draw(self, spans: list[Span], logits: Tensor) -> Samples:
        """Edits `logits` in place."""
        # NumPy's small operations cost a fraction of PyTorch's. Both pass a NaN on.
        peaks = logits.numpy().max(1) if logits.is_cpu else logits.amax(1)
        draws: list[Draw] = []
        raw: list[np.ndarray | None] = []
        for span in spans:
            slot, row = self._slot_of(span), len(draws)
            params, positions = slot.request.params, _predicted_positions(span)
            wanted = params.logprobs is not None or params.prompt_logprobs is not None
            rows = slice(row, row + len(positions))
            raw.append(logprobs.log_softmax(self._ops, logits[rows]) if wanted else None)
            for position in positions:
                if slot.reads_history:
                    slot.edit(logits[len(draws)], position)
                draws.append(slot.draw(position, logits.shape[1]))

        def judge(tokens: list[int]) -> list[SpanResult]:
            samples = (
                x if math.isfinite(peak) else NO_TOKEN for x, peak in zip(tokens, peaks.tolist())
            )
            return [
                self._result(span, [next(samples) for _ in range(span.num_outputs)], rows)
                for span, rows in zip(spans, raw)
            ]

        return Samples(self._ops.sample_on_device(logits, np.array(draws, DRAW)), judge)

    def next_draw(self, span: Span, vocabulary: int) -> Draw:
        """How the token after a span was sampled."""
        return self._slots[span.slot].draw(span.end, vocabulary)

    def prepare(self, step: Step) -> int:
        """Starts on the step's new grammar. Returns the ticket of the last that is ready."""
        if not self._grammars:
            return 0
        if step.grammar:
            self._grammars.prepare(*step.grammar)
        return self._grammars.last_prepared(0 if step.spans else IDLE_WAIT_SECONDS)

    def _slot_of(self, span: Span) -> Slot:
        if span.new_request:
            self._slots[span.slot] = Slot(span.new_request, self._context, self._grammars)
        slot = self._slots[span.slot]
        slot.write(span)
        return slot

    def _result(self, span: Span, samples: list[int], raw: np.ndarray | None) -> SpanResult:
        slot, result = self._slots[span.slot], SpanResult([])
        params = slot.request.params
        for row, position in enumerate(_predicted_positions(span)):
            if samples[row] == NO_TOKEN:
                result.error = NOT_FINITE
                break
            if position < slot.request.prompt_length:
                assert raw is not None and params.prompt_logprobs is not None
                given = int(slot.history[position])
                scores = logprobs.report(raw[row], given, params.prompt_logprobs)
                result.prompt_logprobs.append(scores)
                continue
            if position in slot.dead_ends:
                result.error = slot.dead_ends[position]
                break
            result.tokens.append(samples[row])
            if raw is not None and params.logprobs is not None:
                result.logprobs.append(logprobs.report(raw[row], samples[row], params.logprobs))
            if position < span.end and samples[row] != span.tokens[position - span.start]:
                break
        return result


def _predicted_positions(span: Span) -> range:
    return range(span.end - span.num_outputs + 1, span.end + 1)
