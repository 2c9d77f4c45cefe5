"""The step loop. Start reading at `Engine.step`."""

import hashlib
import time
import weakref
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from torch import Tensor

from outrider.checkpoint.config import read_generation_config
from outrider.checkpoint.repository import Repository
from outrider.engine import startup
from outrider.engine.embeddings import checked_embeddings, nearest_tokens
from outrider.engine.request import Request
from outrider.engine.scheduler import Scheduler
from outrider.engine.text import Transcript
from outrider.engine.tokenizer import Encoded, Tokenizer
from outrider.models.source import open_model
from outrider.options import EngineOptions
from outrider.outputs import RequestOutput, TokenLogprobs
from outrider.pipeline.pipeline import Pipeline
from outrider.sampling.grammar import to_lark
from outrider.sampling.keys import draw_seed, sequence_key
from outrider.sampling_params import SamplingParams, StructuredOutputsParams
from outrider.validation import Count, checked


class Engine:
    def __init__(self, options: EngineOptions, taps: Sequence[int] = ()) -> None:
        repository = Repository(options.model, options.revision)
        self.source = open_model(repository, options)
        self.options = options = startup.settle_options(self.source, options)
        self.source.taps = list(taps)
        self.generation = read_generation_config(repository, options.hf_overrides or {})
        self.tokenizer = startup.open_tokenizer(repository, options)
        draft = startup.open_drafter(self.source, options, self.tokenizer)
        self.stages = startup.plan_stages(self.source, draft, options)
        self.pipeline = Pipeline(self.stages)
        self.close = weakref.finalize(self, self.pipeline.close)
        self._vocab_size = self.pipeline.first.runner.model.vocab_size
        self._eos_ids = self.generation.eos_ids | (
            self.tokenizer.eos_ids if self.tokenizer else set()
        )
        self.grammars = (
            self.tokenizer.grammars(self._vocab_size, self._eos_ids) if self.tokenizer else None
        )
        try:
            self.capacity, speculation = startup.start(
                self.pipeline, self.stages, draft, options, self.grammars
            )
        except BaseException:
            self.close()
            raise
        self.scheduler = Scheduler(
            self.capacity, options.num_stages, options.enable_prefix_caching, speculation
        )
        self._sent_at = 0.0  # when a step last entered an empty pipeline
        self._sent_number = -1
        self._link_seconds = 0.0

    def step(self) -> list[Request]:
        """Fills the pipeline, then takes in its oldest result. Returns the requests that grew."""
        while not self.pipeline.has_result() and (step := self.scheduler.plan()):
            if self.scheduler.steps_in_flight == 1:
                self._sent_number, self._sent_at = step.number, time.perf_counter()
            self.pipeline.submit(step)
        result = self.pipeline.result()
        if result.number == self._sent_number and self.scheduler.steps_in_flight == 1:
            # It queued nowhere, so the time that no stage accounts for went to the links.
            self._link_seconds = time.perf_counter() - self._sent_at - sum(result.busy_seconds)
        return self.scheduler.apply(result, self._link_seconds)

    def run(self, requests: list[Request]) -> Generator[list[Request], None, None]:
        """Steps until the requests have finished. Leaving early aborts those that have not."""
        for request in requests:
            self.scheduler.add(request)
        try:
            while self.scheduler.has_requests:
                yield self.step()
        except BaseException:
            for request in requests:
                self.scheduler.abort(request)
            self.scheduler.abandon_steps()
            raise

    def check_health(self) -> None:
        """Raises StageError if a stage has died, even while idle. Any thread may ask."""
        self.pipeline.check()

    def encode(self, prompt: Any) -> Encoded:
        match prompt:
            case str(text) | {"prompt": str(text)} if isinstance(prompt, str) or len(prompt) == 1:
                return Encoded(text, self.require_tokenizer("a text prompt").encode(text))
            case {"prompt_token_ids": ids} if prompt.keys() <= {"prompt_token_ids", "prompt"}:
                return Encoded(prompt.get("prompt"), checked("prompt_token_ids", ids, list[Count]))
            case {"prompt_embeds": given} if len(prompt) == 1:
                embeddings = checked_embeddings(given, self.source.config["hidden_size"])
                return Encoded(None, [0] * len(embeddings), embeddings)
        raise ValueError(
            f'prompt: expected text or {{"prompt_token_ids": [...]}} (given {prompt!r:.80})'
        )

    def make_requests(
        self, prompt: list[int], params: SamplingParams, embeddings: Tensor | None = None
    ) -> list[Request]:
        """One checked request for each of the `n` choices."""
        params = params.replace()  # the caller may have changed fields, or may do so later
        self._check(prompt, params)
        if params.structured_outputs:
            params.structured_outputs = self._compile(params.structured_outputs)
        seed = draw_seed() if params.seed in (None, -1) else params.seed
        assert seed is not None
        if embeddings is not None:
            if params.prompt_logprobs is not None:
                raise ValueError("prompt_logprobs: a prompt of embeddings has no tokens to score")
            if self.pipeline.first.runner.model.routes_by_token or params.repetition_penalty != 1:
                prompt = nearest_tokens(embeddings, self.source)
        requests = [
            Request(
                prompt,
                params.replace(prompt_logprobs=None) if choice else params,
                sequence_key(seed, choice),
                self._eos_ids,
                self.capacity.context,
                self._transcript(prompt if embeddings is None else [], params),
            )
            for choice in range(params.n)
        ]
        if embeddings is not None:
            salt = hashlib.sha256(embeddings.numpy().data).digest()
            for request in requests:
                request.embeddings, request.salt = embeddings.numpy(), salt
        return requests

    def output(self, prompt: str | None, choices: list[Request]) -> RequestOutput:
        for request in choices:
            self.name_tokens([*request.prompt_logprobs, *request.logprobs])
        first = choices[0]
        scored = first.params.prompt_logprobs is not None
        return RequestOutput(
            prompt=prompt,
            prompt_token_ids=first.tokens[: first.prompt_length],
            prompt_logprobs=[None, *first.prompt_logprobs] if scored else None,
            num_cached_tokens=first.num_cached_tokens or 0,
            outputs=[request.output(index) for index, request in enumerate(choices)],
        )

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer, but skip_tokenizer_init is set")
        return self.tokenizer

    def name_tokens(self, positions: Iterable[TokenLogprobs]) -> None:
        if self.tokenizer:
            decode = self.tokenizer.decoder(skip_special_tokens=False)
            for entries in positions:
                for token, entry in entries.items():
                    entry.decoded_token = decode([token])

    def _compile(self, wanted: StructuredOutputsParams) -> StructuredOutputsParams:
        """Compiles it here first, so that a stage never meets a grammar that it cannot use."""
        self.require_tokenizer("structured_outputs")
        if self.grammars is None:
            raise ValueError(
                "structured_outputs: this needs a tokenizer.json and an end-of-sequence token"
            )
        self.grammars.check(lark := to_lark(wanted))
        return StructuredOutputsParams(grammar=lark)

    def _transcript(self, prompt: list[int], params: SamplingParams) -> Transcript | None:
        if not (self.tokenizer or params.stop):
            return None
        decode = self.require_tokenizer("stop").decoder(params.skip_special_tokens)
        return Transcript(decode, prompt, list(params.stop or ()))

    def _check(self, prompt: list[int], params: SamplingParams) -> None:
        if not prompt:
            raise ValueError("prompt: it is empty; give at least one token")
        if len(prompt) >= self.capacity.context:
            raise ValueError(
                f"prompt: its {len(prompt)} tokens leave no room for a reply within max_model_len "
                f"({self.capacity.context}); shorten it, or raise max_model_len"
            )
        named_ids = {
            "prompt": prompt,
            "stop_token_ids": params.stop_token_ids,
            "logit_bias": params.logit_bias,
        }
        for name, ids in named_ids.items():
            if ids and max(ids) >= self._vocab_size:
                raise ValueError(
                    f"{name}: token id {max(ids)} is outside the vocabulary of {self._vocab_size}"
                )
