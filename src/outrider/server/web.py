"""What the server and the router both do with HTTP: keys, bodies, errors and hang-ups."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from outrider.errors import StageError
from outrider.server.errors import ApiError
from outrider.server.settings import MAX_BODY_BYTES, ServerSettings

Probe = Callable[[], Awaitable[Response]]
Result = TypeVar("Result")

# An SSE comment keeps proxies and Node.js from timing out, and no benchmark counts it as a token.
SILENCE_SECONDS = 15.0
KEEP_ALIVE = b": keep-alive\n\n"
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    hints = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return json_response(error.for_path(path), error.status, hints.get(error.status))


def make_app(
    keyed: APIRouter, health: Probe, metrics: CollectorRegistry, settings: ServerSettings
) -> FastAPI:
    """Only the `keyed` routes need the API key, since probes and scrapers carry none."""

    async def scrape() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    async def check_key(request: Request) -> None:
        if not (keys := settings.api_keys):
            return
        offered = (each.encode("latin-1") for each in keys_of(request))
        if not any([secrets.compare_digest(x, key.encode()) for x in offered for key in keys]):  # noqa: C419 (in constant time)
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, "invalid_api_key")

    app = FastAPI(openapi_url=None)
    app.include_router(keyed, dependencies=[Depends(check_key)])
    app.get("/health")(health)
    app.get("/metrics")(scrape)
    for kind in (ApiError, ValueError, RecursionError, StageError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    if origins := settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def keys_of(request: Request) -> list[str]:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    return [
        *filter(None, (bearer * (scheme.lower() == "bearer"), request.headers.get("x-api-key")))
    ]


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    raw = bytearray()
    try:
        async for piece in request.stream():
            raw += piece
            if len(raw) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ValueError("the request body was cut short") from None
    return bytes(raw)


async def race(*rivals: Coroutine[Any, Any, Result]) -> Result:
    """The outcome of whichever ends first; in a tie, of the earlier. The others are cancelled."""
    tasks = [asyncio.create_task(rival) for rival in rivals]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


async def disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _explain(request: Request, error: Exception) -> Response:
    return error_response(ApiError.of(error), request.url.path)
