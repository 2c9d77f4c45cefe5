"""The Python interface for asyncio programs."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self

from outrider.core.request import Request
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.turn import Turn
from outrider.engine.engine import Engine, salt_of
from outrider.engine.llm import LoadedModel, Prompt
from outrider.engine.step_loop import StepLoop
from outrider.engine.tokenizer import Encoded, Message
from outrider.outputs import RequestOutput
from outrider.sampling_params import SamplingParams

Prepared = tuple[Encoded, list[Request], Turn | None]


class AsyncLLM(LoadedModel):
    """A loaded model that streams. It takes the options of `LLM`, and batches concurrent calls."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, options)
        self._open_steps: StepLoop | None = StepLoop(self._engine)
        self._close = weakref.finalize(self, self._steps.close)

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Continues one prompt. Each result holds the choices that grew, with only what is new.

        Closing the generator, or cancelling its reader, aborts the request.
        """
        salt = salt_of(prompt)

        def prepare(engine: Engine, params: SamplingParams) -> Prepared:
            encoded = engine.encode(prompt)
            return (
                encoded,
                engine.make_requests(encoded.token_ids, params, encoded.embeddings, salt),
                None,
            )

        return self._stream(prepare, sampling_params)

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Replies to one conversation, in the manner of `generate`."""

        def prepare(engine: Engine, params: SamplingParams) -> Prepared:
            turn = Turn(
                engine, Conversation.of(messages, tools, chat_template, chat_template_kwargs)
            )
            encoded = engine.require_tokenizer("chat").encode_rendered(turn.text)
            return encoded, turn.requests(encoded.token_ids, params), turn

        return self._stream(prepare, sampling_params)

    def check_health(self) -> None:
        """Raises StageError while a stage is missing."""
        self._steps.check_health()

    def close(self) -> None:
        """Ends open streams with an error, stops the stages and frees the memory."""
        self._close()
        self._open_engine = self._open_steps = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    @property
    def _steps(self) -> StepLoop:
        if self._open_steps is None:
            raise RuntimeError("this AsyncLLM has been closed")
        return self._open_steps

    async def _stream(
        self,
        prepare: Callable[[Engine, SamplingParams], Prepared],
        params: SamplingParams | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        steps, engine = self._steps, self._steps.engine
        if not isinstance(params := params or self.get_default_sampling_params(), SamplingParams):
            raise ValueError("sampling_params: expected a SamplingParams")
        # A long prompt or a large schema would stall the event loop.
        prompt, requests, turn = await asyncio.to_thread(prepare, engine, params)
        first, scores = requests[0], None
        with steps.stream(requests) as stream:
            async for deltas in stream:
                if scores is None and params.prompt_logprobs is not None:
                    engine.name_tokens(first.prompt_logprobs)
                    scores = [None, *first.prompt_logprobs]
                engine.name_tokens(entries for each in deltas for entries in each.logprobs or ())
                for delta in deltas if turn else ():
                    assert turn
                    if delta.finish_reason:
                        turn.finish(whole := requests[delta.index].output(delta.index), params)
                        delta.message = whole.message
                    delta.text = turn.plain(delta.text, params)
                cached = first.num_cached_tokens or 0
                yield RequestOutput(prompt.text, prompt.token_ids, scores, cached, deltas)
