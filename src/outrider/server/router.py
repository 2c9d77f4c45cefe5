"""A proxy that has a prefill server compute each prompt, and a decode server write the answer.

The two meet only in the store that they are configured with. Nothing of a request says where that
is, and the answer is the decode server's own, so a failed prefill costs only a recompute.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from urllib.parse import quote

import httpx2
import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CollectorRegistry, Counter
from starlette.types import Receive, Scope, Send

from outrider.server import web
from outrider.server.errors import ApiError
from outrider.server.fields import read_fields
from outrider.server.listening import HttpServer, take_port
from outrider.server.protocol import Json
from outrider.server.settings import ServerSettings
from outrider.server.upstream import CONNECT_SECONDS, Upstream, best_first, open_client
from outrider.server.web import SILENCE_SECONDS

logger = logging.getLogger("outrider")

GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
# Fields that do not change the prompt, and so are not sent to the prefill server.
ABOUT_THE_ANSWER = {
    *("stream", "stream_options", "n", "min_tokens", "logprobs", "top_logprobs", "echo"),
    *("max_completion_tokens", "max_output_tokens"),
}
MISSED_KEEP_ALIVES = 4  # after which a stream's server is taken to be frozen
PASSED_BACK = ("content-type", "retry-after", "www-authenticate")


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    headers: dict[bytes, bytes]
    body: bytes
    prefill: bytes | None  # the body for the prefill server, if one can help
    streamed: bool


class Router:
    """Servers get `server_key`, or else the client's own."""

    def __init__(
        self,
        prefill: list[str],
        decode: list[str],
        settings: ServerSettings,
        server_key: str | None = None,
    ) -> None:
        self._prefillers = [*map(Upstream, prefill)]
        self._decoders = [*map(Upstream, decode)]
        self._settings, self._server_key = settings, server_key
        self._client = open_client()
        self._refusals: set[tuple[Upstream, int]] = set()
        self._registry = CollectorRegistry()
        self._prefills = Counter(
            "outrider:router_prefills",
            "Prompts for the prefill servers, by what became of them.",
            ["outcome"],
            registry=self._registry,
        )
        for outcome in ("done", "refused", "failed"):
            self._prefills.labels(outcome)

    def app(self) -> FastAPI:
        keyed = APIRouter()
        for path in (*GENERATING, "/tokenize", "/detokenize", "/v1/messages/count_tokens"):
            keyed.post(path)(self.relay)
        for path in ("/v1/models", "/v1/models/{name:path}", "/tokenizer_info"):
            keyed.get(path)(self.relay)
        return web.make_app(keyed, self.health, self._registry, self._settings)

    async def health(self) -> Response:
        checks = (each.is_healthy(self._client) for each in self._decoders)
        if not any(await asyncio.gather(*checks)):
            raise ApiError(503, "no decode server is healthy", "no_decode_server")
        return web.json_response({"status": "ok"})

    async def relay(self, request: Request) -> Response:
        path, body = request.scope["path"], await web.read_body(request)
        if {".", ".."} & {*path.split("/")}:  # it would lead to another route of the server's
            raise ApiError(404, "Not Found")
        fields = read_fields(body) if path in GENERATING else {}
        headers = {b"content-type": b"application/json", b"accept-encoding": b"identity"}
        if self._server_key:
            headers[b"authorization"] = f"Bearer {self._server_key}".encode()
        else:
            given = {name: request.headers.get(name) for name in ("authorization", "x-api-key")}
            headers |= {name.encode(): key.encode("latin-1") for name, key in given.items() if key}
        prefill, streamed = _prefill_body(fields), fields.get("stream") is True
        return Relay(self, Call(request.method, quote(path), headers, body, prefill, streamed))

    async def prefill(self, call: Call) -> None:
        """When a producer has answered, the prompt is in the store."""
        if call.prefill is None:
            return
        outcome = "failed"
        for server in best_first(self._prefillers):
            if server.is_resting:
                break
            with server.in_use(), suppress(httpx2.HTTPError):
                request = self._request(server, call, call.prefill)
                response = await server.send(self._client, request)
                if not response.is_success:
                    self._note_refusal(server, response)
                # The decode server will say what is wrong with a request that was refused.
                if response.status_code < 500 and response.status_code != 429:
                    outcome = "done" if response.is_success else "refused"
                    break
        self._prefills.labels(outcome).inc()

    def _note_refusal(self, server: Upstream, response: httpx2.Response) -> None:
        """Once for each status. No client would hear of a server that refuses every prompt."""
        if (refusal := (server, response.status_code)) not in self._refusals:
            self._refusals.add(refusal)
            logger.warning(
                "The prefill server %s answered %d: %.200r. Further ones like it are only counted",
                server.url,
                response.status_code,
                response.text,
            )

    async def decode(self, call: Call, held: AsyncExitStack) -> httpx2.Response:
        """The first response that is not a 429 or 503, or the last server's. Its body is unread."""
        servers = best_first(self._decoders)
        silence = MISSED_KEEP_ALIVES * SILENCE_SECONDS if call.streamed else None
        failure = ApiError(503, "no decode server is answering", "no_decode_server")
        for server in servers:
            async with AsyncExitStack() as attempt:
                attempt.enter_context(server.in_use())
                with suppress(httpx2.HTTPError):
                    request = self._request(server, call, call.body, silence)
                    response = await server.send(self._client, request, stream=True)
                    attempt.push_async_callback(response.aclose)
                    if response.status_code not in (429, 503) or server is servers[-1]:
                        held.push_async_exit(attempt.pop_all())
                        return response
                    if response.status_code == 429:
                        failure = ApiError(429, "the queues are full; retry later", "queue_full")
        raise failure

    def _request(
        self, server: Upstream, call: Call, body: bytes, silence: float | None = None
    ) -> httpx2.Request:
        timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS, read=silence)
        return self._client.build_request(
            call.method, server.url + call.path, headers=call.headers, content=body, timeout=timeout
        )


