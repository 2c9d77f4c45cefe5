"""What the scheduler asks of the stages, and what the last one answers."""

from typing import Literal

import msgspec
import numpy as np

from outrider.core.text import Thought
from outrider.outputs import TokenLogprobs
from outrider.sampling_params import SamplingParams

# A row of logits is as wide as the vocabulary, so a step scores only this many prompt tokens.
MAX_SCORED_ROWS = 128
# In a step that is prepared early, this stands for what the step before it samples.
PENDING = -1
BIAS = np.dtype([("token", "<i4"), ("bias", "<f4")])


class NewRequest(msgspec.Struct):
    """All that the sampler needs of a request. It comes with the first span in a slot."""

    params: SamplingParams
    noise_key: int
    tokens: list[int]
    prompt_length: int
    stop_ids: list[int]
    thought: Thought | None = None  # if it has a budget
    biases: bytes = b""  # logit_bias, which would be slow to check again for each choice


# How the cache manager tracks a cache: in blocks that last as long as the request, in blocks that
# last while they are in the attention window, or as a fixed amount for each slot.
CacheGroup = Literal["paged", "window", "state"]


class Run(msgspec.Struct, array_like=True, frozen=True):
    """The blocks of a prompt, from `first` up to `stop`, that a store keeps in one entry."""

    first: int
    stop: int
    key: bytes  # of the last


class Piece(msgspec.Struct, array_like=True):
    """Some or all of a stored run, and where it is in the caches of one group. State is stored as
    it stands after a run's last block, and its one place is a slot."""

    model: int  # 0 is the target, and 1 its drafter
    group: CacheGroup
    run: Run
    first_block: int
    places: list[int]
    keys: list[bytes] = []  # of each block, if a save is to record which run holds them


class Transfer(msgspec.Struct, array_like=True):
    """What each layer takes from a store before it runs a span, and gives to it after."""

    loads: list[Piece]
    saves: list[Piece]
    waits: bool = False  # the prompt's first token is held back until its saves have arrived
    first_bad: int | None = None  # the first block that some stage could not load

    def fail(self, block: int) -> None:
        self.first_bad = block if self.first_bad is None else min(self.first_bad, block)


class Span(msgspec.Struct, array_like=True):
    """Run `tokens` from position `start`: a prompt chunk, a decode step or a verification.

    Stages file what they know of a request under its slot, by position. A span overwrites
    whatever a wrong draft, or the slot's last holder, left there.
    """

    slot: int
    start: int
    tokens: list[int]
    num_outputs: int  # how many of the last rows need logits
    first_new_block: int  # only the block table's growth travels
    new_blocks: list[int]
    new_request: NewRequest | None = None
    drafts_wanted: int = 0  # for a drafter on the last stage to make, after the last sample
    restore: int | None = None  # a snapshot to fill the slot's state from, before the span
    snapshot: int | None = None  # where to copy the state, as it is at `settled`
    embeddings: bytearray | None = None  # float32 rows that stand in for the leading tokens
    transfer: Transfer | None = None
    first_new_window_block: int = 0  # sliding-window layers have a block table of their own
    new_window_blocks: list[int] = []
    unsettled: int = 0  # positions up to its end that a miss could undo, in earlier spans too

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def settled(self) -> int:
        """Recurrent state takes in the positions before this, and no others."""
        return self.end - self.unsettled

    @property
    def may_wait(self) -> bool:
        """Whether it may wait for the store. If so, its time is not a measure of computing."""
        return bool(self.transfer and (self.transfer.loads or self.flushes))

    @property
    def flushes(self) -> bool:
        return bool(self.transfer and self.transfer.waits and self.num_outputs)


class SpanResult(msgspec.Struct, array_like=True):
    """The samples after each output row, up to the first that contradicts the span's drafts."""

    tokens: list[int]
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []
    error: str | None = None  # why the request's grammar has no way on after `tokens`
    drafts: list[int] = []
    first_bad: int | None = None  # the first block that failed to load, which voids this result
    confidences: list[float] = []  # the drafter's own odds for each of `drafts`, if it has any


class Step(msgspec.Struct, array_like=True):
    """The spans that pass through the stages together. An empty step flushes their KV stores."""

    number: int
    spans: list[Span]
    busy_seconds: list[float] = []  # each stage adds its own
    ahead: bool = False  # it holds only drafts, and may be dropped once they are known to be wrong
    voids: list[int] = []  # the numbers of earlier `ahead` steps whose drafts proved wrong
    store_errors: list[str] = []  # each stage adds its own
    grammar: tuple[int, str] | None = None  # for the last stage to compile, and its ticket

    @property
    def num_tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)


class StepResult(msgspec.Struct, array_like=True):
    number: int
    spans: list[SpanResult]
    busy_seconds: list[float]
    draft_rounds: list[tuple[int, float]] = []  # the requests and the seconds of each round
    store_errors: list[str] = []
    prepared: int = 0  # the ticket of the last grammar that is compiled
