"""Samples every output row of a step, and checks each span's guesses against the samples."""

import numpy as np
from torch import Tensor

from outrider.backends.base import DRAW, Backend
from outrider.sampling import logprobs
from outrider.sampling.grammar import GrammarError, Grammars, Matcher
from outrider.sampling.keys import position_key
from outrider.sampling.processors import edit_logits, edits_logits, mask_logits
from outrider.spans import Admission, Span, SpanResult


class Seat:
    """A request as the sampler knows it, with its tokens by position."""

    def __init__(self, request: Admission, context: int, grammars: Grammars | None) -> None:
        self.request = request
        self.edits_logits = edits_logits(request)
        self.history = np.empty(context, np.int64)
        self.history[: len(request.tokens)] = request.tokens
        wanted = request.params.structured_outputs
        lark = wanted.grammar if wanted else None  # the engine has turned every form into this
        self.matcher = Matcher(grammars, lark) if grammars and lark else None
        self.dead_ends: dict[int, str] = {}  # the latest span's positions that nothing can fill

    def write(self, span: Span) -> None:
        self.history[span.start : span.end] = span.tokens
        if self.matcher:
            self.matcher.rewind(max(0, span.start - self.request.prompt_length))
            self.dead_ends.clear()

    def constrain(self, row: Tensor, position: int) -> None:
        start = self.request.prompt_length
        if self.matcher and position >= start and not self.dead_ends:
            try:
                mask_logits(row, self.matcher.allowed(self.history[start:position]))
            except GrammarError as error:
                # Nearly always after a forbidden guess, which the sample before it contradicts:
                # then the row is void, and nobody hears of this.
                self.dead_ends[position] = str(error)


class Sampler:
    """Without `grammars` it applies no masks, which only a drafter can afford."""

    def __init__(self, ops: Backend, context: int, grammars: Grammars | None = None) -> None:
        self._grammars = grammars
        self._ops = ops
        self._context = context
        self._seats: dict[int, Seat] = {}

    def __call__(self, spans: list[Span], logits: Tensor) -> list[SpanResult]:
        """Edits `logits` in place."""
        draws: list[tuple[int, float, float, float, int]] = []
        raw: list[np.ndarray | None] = []
        for span in spans:
            seat, row = self._seat_of(span), len(draws)
            params, positions = seat.request.params, _predicted_positions(span)
            wanted = params.logprobs is not None or params.prompt_logprobs is not None
            raw.append(
                logprobs.log_softmax(self._ops, logits[row : row + len(positions)])
                if wanted
                else None
            )
            top_k = min(max(params.top_k, 0), logits.shape[1])
            for position in positions:
                if seat.edits_logits:
                    edit_logits(logits[len(draws)], seat.request, seat.history[:position])
                seat.constrain(logits[len(draws)], position)
                key = position_key(seat.request.noise_key, position)
                draws.append((key, params.temperature, params.top_p, params.min_p, top_k))
        samples = iter(self._ops.sample(logits, np.array(draws, DRAW)))
        return [
            self._result(span, [next(samples) for _ in range(span.num_outputs)], rows)
            for span, rows in zip(spans, raw)
        ]

    def _seat_of(self, span: Span) -> Seat:
        if span.admission:
            self._seats[span.seat] = Seat(span.admission, self._context, self._grammars)
        seat = self._seats[span.seat]
        seat.write(span)
        return seat

    def _result(self, span: Span, samples: list[int], raw: np.ndarray | None) -> SpanResult:
        seat, result = self._seats[span.seat], SpanResult([])
        params = seat.request.params
        for row, position in enumerate(_predicted_positions(span)):
            if position < seat.request.prompt_length:
                assert raw is not None and params.prompt_logprobs is not None
                given = int(seat.history[position])
                result.prompt_logprobs.append(
                    logprobs.report(raw[row], given, params.prompt_logprobs)
                )
                continue
            if position in seat.dead_ends:
                result.error = seat.dead_ends[position]
                break
            result.tokens.append(samples[row])
            if raw is not None and params.logprobs is not None:
                result.logprobs.append(logprobs.report(raw[row], samples[row], params.logprobs))
            if position < span.end and samples[row] != span.tokens[position - span.start]:
                break
        return result


def _predicted_positions(span: Span) -> range:
    return range(span.end - span.num_outputs + 1, span.end + 1)
