"""The Python interface."""

import copy
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from outrider.config import pasted
from outrider.config.options import EngineOptions
from outrider.core.request import Request
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.turn import Turn
from outrider.engine.engine import Engine, salt_of
from outrider.engine.tokenizer import Encoded, Message
from outrider.outputs import RequestOutput, Stats
from outrider.progress import progress_bar
from outrider.sampling_params import SamplingParams
from outrider.validation import checked

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class LoadedModel:
    """What `LLM` and `AsyncLLM` share: an engine that is dropped when it is closed."""

    def __init__(self, model: str | os.PathLike[str], options: dict[str, Any]) -> None:
        options = pasted.translate({"model": model, **options}, EngineOptions.__struct_fields__)
        engine = Engine(EngineOptions.from_keywords(options, "option"))
        self._open_engine: Engine | None = engine
        self._stats = engine.scheduler.stats

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json asks for."""
        return self._engine.generation.sampling_params()

    def get_tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._engine.require_tokenizer("get_tokenizer").from_transformers()

    def stats(self) -> Stats:
        return copy.deepcopy(self._stats)

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise RuntimeError(f"this {type(self).__name__} has been closed")
        return self._open_engine


class LLM(LoadedModel):
    """A loaded model. docs/reference.md lists the options.

    Calls from several threads take turns.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, options)
        self._turn = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues prompts: text, `{"prompt_token_ids": [...]}` or `{"prompt_embeds": tensor}`.

        A dictionary may add a `cache_salt`, and then shares its cache only with the same salt.
        `sampling_params` is one for all, one for each, or None for the model's defaults.
        `use_tqdm` shows a progress bar if stderr is a terminal. The lowest `priority` goes first.
        """
        batch = prompts if isinstance(prompts, list | tuple) else [prompts]
        engine, each_params = self._engine, self._one_each(sampling_params, len(batch))
        encoded = [engine.encode(each) for each in batch]
        # All are checked before any runs.
        groups = [
            engine.make_requests(prompt.token_ids, params, prompt.embeddings, salt_of(given))
            for prompt, params, given in zip(encoded, each_params, batch)
        ]
        priority = checked("priority", priority, list[int] | None)
        if priority is not None and len(priority) != len(groups):
            raise ValueError(f"priority: there are {len(priority)} for {len(groups)} prompts")
        for group, own in zip(groups, priority or ()):
            for request in group:
                request.priority = own
        return self._complete(encoded, groups, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of a list of them."""
        tokenizer = self._engine.require_tokenizer("chat")
        is_batch = isinstance(messages, list | tuple) and messages and _is_list(messages[0])
        conversations: Any = messages if is_batch else [messages]
        each_params = self._one_each(sampling_params, len(conversations))
        chats = (
            Conversation.of(each, tools, chat_template, chat_template_kwargs)
            for each in conversations
        )
        turns = [Turn(self._engine, each) for each in chats]
        encoded = [tokenizer.encode_rendered(each.text) for each in turns]
        groups = [
            turn.requests(prompt.token_ids, params)
            for turn, prompt, params in zip(turns, encoded, each_params)
        ]
        results = self._complete(encoded, groups, use_tqdm)
        for turn, result, params in zip(turns, results, each_params):
            for output in result.outputs:
                turn.finish(output, params)
        return results

    def close(self) -> None:
        """Stops the stages and frees the memory. Garbage collection and exit do so too."""
        with self._turn:
            if self._open_engine is not None:
                self._open_engine.close()
                self._open_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _complete(
        self, prompts: list[Encoded], groups: list[list[Request]], show: bool
    ) -> list[RequestOutput]:
        requests = [request for group in groups for request in group]
        with (
            self._turn,
            progress_bar("Generating", len(requests), show and len(requests) > 1) as advance,
            closing(self._engine.run(requests)) as steps,
        ):
            for grown in steps:
                advance(sum(request.finish_reason is not None for request in grown))
        return [self._engine.output(prompt.text, group) for prompt, group in zip(prompts, groups)]

    def _one_each(self, params: Params, count: int) -> Sequence[SamplingParams]:
        if params is None or isinstance(params, SamplingParams):
            return [params or self.get_default_sampling_params()] * count
        if not (_is_list(params) and all(isinstance(each, SamplingParams) for each in params)):
            raise ValueError("sampling_params: expected a SamplingParams, or a list of them")
        if len(params) != count:
            raise ValueError(f"sampling_params: there are {len(params)} for {count} prompts")
        return params


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)
