"""A connector behind threads and time limits. Nothing here raises, or waits for long."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from outrider.kv_transfer.connector import Connector
from outrider.kv_transfer.entries import Payload, seal, unseal

READERS = 2
BATCH_BYTES = 1 << 20  # small entries share a call, up to this
BATCHES_AHEAD = 8
MAX_QUEUED_BYTES = 512 << 20
# Moving many bytes may take `timeout`, plus their time at this rate.
SLOWEST_BYTES_PER_SECOND = 20e6
REST_SECONDS = 10.0  # for which a store is left alone after it has been too slow
LAGGING = "it takes saves more slowly than they come"

Result = TypeVar("Result")
Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Store:
    """Whatever fails gives None, and leaves its reason for `take_errors`."""

    def __init__(self, connector: Connector, timeout: float) -> None:
        self.connector, self.timeout = connector, timeout
        self._errors: deque[str] = deque(maxlen=1024)
        self._rests_until = 0.0
        self._writing: deque[tuple[Future[None], int]] = deque()
        self._queued_bytes = 0
        self._reads, self._writes = Jobs(), Jobs()
        self._queues = [self._reads] * READERS + [self._writes]
        self._busy_since: list[float | None] = [None] * len(self._queues)
        # Not an executor's threads, which would keep the process from ending if a call hung.
        for number in range(len(self._queues)):
            threading.Thread(target=self._work, args=[number], name="store", daemon=True).start()

    def take_errors(self) -> list[str]:
        return [self._errors.popleft() for _ in range(len(self._errors))]

    def report(self, error: str) -> None:
        self._errors.append(error)

    def start(self, job: Callable[[], Result]) -> Future[Result | None]:
        """Runs a job that reads from the store."""
        return self._submit(self._reads, job)

    def wait(self, job: Future[Result | None], seconds: float) -> Result | None:
        try:
            return job.result(0 if self.is_resting() else max(0, seconds))
        except TimeoutError:
            job.cancel()
            self._rest()
            return None

    def read(self, keys: list[str]) -> list[memoryview | None]:
        """For jobs. A damaged entry is removed, so that a producer sees the need for a new one."""
        payloads, damaged = [], []
        for key, entry in zip(keys, self.connector.get(keys), strict=True):
            payloads.append(None if entry is None else unseal(key, entry))
            if entry is not None and payloads[-1] is None:
                damaged.append(key)
        if damaged:
            self.report("an entry is damaged")
            with suppress(Exception):  # the sound ones are still of use
                self.connector.delete(damaged)
        return payloads

    def stream(self, sizes: list[tuple[str, int]]) -> Iterator[memoryview | None]:
        """The payloads for some keys, in order. Reading starts now, and stays a little ahead."""
        batches, ahead = _batches(sizes), deque[tuple[Future[Any], int]]()

        def top_up() -> None:
            while len(ahead) < BATCHES_AHEAD and (batch := next(batches, None)):
                ahead.append((self.start(partial(self._read_expected, batch)), len(batch)))

        def payloads(patience: float) -> Iterator[memoryview | None]:
            while ahead:
                (job, count), started = ahead.popleft(), time.monotonic()
                found = self.wait(job, min(patience, self.timeout))
                patience -= time.monotonic() - started
                top_up()
                yield from found or [None] * count

        top_up()
        return payloads(self._patience(sum(size for _, size in sizes)))

    @property
    def room(self) -> int:
        """How many more bytes `write` takes without waiting."""
        while self._writing and self._writing[0][0].done():
            self._queued_bytes -= self._writing.popleft()[1]
        return MAX_QUEUED_BYTES - self._queued_bytes

    def write(self, payloads: dict[str, Payload]) -> None:
        """Queues them. Past `room` it waits for earlier ones, within the time limit."""
        size = sum(len(part) for payload in payloads.values() for part in payload)
        while self.room < size and self._writing and not self.is_resting():
            self.wait(self._writing[0][0], self.timeout)

        def put() -> None:
            self.connector.put({key: seal(key, payload) for key, payload in payloads.items()})

        if not (job := self._submit(self._writes, put)).done():
            self._writing.append((job, size))
            self._queued_bytes += size

    def flush(self) -> None:
        """Waits until all that was written is in the store, or for as long as that may take."""
        deadline = time.monotonic() + self._patience(MAX_QUEUED_BYTES - self.room)
        for job, _ in list(self._writing):
            if not job.done():
                self.wait(job, min(deadline - time.monotonic(), self.timeout))

    def close(self) -> None:
        self.flush()
        self.wait(self.start(self.connector.close), self.timeout)
        for jobs in self._queues:
            jobs.put(None)

    def is_resting(self) -> bool:
        now = time.monotonic()
        is_stuck = any(since and now - since > self.timeout for since in self._busy_since)
        return is_stuck or now < self._rests_until

    def _patience(self, size: int) -> float:
        return self.timeout + size / SLOWEST_BYTES_PER_SECOND

    def _read_expected(self, sizes: list[tuple[str, int]]) -> list[memoryview | None]:
        found = self.read([key for key, _ in sizes])
        fitting = [
            payload if payload is not None and len(payload) == size else None
            for payload, (_, size) in zip(found, sizes)
        ]
        if any(payload is None for payload in fitting):
            self.report("an entry has gone since it was looked up")
        return fitting

    def _submit(self, jobs: Jobs, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        if self.is_resting():
            self._rest()
            future.set_result(None)
        else:
            jobs.put((future, job))
        return future

    def _rest(self) -> None:
        self.report(f"it is too slow for a timeout of {self.timeout:g} s")
        if (now := time.monotonic()) >= self._rests_until:
            self._rests_until = now + REST_SECONDS

    def _work(self, number: int) -> None:
        while order := self._queues[number].get():
            future, job = order
            if future.set_running_or_notify_cancel():
                future.set_result(self._attempt(number, job))
            del order, future, job  # an idle thread should hold no entries

    def _attempt(self, number: int, job: Callable[[], Any]) -> Any:
        if self.is_resting():
            return self._rest()
        started = self._busy_since[number] = time.monotonic()
        try:
            return job()
        except BaseException as error:  # such as asyncio's CancelledError
            return self.report(f"{type(error).__name__}: {error}"[:300])
        finally:
            if time.monotonic() - started >= self.timeout:
                self._rest()
            self._busy_since[number] = None


def _batches(sizes: list[tuple[str, int]]) -> Iterator[list[tuple[str, int]]]:
    batch: list[tuple[str, int]] = []
    total = 0
    for key, size in sizes:
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append((key, size))
        total += size
    if batch:
        yield batch
