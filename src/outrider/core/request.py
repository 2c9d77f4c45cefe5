"""One completion in progress, and the rules that end it."""

from collections.abc import Collection

import numpy as np

from outrider.core.block_keys import block_key
from outrider.core.passages import Passage
from outrider.core.spans import NewRequest
from outrider.core.text import Thought, Transcript
from outrider.outputs import CompletionOutput, FinishReason, TokenLogprobs
from outrider.sampling_params import SamplingParams


class Request:
    """The scheduler keeps `computed <= sent <= len(tokens)`, all counted in cache rows."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        noise_key: int,
        eos_ids: Collection[int],
        context: int,
        transcript: Transcript | None = None,
    ) -> None:
        self.params, self.noise_key = params, noise_key
        self.stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_ids)}
        self.prompt_length = len(prompt)
        self.tokens = list(prompt)  # the accepted tokens, then the drafts in flight
        self.length = len(prompt)  # how many are accepted
        self.max_length = min(context, len(prompt) + (params.max_tokens or context))
        self.transcript = transcript
        self.thought: Thought | None = None  # if it has a budget
        self.biases = b""  # logit_bias, packed
        self.prediction: Passage | None = None
        self.predicted: list[tuple[int, int]] = []  # the positions and drafts taken from that
        self.drafted: set[int] = set()  # the positions whose drafts were right
        self.num_drafted = 0
        self.group: object = self  # the completions that one caller asked for together
        self.priority = 0  # the lowest goes first
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []  # from the second token on
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.num_cached_tokens: int | None = None
        self.admitted_at: float | None = None  # the first time, on the monotonic clock

        self.sent = 0  # in spans that have left
        self.computed = 0  # from accepted tokens, in steps whose results are back
        self.prefill_end = 0  # the length at admission
        self.slot = -1
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []  # of the leading blocks that accepted tokens fill
        self.window_blocks: list[int] = []  # it holds only those from `window_start` on
        self.window_start = 0
        self.blocks_sent = self.window_blocks_sent = 0
        self.shared_until = 0  # how far its prompt was found in published blocks
        self.restore: int | None = None  # the snapshot that its first span starts from
        self.embeddings: np.ndarray | None = None  # of its prompt, if that was given so
        self.salt = b""  # keeps its blocks apart from others with the same token ids
        self.first_bad_block: int | None = None  # the first that failed to load from the store
        self.epoch = 0  # rises whenever the spans in flight become void

    @property
    def num_generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def num_drafts(self) -> int:
        return len(self.tokens) - self.length

    @property
    def is_prefilling(self) -> bool:
        return self.sent < self.prefill_end

    @property
    def needs_prompt_scores(self) -> bool:
        wanted = self.params.prompt_logprobs is not None
        return wanted and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def grammar(self) -> str | None:
        wanted = self.params.structured_outputs
        return wanted.grammar if wanted else None

    def new_request(self, **changes: object) -> NewRequest:
        # The key stands for the seed, which may be too long to encode; text is no stage's concern.
        params = self.params.replace(seed=None, stop=None, prediction=None, **changes)
        accepted, stop_ids = self.tokens[: self.length], list(self.stop_ids)
        return NewRequest(
            params,
            self.noise_key,
            accepted,
            self.prompt_length,
            stop_ids,
            self.thought,
            self.biases,
        )

    def extend_keys(self, keys: list[bytes], block_size: int, lookahead: int) -> list[bytes]:
        """Adds those of the blocks that accepted tokens fill, with `lookahead` more after them."""
        reach = block_size + lookahead
        for start in range(len(keys) * block_size, self.length - reach + 1, block_size):
            tokens = self.tokens[start : start + reach]
            keys.append(block_key(keys[-1] if keys else self.salt, tokens))
        return keys

    def void_spans_in_flight(self) -> None:
        del self.tokens[self.length :]
        self.epoch += 1

    def accept(self, token: int, logprobs: TokenLogprobs | None) -> None:
        """Adds one token. It is called for each of an accepted run, so none can slip past."""
        if self.num_drafts and self.tokens[self.length] != token:
            self.void_spans_in_flight()
            self.sent = self.length
        if not self.num_drafts:
            self.tokens.append(token)
        self.length += 1
        if logprobs is not None:
            self.logprobs.append(logprobs)
        may_stop = self.num_generated > self.params.min_tokens
        if token in self.stop_ids:
            self.finish("stop", token if token in (self.params.stop_token_ids or ()) else None)
        elif self.transcript and (stop := self.transcript.add(token, may_stop)):
            self.finish("stop", stop)
        elif self.length == self.max_length:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        if self.transcript:
            self.transcript.close()

    def output(self, index: int) -> CompletionOutput:
        tokens = self.tokens[self.prompt_length : self.length]
        wanted = self.params.logprobs is not None
        total = sum(entries[token].logprob for token, entries in zip(tokens, self.logprobs))
        return CompletionOutput(
            index=index,
            text=self.transcript.text if self.transcript else "",
            token_ids=tokens,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            logprobs=self.logprobs if wanted else None,
            cumulative_logprob=total if wanted else None,
        )
