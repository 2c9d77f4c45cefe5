"""Steps the engine on a thread of its own, and streams what it writes to an event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import partial

from outrider.core.request import Request
from outrider.engine.engine import Engine
from outrider.errors import StageError
from outrider.ops.pages import release_freed
from outrider.outputs import CompletionOutput

log = logging.getLogger(__name__)

LAST_STEP_SECONDS = 10.0  # on closing, before the stages are killed in mid-step
IDLE_SECONDS = 1.0  # after which the memory that large requests took is given back
LONGEST_PAUSE = 0.3  # seconds, in a stream, for the sake of others' prompts


class Stream:
    """What some requests have written since their reader last looked. Unread pieces of a
    completion merge, so the engine never waits for a reader."""

    def __init__(self, requests: list[Request]) -> None:
        self.loop = asyncio.get_running_loop()
        self._unfinished = len(requests)
        self._scoring = [request for request in requests if request.needs_prompt_scores]
        self._unread: dict[int, CompletionOutput] = {}
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def finished(self) -> bool:
        return not (self._unfinished or self._unread)

    async def read(self) -> list[CompletionOutput]:
        """The unread output of each request that has any, indexed by its place in the stream."""
        await self._wait(self._is_readable)
        deltas, self._unread = self._unread, {}
        return [deltas[index] for index in sorted(deltas)]

    async def read_all(self) -> list[CompletionOutput]:
        await self._wait(lambda: not self._unfinished)
        return await self.read()

    async def __aiter__(self) -> AsyncIterator[list[CompletionOutput]]:
        while not self.finished:
            yield await self.read()

    def put(self, delta: CompletionOutput) -> None:
        self._unfinished -= delta.finish_reason is not None
        if (unread := self._unread.setdefault(delta.index, delta)) is not delta:
            unread.extend(delta)
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()

    def _is_readable(self) -> bool:
        # One choice scores the prompt for all, so the others' output is held until it has.
        scored = not any(request.needs_prompt_scores for request in self._scoring)
        return bool(self._unread) and (scored or not self._unfinished)

    async def _wait(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()


@dataclass
class Delivery:
    """Where a request's tokens go, and when they went."""

    request: Request
    stream: Stream
    index: int
    arrived_at: float
    first_token_at: float | None = None
    last_token_at: float | None = None
    tokens_sent: int = 0
    total_logprob: float = 0.0

    def next_delta(self, now: float) -> CompletionOutput:
        request, start = self.request, self.tokens_sent
        tokens = request.tokens[request.prompt_length + start : request.length]
        logprobs, wanted = request.logprobs[start:], request.params.logprobs is not None
        self.total_logprob += sum(entries[t].logprob for t, entries in zip(tokens, logprobs))
        self.tokens_sent += len(tokens)
        self.first_token_at, self.last_token_at = self.first_token_at or now, now
        return CompletionOutput(
            index=self.index,
            text=request.transcript.read() if request.transcript else "",
            token_ids=tokens,
            finish_reason=request.finish_reason,
            stop_reason=request.stop_reason,
            logprobs=logprobs if wanted else None,
            cumulative_logprob=self.total_logprob if wanted else None,
        )


Observer = Callable[[Delivery, float], None]


class StepLoop:
    """Only its thread touches the scheduler; others leave orders, which run between steps.

    `observe` is called on that thread, with the time, before each delivery and at each abort.
    """

    def __init__(self, engine: Engine, observe: Observer = lambda delivery, now: None) -> None:
        self.engine = engine
        self._observe, engine.scheduler.longest_pause = observe, LONGEST_PAUSE
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._deliveries: dict[Request, Delivery] = {}
        self._failure: str | None = None
        self._submitted = self._retired = 0  # two counters, so that each has one writing thread
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="step loop", daemon=True)
        self._thread.start()

    @property
    def num_unfinished(self) -> int:
        return self._submitted - self._retired

    def check_health(self) -> None:
        self.check_open()
        self.engine.check_health()

    def check_open(self) -> None:
        """Raises if new requests cannot be taken. They can while a lost stage may yet return."""
        if self._failure:
            raise StageError(self._failure)
        self.engine.executor.check_overdue()

    @contextlib.contextmanager
    def stream(self, requests: list[Request], arrived_at: float | None = None) -> Iterator[Stream]:
        """Starts the requests. Leaving the block aborts those that have not finished."""
        stream, now = Stream(requests), arrived_at or time.monotonic()
        deliveries = [Delivery(each, stream, index, now) for index, each in enumerate(requests)]
        with self._lock:
            self.check_open()
            self._submitted += len(requests)
            self._orders.put(partial(self._add, deliveries))
        try:
            yield stream
        finally:
            if not (stream.finished or self._failure):
                self._orders.put(partial(self._abort, requests))

    def stop(self) -> None:
        """Open streams end with an error after the current step."""
        self._orders.put(None)

    def close(self) -> None:
        self.stop()
        self._thread.join(LAST_STEP_SECONDS)
        self.engine.close()  # which ends a step that waits for a hung stage
        self._thread.join()

    def _run(self) -> None:
        failure = "the engine has been closed"
        try:
            while self._follow_orders():
                try:
                    self._deliver(self.engine.step())
                except StageError as error:  # the stage may yet come back for later requests
                    self._fail_streams(str(error))
                    self._abort(list(self._deliveries))
        except BaseException as error:  # a panic in a Rust extension is not an Exception
            log.error("The engine has stopped: %s", error, exc_info=True)
            failure = str(error) or repr(error)
        with self._lock:
            self._failure = failure
        while not self._orders.empty():  # requests that came too late still need to hear of it
            if (order := self._orders.get()) is not None:
                order()
        self._fail_streams(failure)

    def _fail_streams(self, failure: str) -> None:
        for stream in {delivery.stream for delivery in self._deliveries.values()}:
            _call_soon(stream.loop, partial(stream.fail, StageError(failure)))

    def _follow_orders(self) -> bool:
        """Waits until there is something to step. False means close."""
        while not (self._orders.empty() and self.engine.scheduler.has_requests):
            try:
                order = self._orders.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                release_freed()
                order = self._orders.get()
            if order is None:
                return False
            order()
        return True

    def _add(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            self._deliveries[delivery.request] = delivery
            self.engine.scheduler.add(delivery.request)

    def _abort(self, requests: list[Request]) -> None:
        for request in requests:
            if request in self._deliveries and not self._failure:
                self.engine.scheduler.abort(request)
                self._observe(self._retire(request), time.monotonic())

    def _deliver(self, grown: list[Request]) -> None:
        now = time.monotonic()
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Stream, CompletionOutput]]] = {}
        for request in grown:
            delivery = self._retire(request) if request.finish_reason else self._deliveries[request]
            self._observe(delivery, now)
            deltas = by_loop.setdefault(delivery.stream.loop, [])
            deltas.append((delivery.stream, delivery.next_delta(now)))
        for loop, deltas in by_loop.items():  # one wake-up a step, however many streams
            _call_soon(loop, partial(_hand_out, deltas))

    def _retire(self, request: Request) -> Delivery:
        self._retired += 1
        return self._deliveries.pop(request)


def _hand_out(deltas: list[tuple[Stream, CompletionOutput]]) -> None:
    for stream, delta in deltas:
        stream.put(delta)


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is reading
        loop.call_soon_threadsafe(callback)
