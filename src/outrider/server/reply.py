"""What an endpoint makes of a request: work for the engine, and a way to write up its output."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from outrider.core.request import Request
from outrider.engine.chat.parser import new_id
from outrider.outputs import CompletionOutput
from outrider.server.errors import ApiError
from outrider.server.model import ServedModel
from outrider.server.protocol import GenerationBody, Json, StreamOptions

Event = Json | str


class Reply(ABC):
    """The constructor checks and tokenizes the body, which is slow: call it off the event loop."""

    requests: list[Request]

    @abstractmethod
    def whole(self, outputs: list[CompletionOutput]) -> Json: ...

    def opening(self) -> Iterator[Event]:
        return iter(())

    @abstractmethod
    def events(self, delta: CompletionOutput) -> Iterator[Event]: ...

    @abstractmethod
    def heartbeat(self) -> Event:
        """An event that adds nothing, for clients that take silence for failure."""

    @abstractmethod
    def closing(self) -> Iterator[Event]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Iterator[Event]: ...


class ChoicesReply(Reply):
    """The envelope that completions and chat completions share. Choices come prompt by prompt."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    empty_choice: ClassVar[Json]

    def __init__(self, model: ServedModel, body: GenerationBody) -> None:
        self.model = model
        self._n = body.n
        self._keeps_stop = body.include_stop_str_in_output
        self._options = body.stream_options or StreamOptions()
        self._header = {
            "id": new_id(self.id_prefix),
            "created": int(time.time()),
            "model": model.name_for(body),
        }
        self._started: set[int] = set()
        self._completion_tokens = 0

    @abstractmethod
    def choice(self, output: CompletionOutput, is_first: bool, streamed: bool) -> Json | None:
        """None if a stream has nothing to say yet."""

    def prompt_fields(self) -> Json:
        """What a whole reply, or a stream's first chunk, says of the prompt."""
        return {}

    def whole(self, outputs: list[CompletionOutput]) -> Json:
        choices = [self._choice(output, streamed=False) for output in outputs]
        rest = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return self._header | rest | self.prompt_fields()

    def events(self, delta: CompletionOutput) -> Iterator[Event]:
        extras = {} if self._started else self.prompt_fields()
        if choice := self._choice(delta, streamed=True):
            if self._options.include_usage:
                extras["usage"] = self._usage() if self._options.continuous_usage_stats else None
            yield self._chunk([choice]) | extras

    def heartbeat(self) -> Event:
        return self._chunk([{"index": 0, "finish_reason": None, **self.empty_choice}])

    def closing(self) -> Iterator[Event]:
        if self._options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}
        yield "[DONE]"

    def failure(self, error: ApiError) -> Iterator[Event]:
        yield error.body()
        yield "[DONE]"

    def first_choice(self, index: int) -> Request:
        """The request that scored the prompt of this choice."""
        return self.requests[index - index % self._n]

    def _choice(self, output: CompletionOutput, streamed: bool) -> Json | None:
        is_first = output.index not in self._started
        self._started.add(output.index)
        if self._keeps_stop and isinstance(output.stop_reason, str):
            output.text += output.stop_reason
        choice = self.choice(output, is_first, streamed)
        self._completion_tokens += len(output.token_ids)
        ending = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        return choice and {"index": output.index, "logprobs": None, **ending, **choice}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._header | {"object": self.chunk_object, "choices": choices}

    def _usage(self) -> Json:
        prompts = self.requests[:: self._n]
        prompt_tokens = sum(request.prompt_length for request in prompts)
        cached_tokens = sum(request.num_cached_tokens or 0 for request in prompts)
        predicted = [
            at in each.drafted and each.tokens[at] == token
            for each in self.requests
            for at, token in each.predicted
        ]
        details = {
            "accepted_prediction_tokens": sum(predicted),
            "rejected_prediction_tokens": predicted.count(False),
        }
        return (
            {"completion_tokens_details": details} if self.requests[0].params.prediction else {}
        ) | {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
