"""/v1/completions"""

from typing import Any, ClassVar

from outrider.engine.tokenizer import Encoded
from outrider.outputs import CompletionOutput, TokenLogprobs
from outrider.server.errors import renaming
from outrider.server.model import ServedModel, answer_grammar
from outrider.server.protocol import CompletionBody, Json
from outrider.server.reply import ChoicesReply
from outrider.server.settings import MAX_CHOICES

DEFAULT_MAX_TOKENS = 16


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    empty_choice: ClassVar[Json] = {"text": ""}

    def __init__(self, model: ServedModel, body: CompletionBody) -> None:
        super().__init__(model, body)
        self._body = body
        # With max_tokens 0, one token is generated all the same, and left out.
        self._only_echoes = body.echo and body.max_tokens == 0
        field, grammar = answer_grammar(body)
        echoes_scores = body.echo and body.logprobs is not None
        scores = max(body.logprobs or 0, body.prompt_logprobs or 0)
        max_tokens = DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
        params = model.sampling_params(
            body,
            max_tokens=1 if self._only_echoes else max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=scores if echoes_scores else body.prompt_logprobs,
            structured_outputs=grammar,
        )
        self._prompts = [self._encode(prompt) for prompt in _batch(body)]
        model.check_cost("prompt", [len(each.token_ids) for each in self._prompts], params, body.n)
        with renaming(structured_outputs=field):
            self.requests = [
                request
                for prompt in self._prompts
                for request in model.requests("prompt", prompt.token_ids, params, body)
            ]
        for request in self.requests:
            request.group = self.requests[0].group
        self._offsets = [0] * len(self.requests)

    def choice(self, output: CompletionOutput, is_first: bool, streamed: bool) -> Json | None:
        body, spelling, first = self._body, self.model.spelling, self.first_choice(output.index)
        if self._only_echoes:
            output.text, output.token_ids, output.logprobs = "", [], []
            output.finish_reason, output.stop_reason = "length", None
        text, tokens = output.text, output.token_ids
        scores: list[TokenLogprobs | None] = [*(output.logprobs or ())]
        prompt_ids = first.tokens[: first.prompt_length] if is_first else []
        if is_first and body.echo:
            echo = self._prompt_text(output.index, prompt_ids)
            text = echo + text
            if body.logprobs is not None:  # the tokenizer may have put a BOS or a space before it
                self._offsets[output.index] = len(echo) - sum(map(spelling.width, prompt_ids))
            tokens, scores = prompt_ids + tokens, [None, *first.prompt_logprobs, *scores]
        choice: Json = {"text": text}
        if body.logprobs is not None:
            offset, by_id = self._offsets[output.index], body.return_tokens_as_token_ids
            choice["logprobs"] = spelling.for_completion(tokens, scores, offset, by_id)
            self._offsets[output.index] += sum(map(spelling.width, tokens))
        if is_first and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = spelling.for_prompt(first.prompt_logprobs)
        if body.return_token_ids:
            choice |= {"token_ids": output.token_ids, "prompt_token_ids": prompt_ids or None}
        return choice

    def _encode(self, prompt: str | list[int]) -> Encoded:
        if isinstance(prompt, list):
            return Encoded(None, prompt)
        text = self.model.bounded("prompt", prompt, self._body)
        return Encoded(text, self.model.tokenizer.encode(text, self._body.add_special_tokens))

    def _prompt_text(self, index: int, kept_ids: list[int]) -> str:
        text, ids, _ = self._prompts[index // self._body.n]
        if text is not None and len(ids) == len(kept_ids):
            return text
        tokenizer = self.model.engine.tokenizer
        return tokenizer.decoder(skip_special_tokens=False)(kept_ids) if tokenizer else ""


def _batch(body: CompletionBody) -> list[Any]:
    if isinstance(body.prompt, str) or all(isinstance(item, int) for item in body.prompt):
        return [body.prompt]
    if any(isinstance(item, int) for item in body.prompt):
        raise ValueError("prompt: expected text, a list of token ids, or a list of either")
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ValueError(
            f"prompt: {len(body.prompt)} prompts with n = {body.n} are over the limit of "
            f"{MAX_CHOICES} choices; split the request"
        )
    return body.prompt
