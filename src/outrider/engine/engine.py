"""The step loop. Start reading at `Engine.step`."""

import dataclasses
import functools
import logging
import sys
import threading
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from random import Random
from typing import Any

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from outrider.config.chat import ChatSettings
from outrider.config.kv_transfer import Salt
from outrider.config.nodes import settle_nodes
from outrider.config.options import EngineOptions
from outrider.core.block_keys import salted
from outrider.core.passages import PREDICTION_SIZES, Passage
from outrider.core.request import Request
from outrider.core.spans import BIAS, Step
from outrider.core.text import Markup, Transcript
from outrider.engine import startup
from outrider.engine.auto_drafter import affordable
from outrider.engine.chat.dialect import Dialect
from outrider.engine.embeddings import checked_embeddings, nearest_tokens
from outrider.engine.interrupts import Interrupts
from outrider.engine.scheduler import Scheduler
from outrider.engine.sizing import refuse_before_download
from outrider.engine.summary import summary
from outrider.engine.tokenizer import Encoded, Tokenizer, has_tokenizer, open_tokenizer
from outrider.errors import StageError
from outrider.executor.cluster.join_server import telling_other_nodes
from outrider.executor.cluster.node import serve_as_node
from outrider.executor.connections import ConnectionLost
from outrider.executor.local import Executor
from outrider.executor.pipeline import Pipeline
from outrider.executor.plan import Plan, make_plan
from outrider.kv_transfer.scheduler import Transfers
from outrider.kv_transfer.setup import check_store
from outrider.loading.config import check_stored_format, read_generation_config
from outrider.loading.repository import Repository
from outrider.modeling.decoder import Exports
from outrider.outputs import RequestOutput, TokenLogprobs
from outrider.runner.families import parse_family
from outrider.runner.source import ModelSource, open_model
from outrider.sampling.grammar import Grammars, to_lark
from outrider.sampling.keys import sequence_key
from outrider.sampling.vetting import Builder
from outrider.sampling_params import SamplingParams
from outrider.validation import Count, checked

logger = logging.getLogger("outrider")

# A stage that is lost this often, before a request gets its next token, is being killed by it.
MAX_LOSSES = 3
NO_MARKUP = Markup()


