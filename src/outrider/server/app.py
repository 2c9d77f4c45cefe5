"""The routes, and the limit on how many requests may wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import APIRouter, FastAPI, Request, Response

from outrider.engine.engine import Engine
from outrider.engine.step_loop import StepLoop
from outrider.server import protocol, tokenization
from outrider.server.chat import ChatReply
from outrider.server.completions import CompletionReply
from outrider.server.errors import ApiError
from outrider.server.fields import read_fields
from outrider.server.messages import MessagesReply, count_tokens
from outrider.server.metrics import Metrics
from outrider.server.model import ServedModel
from outrider.server.protocol import Body, GenerationBody, Json, parse
from outrider.server.reply import Reply
from outrider.server.responses import ResponsesReply
from outrider.server.settings import ServerSettings
from outrider.server.transport import Generation
from outrider.server.web import json_response, make_app, read_body

AnyBody = TypeVar("AnyBody", bound=GenerationBody)
Endpoint = Callable[[Request], Awaitable[Response]]


class Api:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self._settings = settings
        self._model = ServedModel(engine, settings)
        self._metrics = Metrics(engine, self._model.names[0])
        self._most_unfinished = engine.capacity.slots + settings.max_waiting_requests
        self.steps = StepLoop(engine, self._metrics.observe)

    def app(self) -> FastAPI:
        keyed = APIRouter()
        keyed.post("/v1/chat/completions")(self._generating(protocol.ChatBody, ChatReply))
        keyed.post("/v1/completions")(self._generating(protocol.CompletionBody, CompletionReply))
        keyed.post("/v1/responses")(self._generating(protocol.ResponsesBody, ResponsesReply))
        keyed.post("/v1/messages")(self._generating(protocol.MessagesBody, MessagesReply))
        keyed.post("/v1/messages/count_tokens")(self._answering(count_tokens))
        keyed.get("/v1/models")(self.models)
        keyed.get("/v1/models/{name:path}")(self.model)
        keyed.post("/tokenize")(self._answering(tokenization.tokenize))
        keyed.post("/detokenize")(self._answering(tokenization.detokenize))
        keyed.get("/tokenizer_info")(self.tokenizer_info)
        return make_app(keyed, self.health, self._metrics.registry, self._settings)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [*map(self._card, self._model.names)]})

    async def model(self, name: str) -> Response:
        return json_response(self._card(self._model.name_for(Body(model=name))))

    async def tokenizer_info(self) -> Response:
        return json_response(tokenization.tokenizer_info(self._model))

    async def health(self) -> Response:
        self.steps.check_health()
        return json_response({"status": "ok"})

    def _generating(
        self, kind: type[AnyBody], prepare: Callable[[ServedModel, AnyBody], Reply]
    ) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            arrived_at = time.monotonic()
            body = parse(read_fields(await read_body(request)), kind)
            self._check_room(body.n)
            reply = await asyncio.to_thread(prepare, self._model, body)
            self._check_room(len(reply.requests))  # others may have come in meanwhile
            return Generation(self.steps, reply, body.stream, arrived_at)

        return endpoint

    def _answering(self, work: Callable[[ServedModel, Json], Json]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            fields = read_fields(await read_body(request))
            return json_response(await asyncio.to_thread(work, self._model, fields))

        return endpoint

    def _check_room(self, choices: int) -> None:
        """An idle server takes any request, or one with many choices could never get in."""
        self.steps.check_open()
        unfinished = self.steps.num_unfinished
        if unfinished and unfinished + choices > self._most_unfinished:
            message = f"the queue is full, with {unfinished} unfinished; retry later"
            raise ApiError(429, message, "queue_full")

    def _card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._model.created,
            "owned_by": "outrider",
            "max_model_len": self._model.context,
        }