class Relay(Response):
    """If the client goes, the servers' connections are closed, and they abort its request."""

    def __init__(self, router: Router, call: Call) -> None:
        super().__init__()
        self._router, self._call = router, call
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        await web.race(self._answer(scope, receive), web.disconnection(receive))

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        path = self._call.path
        try:
            await self._prefill()
            whole = await self._decode()
        except ApiError as error:
            whole = web.error_response(error, path)
        except httpx2.HTTPError:
            whole = web.error_response(
                ApiError(502, "the decode server broke off", "broken_off"), path
            )
        if whole is None:
            await self._stream(b"", is_last=True)
        elif self._is_streaming:  # it is an error, and too late for its status
            form = (
                b"event: error\ndata: %s\n\n"
                if path == "/v1/messages"
                else b"data: %s\n\ndata: [DONE]\n\n"
            )
            await self._stream(form % whole.body, is_last=True)
        else:
            await whole(scope, receive, self._send)

    async def _decode(self) -> Response | None:
        """Passes a stream on, or returns any other answer."""
        async with AsyncExitStack() as held:
            response = await self._router.decode(self._call, held)
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                headers = {k: v for k, v in response.headers.items() if k in PASSED_BACK}
                return Response(await response.aread(), response.status_code, headers)
            async for events in _whole_events(response):
                await self._stream(events)
        return None

    async def _prefill(self) -> None:
        """A long prefill starts the stream early, with status 200, so as to send keep-alives."""
        prefilling = asyncio.create_task(self._router.prefill(self._call))
        try:
            while not (await asyncio.wait([prefilling], timeout=SILENCE_SECONDS))[0]:
                if self._call.streamed:
                    await self._stream(web.KEEP_ALIVE)
            prefilling.result()
        finally:
            prefilling.cancel()

    async def _stream(self, data: bytes, is_last: bool = False) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": web.STREAM_HEADERS}
            )
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})


def run(router: Router, settings: ServerSettings) -> None:
    with take_port(settings) as listener:
        HttpServer(router.app(), settings).listen(listener, "Routing")


def _prefill_body(fields: Json) -> bytes | None:
    """None for a prompt that is to be scored, which the decode server has to compute itself."""
    is_scored = "prompt_logprobs" in fields or (fields.get("echo") and "logprobs" in fields)
    if is_scored or not fields:
        return None
    kept = {name: value for name, value in fields.items() if name not in ABOUT_THE_ANSWER}
    kept.pop("model", None)  # it may go by another name there
    return msgspec.json.encode(kept | {"max_tokens": 1})


async def _whole_events(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Yields only complete events, so that an error event can follow if the server breaks off."""
    yield b""  # the headers need not wait for the first event
    pending = b""
    async for data in response.aiter_raw():
        events, end, pending = (pending + data).rpartition(b"\n\n")
        if end:
            yield events + end
