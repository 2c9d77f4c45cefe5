"""Runs a reply's requests, and sends it whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Iterable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outrider.engine.step_loop import StepLoop, Stream
from outrider.errors import StageError
from outrider.outputs import CompletionOutput
from outrider.server import web
from outrider.server.errors import ApiError
from outrider.server.reply import Event, Reply
from outrider.server.web import SILENCE_SECONDS

# LangChain gives up after two minutes without a real event, so some silences end in an empty one.
SILENCES_PER_HEARTBEAT = 4
LIGHT_TOKENS = 64  # with more to write up, as for a slow reader, that leaves the event loop


class Generation(Response):
    """The requests live as long as this call does: if the client goes, they are aborted."""

    def __init__(self, steps: StepLoop, reply: Reply, streamed: bool, arrived_at: float) -> None:
        super().__init__()
        self._steps, self._reply = steps, reply
        self._streamed, self._arrived_at = streamed, arrived_at

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._steps.stream(self._reply.requests, self._arrived_at) as stream:
            if self._streamed:
                sending = self._send_events(stream, send)
            else:
                sending = self._send_whole(stream, scope, receive, send)
            await web.race(sending, web.disconnection(receive))

    async def _send_whole(self, stream: Stream, scope: Scope, receive: Receive, send: Send) -> None:
        outputs = _without_errors(await stream.read_all())
        # Naming the tokens of many scored prompts takes long enough to stall other streams.
        response = await asyncio.to_thread(lambda: web.json_response(self._reply.whole(outputs)))
        await response(scope, receive, send)

    async def _send_events(self, stream: Stream, send: Send) -> None:
        reply, writer = self._reply, EventWriter(send)
        await send({"type": "http.response.start", "status": 200, "headers": web.STREAM_HEADERS})
        await writer.write(_encode(reply.opening()))
        is_scored = reply.requests[0].params.prompt_logprobs is not None
        keeping_alive = asyncio.create_task(writer.keep_alive(reply.heartbeat))
        try:
            async for deltas in stream:
                events = (event for each in _without_errors(deltas) for event in reply.events(each))
                is_heavy = is_scored or sum(len(x.token_ids) for x in deltas) > LIGHT_TOKENS
                await writer.write(
                    await asyncio.to_thread(_encode, events) if is_heavy else _encode(events)
                )
            ending = reply.closing()
        except (StageError, ApiError) as error:
            ending = reply.failure(ApiError.of(error))
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": _encode(ending)})


class EventWriter:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._written_at = time.monotonic()
        self._silences = 0

    async def write(self, data: bytes, silences: int = 0) -> None:
        if data:
            self._written_at, self._silences = time.monotonic(), silences
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def keep_alive(self, heartbeat: Callable[[], Event]) -> None:
        """A task of its own, since a timeout on each read would cost every token a timer."""
        while True:
            if (wait := self._written_at + SILENCE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            elif self._silences + 1 < SILENCES_PER_HEARTBEAT:
                await self.write(web.KEEP_ALIVE, self._silences + 1)
            else:
                await self.write(_encode([heartbeat()]))


def _without_errors(outputs: list[CompletionOutput]) -> list[CompletionOutput]:
    for output in outputs:
        if output.finish_reason == "error":  # the request's own grammar failed, hence a 400
            raise ApiError(400, str(output.stop_reason))
    return outputs


def _encode(events: Iterable[Event]) -> bytes:
    return b"".join(map(_frame, events))


def _frame(event: Event) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return b"%sdata: %s\n\n" % (name, msgspec.json.encode(event))