class Engine:
    plan: Plan
    scheduler: Scheduler

    def __init__(
        self,
        options: EngineOptions,
        aux_layers: Sequence[int] = (),
        chat: ChatSettings | None = None,
    ) -> None:
        """On any node but node 0, this runs that node's stages, and then exits the program."""
        options = settle_nodes(options)
        if aux_layers and options.kv_transfer_config:
            raise ValueError(
                "kv_transfer_config: a store keeps no hidden states to train on; remove it"
            )
        if options.node_rank:
            serve_as_node(options)
            sys.exit()
        with telling_other_nodes(options):
            self._open(options, chat or ChatSettings())
        if aux_layers:
            self.plan = replace(self.plan, exports=Exports(tuple(aux_layers)))
        is_alone = options.num_stages == options.ranks_per_stage == 1
        self.executor = Executor(options) if is_alone else Pipeline(options)
        try:
            self._start()
        except BaseException as error:
            self.executor.close(str(error) or type(error).__name__)
            raise
        self._stepping = threading.Lock()
        self.close = weakref.finalize(
            self, _close, self.executor, self.scheduler.transfers, self._stepping
        )
        self._is_cut_off, self._interrupts = False, Interrupts()
        self._losses: dict[Request, int] = {}  # the losses since each one's last token

    def _open(self, options: EngineOptions, chat: ChatSettings) -> None:
        check_store(options.kv_transfer())
        repository = Repository.of(options)
        if options.stored_format:
            check_stored_format(repository, options.stored_format)
        refuse_before_download(repository, options)
        self.source = open_model(repository, options)
        self.generation = read_generation_config(repository, options.hf_overrides or {})
        self.generation = self.generation.overridden(
            options.override_generation_config or {}, options.generation_config == "auto"
        )
        if options.override_generation_config:
            self.generation.sampling_params()
        self._seeds = Random(None if options.seed == -1 else options.seed)
        self.tokenizer = open_tokenizer(repository, options)
        self.options = options
        self._dialects = functools.lru_cache(8)(
            functools.partial(_dialect, self.tokenizer, self.source, chat)
        )
        self.plan = make_plan(self.source, options, check_tokenizer=self._check_draft_tokenizer)

    def _check_draft_tokenizer(self, draft: Repository) -> None:
        if self.tokenizer and has_tokenizer(draft):
            self.tokenizer.check_same_ids(draft, self.options.trust_remote_code)

    def _start(self) -> None:
        family, placements = parse_family(self.source.config), self.executor.placements()
        if self.options.kv_cache_dtype == "int8" and (caveat := family.int8_cache_caveat):
            logger.warning("%s; compare the answers with kv_cache_dtype 'auto'", caveat)
        self.plan = startup.fit_to_machines(affordable(self.plan, placements), placements)
        self.options, self.ranks = self.plan.options, startup.place_ranks(self.plan, placements)
        self._vocab_size = family.vocab_size
        self._eos_ids, self.grammars = self.generation.eos_ids, None
        if self.tokenizer:
            self._eos_ids |= self.tokenizer.eos_ids | self.dialect().end_ids
            self.grammars = self.tokenizer.grammars(self._vocab_size, self._eos_ids)
        self.scheduler = startup.start(
            self.executor, self.plan, self.ranks, placements, self.grammars
        )
        self.capacity = self.scheduler.capacity
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s", summary(self.plan, self.ranks, placements, self.capacity))

    def step(self) -> list[Request]:
        """Fills the pipeline, then takes in its oldest result. Returns the requests that grew."""
        if self._is_cut_off and not self._recover():
            return []
        try:
            with self._stepping:
                while not self.executor.has_result() and (step := self._plan_step()):
                    self.executor.submit(step)
                if not self.executor.has_result() and self.scheduler.await_store():
                    return []
                result, arrived_at = self.executor.result()
        except ConnectionLost:
            self._is_cut_off, running = True, self.scheduler.cache_manager.running
            self._losses = {each: self._losses.get(each, 0) + 1 for each in running}
            with self._interrupts:
                self.scheduler.start_over()
            return []
        with self._interrupts:
            grown = self.scheduler.apply(result, arrived_at)
        for request in grown if self._losses else ():
            self._losses.pop(request, None)
        return grown

    def _plan_step(self) -> Step | None:
        with self._interrupts:
            return self.scheduler.plan()

    def _recover(self) -> bool:
        """Requests resume from their accepted tokens, and keyed sampling gives the same text."""
        self._is_cut_off = not self.executor.reconnect()
        if not self._is_cut_off and MAX_LOSSES in self._losses.values():
            raise StageError(
                f"{self.executor.last_loss}; a request has now been cut off "
                f"{MAX_LOSSES} times in a row, so those that are open are given up"
            )
        return not self._is_cut_off

    def run(self, requests: list[Request]) -> Generator[list[Request], None, None]:
        """Steps until the requests have finished. Leaving early aborts those that have not."""
        with self._interrupts.deferred():
            try:
                self.add(requests)
                while self.scheduler.has_requests:
                    yield self.step()
            except BaseException:
                with self._interrupts:
                    self.scheduler.abort_all()
                raise

    def add(self, requests: list[Request]) -> None:
        """Between two steps of `run`, which then waits for these too."""
        with self._interrupts:
            for request in requests:
                self.scheduler.add(request)

    def check_health(self) -> None:
        """Raises StageError while a stage is missing, even while idle. Any thread may ask."""
        self.executor.check()

    def encode(self, prompt: Any) -> Encoded:
        if isinstance(prompt, Mapping):  # its cache_salt is for `salt_of`
            prompt = {key: value for key, value in prompt.items() if key != "cache_salt"}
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
        self,
        prompt: list[int],
        params: SamplingParams,
        embeddings: Tensor | None = None,
        cache_salt: str | None = None,
        markup: Markup = NO_MARKUP,
        grammar: Builder | None = None,
    ) -> list[Request]:
        """One checked request for each of the `n` choices."""
        params = params.replace()  # the caller may have changed fields, or may do so later
        self._check(prompt, params)
        if params.structured_outputs:
            grammar = functools.partial(to_lark, params.structured_outputs)
        if grammar:
            lark = self.require_grammars().checked(grammar)
            params = params.replace(structured_outputs={"grammar": lark})
        if params.thinking_token_budget is not None and markup is NO_MARKUP:
            raise ValueError("thinking_token_budget: only a chat has thoughts; remove it")
        if params.thinking_token_budget is not None:
            self.require_grammars("thinking_token_budget")
        seed = self._seeds.getrandbits(63) if params.seed in (None, -1) else params.seed
        assert seed is not None
        if embeddings is not None:
            if params.prompt_logprobs is not None:
                raise ValueError("prompt_logprobs: a prompt of embeddings has no tokens to score")
            if self.executor.first.runner.model.routes_by_token or params.repetition_penalty != 1:
                prompt = nearest_tokens(embeddings, self.source)
        biases = np.array(list((params.logit_bias or {}).items()), BIAS).tobytes()
        params.logit_bias = None
        unscored = params.replace(prompt_logprobs=None)
        requests = [
            Request(
                prompt,
                unscored if choice else params,
                sequence_key(seed, choice),
                self._eos_ids,
                self.capacity.context,
                self._transcript(prompt if embeddings is None else [], params, markup),
            )
            for choice in range(params.n)
        ]
        group, prediction = object(), self._predicted(params)
        rows = None if embeddings is None else embeddings.numpy()
        salt = b"" if rows is None else salted(b"", b"embeddings", rows.data)
        if cache_salt is not None:
            salt = salted(salt, b"request", cache_salt.encode(errors="surrogatepass"))
        for request in requests:
            request.embeddings, request.salt = rows, salt
            request.biases, request.group, request.prediction = biases, group, prediction
            request.thought = None if params.thinking_token_budget is None else markup.thought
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

    def require_grammars(self, purpose: str = "structured_outputs") -> Grammars:
        self.require_tokenizer(purpose)
        if self.grammars is None:
            raise ValueError(f"{purpose}: this needs a tokenizer.json and an end-of-sequence token")
        return self.grammars

    def dialect(self, template: str | None = None) -> Dialect:
        """A caller may have changed the tokenizer's own template since the last time."""
        return self._dialects(template, str(self.require_tokenizer("chat").library.chat_template))

    def name_tokens(self, positions: Iterable[TokenLogprobs]) -> None:
        if self.tokenizer:
            decode = self.tokenizer.decoder(skip_special_tokens=False)
            for entries in positions:
                for token, entry in entries.items():
                    entry.decoded_token = decode([token])

    def _predicted(self, params: SamplingParams) -> Passage | None:
        if not params.prediction:
            return None
        if self.plan.drafter is None:
            logger.warning("A prediction speeds nothing up without a speculative_config")
            return None
        tokenizer, text = self.require_tokenizer("prediction"), params.prediction
        if tokenizer.start_of_last(self.capacity.context, text):
            raise ValueError("prediction: it is longer than max_model_len")
        return Passage(
            [x for x in tokenizer.encode(text, False) if x < self._vocab_size], PREDICTION_SIZES
        )

    def _transcript(
        self, prompt: list[int], params: SamplingParams, markup: Markup
    ) -> Transcript | None:
        if not (self.tokenizer or params.stop):
            return None
        decode = self.require_tokenizer("stop").decoder(params.skip_special_tokens, markup.markers)
        return Transcript(decode, prompt, list(params.stop or ()), markup.thought)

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


def _dialect(
    tokenizer: Tokenizer | None,
    source: ModelSource,
    settings: ChatSettings,
    template: str | None,
    own: str,
) -> Dialect:
    assert tokenizer
    settings = dataclasses.replace(settings, template=template or settings.template)
    return Dialect(tokenizer, source.config["model_type"], settings)


def salt_of(prompt: Any) -> str | None:
    given = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    return checked("cache_salt", given, Salt | None)


def _close(executor: Executor, transfers: Transfers | None, stepping: threading.Lock) -> None:
    """Lets queued saves finish, before the stages are stopped. Only an idle engine can ask them."""
    try:
        if transfers and executor.is_ours:
            errors: list[str] = []
            with suppress(StageError):
                errors = [] if stepping.locked() else executor.flush_stores()
            if executor.first.transfers:
                executor.first.transfers.store.close()
            transfers.close(errors)
    finally:
        executor.close()
