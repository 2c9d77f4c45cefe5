"""The engine as the endpoints see it: a named model that turns bodies into requests."""

import json
import time

from outrider.core.request import Request
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.turn import Turn
from outrider.engine.engine import Engine
from outrider.engine.tokenizer import Tokenizer
from outrider.sampling_params import SamplingParams, StructuredOutputsParams
from outrider.server.errors import ApiError, renaming
from outrider.server.logprobs import Spelling
from outrider.server.protocol import NO_LIMIT, Body, GenerationBody, Json, plain_text
from outrider.server.settings import (
    MAX_GRAMMAR_LENGTH,
    MAX_PROMPT_SCORES,
    MAX_PROMPT_TOKENS,
    ServerSettings,
)
from outrider.validation import checked

SAMPLING_FIELDS = {*GenerationBody.__struct_fields__} & {*SamplingParams.__struct_fields__}


class ServedModel:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.engine = engine
        self.names = settings.served_model_names or [engine.options.model]
        self.created = int(time.time())
        self.context = engine.capacity.context
        self.spelling = Spelling(engine)
        if engine.tokenizer and settings.chat_template:
            try:
                Turn(engine, Conversation([{"role": "user", "content": "Hello"}]))
            except ValueError as error:
                raise ValueError(
                    f"--chat-template: it fails on one user message ({error})"
                ) from None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.engine.require_tokenizer("text")

    def name_for(self, body: Body) -> str:
        if body.model and body.model not in self.names:
            served = ", ".join(map(repr, self.names))
            message = f"model: {body.model!r:.100} is not served here; ask for {served}"
            raise ApiError(404, message, "model_not_found")
        return body.model or self.names[0]

    def bounded(self, field: str, text: str, body: GenerationBody) -> str:
        """Refuses text that cannot fit, or cuts off what truncation would, without the seconds
        and the gigabytes that tokenizing all of it takes."""
        if not (start := self.tokenizer.start_of_last(self.context, text)):
            return text
        if not body.truncate_prompt_tokens:
            raise self._too_long(field, f"{len(text)} characters")
        return text[start:]

    def sampling_params(self, body: GenerationBody, **own: object) -> SamplingParams:
        """The endpoint's `own` values, or else the body's, or else the model's."""
        given = {name: getattr(body, name) for name in SAMPLING_FIELDS}
        given = {name: value for name, value in given.items() if value is not None} | own
        given |= {
            name: None
            for name in ("max_tokens", "thinking_token_budget")
            if given.get(name) == NO_LIMIT
        }
        if body.logit_bias is not None:
            given["logit_bias"] = dict(body.logit_bias)
        if body.prediction:
            given["prediction"] = plain_text(body.prediction.content, "prediction.content")
        return self.engine.generation.sampling_params().replace(**given)

    def requests(
        self,
        field: str,
        prompt: list[int],
        params: SamplingParams,
        body: GenerationBody,
        turn: Turn | None = None,
    ) -> list[Request]:
        prompt = prompt[-(body.truncate_prompt_tokens or len(prompt)) :]
        if len(prompt) >= self.context:
            raise self._too_long(field, f"{len(prompt)} tokens")
        make = turn.requests if turn else self.engine.make_requests
        requests = make(prompt, params, cache_salt=body.cache_salt)
        for request in requests:
            request.priority = body.priority
        return requests

    def check_cost(
        self, field: str, lengths: list[int], params: SamplingParams, copies: int = 1
    ) -> None:
        """Each field may be within its limit, and their product not. The reply has so many
        `copies` of each prompt's scores."""
        tokens = sum(min(each, self.context) for each in lengths)
        if tokens * params.n > max(MAX_PROMPT_TOKENS, self.context):
            raise ValueError(
                f"{field}: {tokens} tokens with n = {params.n} are over the limit of "
                f"{MAX_PROMPT_TOKENS} for one request; split it"
            )
        if (alternatives := params.prompt_logprobs) is not None:
            scores = tokens * (alternatives + 1) * copies
            most = max(MAX_PROMPT_SCORES, 2 * self.context)
            if scores > most:
                raise ValueError(
                    f"prompt_logprobs: the reply would have {scores} of them, over the limit of "
                    f"{most}; ask for fewer alternatives, prompts or choices"
                )

    def _too_long(self, field: str, size: str) -> ApiError:
        # Agents look for this code, or the message's first words, and then compact their history.
        message = (
            f"{field}: this model's maximum context length is {self.context} tokens, and "
            f"{size} leave no room for a reply; shorten it"
        )
        return ApiError(400, message, "context_length_exceeded")


def answer_grammar(body: GenerationBody) -> tuple[str, StructuredOutputsParams | None]:
    """The field that gives the answer's form, and that form."""
    forms: Json = {
        f"guided_{kind}": {kind: value}
        for kind in ("json", "regex", "choice", "grammar")
        if (value := getattr(body, f"guided_{kind}")) is not None
    }
    if body.structured_outputs is not None:
        forms["structured_outputs"] = body.structured_outputs
    if body.json_schema is not None:
        forms["json_schema"] = {"json": body.json_schema}
    if body.grammar:
        forms["grammar"] = {"grammar": body.grammar}
    if (wanted := body.response_format) and wanted.type != "text":
        schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        if schema is None and wanted.type == "json_schema":
            raise ValueError("response_format: the type 'json_schema' needs a schema")
        is_open = schema is None or (not schema and wanted.type == "json_object")
        forms["response_format"] = {"json_object": True} if is_open else {"json": schema}
    if not forms:
        return "structured_outputs", None
    (field, form), *others = forms.items()
    if others:
        raise ValueError(f"{field}: it cannot be combined with {others[0][0]}; remove one")
    try:
        check_grammar_size(field, form)
        with renaming(structured_outputs=field):
            return field, checked(field, form, StructuredOutputsParams)
    except RecursionError:
        raise ValueError(f"{field}: it is nested too deeply") from None


def check_grammar_size(field: str, form: object) -> None:
    if (size := len(json.dumps(form))) > MAX_GRAMMAR_LENGTH:
        raise ValueError(
            f"{field}: its {size} characters are over the limit of {MAX_GRAMMAR_LENGTH}"
        )
