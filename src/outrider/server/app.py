"""The routes, and the limit on how many requests may wait."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response

from outrider.engine.engine import Engine
from outrider.engine.step_loop import Delivery, StepLoop
from outrider.server import tokenization
from outrider.server.errors import ApiError
from outrider.server.messages import count_tokens
from outrider.server.metrics import Metrics
from outrider.server.model import ServedModel
from outrider.server.page import add_page
from outrider.server.preparing import Preparing
from outrider.server.protocol import Body, Json, parse
from outrider.server.reply import Reply
from outrider.server.request_log import log_ending
from outrider.server.routes import GENERATING, Route
from outrider.server.settings import ServerSettings
from outrider.server.transport import Generation
from outrider.server.web import json_response, make_app

Endpoint = Callable[[Request], Awaitable[Response]]


class Api:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self._settings = settings
        self._model = ServedModel(engine, settings)
        self._metrics = Metrics(engine, self._model.names[0])
        self._most_unfinished = engine.capacity.slots + settings.max_waiting_requests
        self._preparing = Preparing()
        self.steps = StepLoop(engine, self._observe)

    def app(self) -> FastAPI:
        keyed = APIRouter()
        for path, route in GENERATING.items():
            keyed.post(path)(self._generating(route))
        keyed.post("/v1/messages/count_tokens")(self._answering(count_tokens))
        keyed.get("/v1/models")(self.models)
        keyed.get("/v1/models/{name:path}")(self.model)
        keyed.post("/tokenize")(self._answering(tokenization.tokenize))
        keyed.post("/detokenize")(self._answering(tokenization.detokenize))
        keyed.get("/tokenizer_info")(self.tokenizer_info)
        app = make_app(keyed, self.health, self._metrics.registry, self._settings)
        app.get("/version")(self.version)
        add_page(app)
        return app

    async def version(self) -> Response:
        return json_response({"version": version("outrider")})

    async def models(self) -> Response:
        names = self._model.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}  # Anthropic's
        return json_response({"object": "list", "data": [*map(self._card, names)]} | page)

    async def model(self, name: str) -> Response:
        return json_response(self._card(self._model.name_for(Body(model=name))))

    async def tokenizer_info(self) -> Response:
        return json_response(tokenization.tokenizer_info(self._model))

    async def health(self) -> Response:
        self.steps.check_health()
        return json_response({"status": "ok"})

    def _observe(self, delivery: Delivery, now: float) -> None:
        self._metrics.observe(delivery, now)
        if self._settings.access_log:
            log_ending(delivery, now)

    def _generating(self, route: Route) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            arrived_at = time.monotonic()

            def work(fields: Json) -> tuple[Reply, bool]:
                return route.reply(self._model, body := parse(fields, route.body)), body.stream

            self._check_room(1)
            reply, is_streamed = await self._preparing.run(request, work)
            self._check_room(len(reply.requests))  # others may have come in meanwhile
            return Generation(self.steps, reply, is_streamed, arrived_at)

        return endpoint

    def _answering(self, work: Callable[[ServedModel, Json], Json]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            if self._preparing.count >= self._most_unfinished:
                raise ApiError(429, "the queue is full; retry later", "queue_full")
            return await self._preparing.run(request, lambda x: json_response(work(self._model, x)))

        return endpoint

    def _check_room(self, choices: int) -> None:
        """An idle server takes any request, or one with many choices could never get in."""
        self.steps.check_open()
        unfinished = self.steps.num_unfinished + self._preparing.count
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
            # Anthropic's
            "type": "model",
            "lifecycle": "active",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._model.created, UTC).isoformat(),
        }
