"""What the engine gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the raw logits, before penalties and temperature."""

    logprob: float
    rank: int
    decoded_token: str | None = None


# The token at one position first, then the likeliest alternatives.
TokenLogprobs = dict[int, Logprob]


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: int | str | None  # the stop string or stop token that ended it, or the error
    logprobs: list[TokenLogprobs] | None
    cumulative_logprob: float | None
    # Of a finished chat reply: OpenAI's message, with any `reasoning` and `tool_calls`
    message: dict[str, Any] | None = None

    def extend(self, later: "CompletionOutput") -> None:
        """Adds the next piece of a streamed completion to this one."""
        self.text += later.text
        self.token_ids += later.token_ids
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.cumulative_logprob, self.message = later.cumulative_logprob, later.message


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None  # nothing predicts the first token
    num_cached_tokens: int
    outputs: list[CompletionOutput]


@dataclass
class Stats:
    """Running totals since the engine started."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_rounds: int = 0  # spans that carried drafts
    draft_tokens: int = 0
    accepted_tokens: int = 0
    draft_tokens_by_position: list[int] = field(default_factory=list)
    accepted_tokens_by_position: list[int] = field(default_factory=list)
    stage_busy_seconds: list[float] = field(default_factory=list)
    store_loaded_tokens: int = 0
    store_saved_tokens: int = 0  # handed to the store, which may fail to keep them
    store_errors: int = 0
