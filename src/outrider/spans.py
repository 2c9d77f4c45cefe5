"""What the scheduler asks of the stages, and what the last one answers."""

import msgspec

from outrider.outputs import TokenLogprobs
from outrider.sampling_params import SamplingParams

# A row of logits is as wide as the vocabulary, so a step scores only this many prompt tokens.
MAX_SCORED_ROWS = 128


class Admission(msgspec.Struct):
    """All that the sampler needs of a request. It comes with the first span in a seat."""

    params: SamplingParams
    noise_key: int
    tokens: list[int]
    prompt_length: int
    stop_ids: list[int]


class Span(msgspec.Struct, array_like=True):
    """Run `tokens` from position `start`: a prompt chunk, a decode step or a verification.

    Stages file what they know of a request under its seat, by position. A span overwrites
    whatever a wrong guess, or the seat's last holder, left there.
    """

    seat: int
    start: int
    tokens: list[int]
    num_outputs: int  # how many of the last rows need logits
    first_new_block: int  # only the block table's growth travels
    new_blocks: list[int]
    admission: Admission | None = None
    num_drafts: int = 0  # for a drafter on the last stage to make, after the last sample
    restore: int | None = None  # a snapshot to fill the seat's rings from, before the span
    snapshot: int | None = None  # where to copy them after it
    embeddings: bytearray | None = None  # float32 rows that stand in for the leading tokens

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class SpanResult(msgspec.Struct, array_like=True):
    """The samples after each output row, up to the first that contradicts the span's guesses."""

    tokens: list[int]
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []
    error: str | None = None  # why the request's grammar has no way on after `tokens`
    drafts: list[int] = []


class Step(msgspec.Struct, array_like=True):
    number: int
    spans: list[Span]
    busy_seconds: list[float] = []  # each stage adds its own
    ahead: bool = False  # it holds only guesses, and may be dropped once they are known to be wrong
    voids: list[int] = []  # earlier such steps that are now known to be

    @property
    def num_tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)


class StepResult(msgspec.Struct, array_like=True):
    number: int
    spans: list[SpanResult]
    busy_seconds: list[float]
    draft_rounds: list[tuple[int, float]] = []  # their requests, and their share of the busy time
