"""How one request is sampled, and when it stops."""

import json
from typing import Annotated, Any

from msgspec import Meta

from outrider.validation import Count, Positive, Settings, checked, doc

Penalty = Annotated[float, Meta(ge=-2, le=2)]


class StructuredOutputsParams(Settings, kw_only=True, forbid_unknown_fields=True):
    """The form that a completion must have. Give one field; see docs/structured-output.md."""

    json: Annotated[dict[str, Any] | str | None, doc("A JSON schema.")] = None
    json_object: Annotated[bool | None, doc("Any JSON object.")] = None
    regex: Annotated[str | None, doc("A regular expression for the whole text.")] = None
    choice: Annotated[
        Annotated[list[str], Meta(min_length=1)] | None, doc("One of these strings.")
    ] = None
    grammar: Annotated[str | None, doc("A grammar in Lark or GBNF.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        fields = self.__struct_fields__
        if sum(getattr(self, name) not in (None, False) for name in fields) != 1:
            raise ValueError(f"give exactly one of {', '.join(fields)}")
        try:
            text = self.json if isinstance(self.json, str) else json.dumps(self.json)
            self.json = checked("json", json.loads(text), dict[str, Any] | None)
        except (json.JSONDecodeError, TypeError, RecursionError) as error:
            raise ValueError(f"json: the schema is not valid JSON: {error}") from None


class SamplingParams(Settings, kw_only=True):
    """The fields and their defaults follow vLLM; docs/reference.md describes each."""

    n: Annotated[Positive, doc("Completions for each prompt.")] = 1
    temperature: Annotated[float, Meta(ge=0, le=1e6), doc("0 is greedy.")] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1), doc("Keep this much of the probability.")] = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**62), doc("Keep this many tokens; 0 keeps all.")] = 0
    min_p: Annotated[
        float, Meta(ge=0, le=1), doc("Drop tokens under this share of the likeliest's probability.")
    ] = 0.0
    seed: Annotated[int | None, doc("The same seed gives the same text.")] = None
    max_tokens: Annotated[Positive | None, doc("The most tokens to generate.")] = 16
    min_tokens: Annotated[Count, doc("Do not stop before this many tokens.")] = 0
    stop: Annotated[str | list[str] | None, doc("End the text before this string.")] = None
    stop_token_ids: Annotated[list[Count] | None, doc("End after this token.")] = None
    ignore_eos: Annotated[bool, doc("Carry on past end-of-sequence tokens.")] = False
    presence_penalty: Annotated[Penalty, doc("Taken once off generated tokens' logits.")] = 0.0
    frequency_penalty: Annotated[Penalty, doc("Taken off each time a token was generated.")] = 0.0
    repetition_penalty: Annotated[
        float, Meta(ge=1e-6, le=1e6), doc("Shrinks the logits of prompt and generated tokens.")
    ] = 1.0
    logit_bias: Annotated[dict[Any, float] | None, doc("Added to logits, by token id.")] = None
    logprobs: Annotated[Count | None, doc("Report logprobs, with this many alternatives.")] = None
    prompt_logprobs: Annotated[Count | None, doc("The same for the prompt's tokens.")] = None
    skip_special_tokens: Annotated[bool, doc("Leave special tokens out of the text.")] = True
    structured_outputs: Annotated[
        StructuredOutputsParams | None, doc('The form of the text, such as {"regex": "[0-9]+"}.')
    ] = None
    thinking_token_budget: Annotated[
        Count | None, doc("In a chat, end a thought after this many tokens.")
    ] = None
    prediction: Annotated[str | None, doc("Text that the reply may repeat, to draft from.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if "" in self.stop:
            raise ValueError("stop: an empty string would match everywhere; remove it")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) is over max_tokens ({self.max_tokens}); "
                "raise max_tokens"
            )
        if self.structured_outputs and self.ignore_eos:
            raise ValueError("ignore_eos: structured output ends with its grammar; remove one")
        if self.logit_bias:
            # JSON has only strings for keys.
            by_id = {
                int(token) if str(token).isdecimal() else token: bias
                for token, bias in self.logit_bias.items()
            }
            bounded = Annotated[float, Meta(ge=-100, le=100)]
            self.logit_bias = checked("logit_bias", by_id, dict[Count, bounded])
