"""What stages can tell of a step that was planned before the one in front of it had ended."""

from collections.abc import Iterable

from outrider.core.spans import PENDING, SpanResult, Step


def is_voided(step: Step, waiting: Iterable[Step]) -> bool:
    """It rests on a wrong draft. Any stage knows once the next real step is queueing behind it."""
    return step.ahead and any(step.number in later.voids for later in waiting)


class LastSamples:
    """The last stage knows sooner, as it drew the samples itself."""

    def __init__(self) -> None:
        self._next_tokens: dict[int, int | None] = {}  # by slot; None after a miss

    def rules_out(self, step: Step) -> bool:
        stale = step.ahead and all(
            self._next_tokens.get(span.slot) != span.tokens[0] for span in step.spans
        )
        if stale:
            self._next_tokens |= dict.fromkeys(span.slot for span in step.spans)
        return stale

    def fill_in(self, step: Step) -> None:
        for span in step.spans:
            if span.tokens[0] == PENDING:  # with no sample, the request has ended: any id will do
                span.tokens[0] = self._next_tokens[span.slot] or 0

    def note(self, step: Step, results: list[SpanResult]) -> None:
        for span, result in zip(step.spans, results):
            held = len(result.tokens) + len(result.prompt_logprobs) >= span.num_outputs
            self._next_tokens[span.slot] = result.tokens[-1] if held and result.tokens else None
