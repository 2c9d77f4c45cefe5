"""The servers behind a router, and which of them to try first."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx2

from outrider.server.web import race

log = logging.getLogger(__name__)

CONNECT_SECONDS = 3.0
PROBE_SECONDS = 5.0  # between checks on a server that is being waited for, and for each to pass
REST_SECONDS = 10.0  # for which a server that has timed out is passed over


@dataclass(eq=False)
class Upstream:
    url: str
    unfinished: int = 0
    is_down: bool = False
    rests_until: float = 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self.rests_until

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.unfinished += 1
        try:
            yield
        finally:
            self.unfinished -= 1

    async def is_healthy(self, client: httpx2.AsyncClient) -> bool:
        with suppress(httpx2.HTTPError):
            return (await client.get(f"{self.url}/health", timeout=PROBE_SECONDS)).is_success
        return False

    async def send(
        self, client: httpx2.AsyncClient, request: httpx2.Request, stream: bool = False
    ) -> httpx2.Response:
        """A long prompt may take any time, so it is silence from /health that ends the wait."""
        try:
            response = await race(client.send(request, stream=stream), self._silence(client))
        except httpx2.HTTPError as error:
            self._fail(error)
            raise
        self.is_down, self.rests_until = False, 0.0
        return response

    def _fail(self, error: Exception) -> None:
        if not self.is_down:
            log.warning("%s is not answering: %s", self.url, str(error) or type(error).__name__)
        self.is_down = True
        if isinstance(error, httpx2.TimeoutException):  # a refused connection is cheap to retry
            self.rests_until = time.monotonic() + REST_SECONDS

    async def _silence(self, client: httpx2.AsyncClient) -> httpx2.Response:
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            with suppress(httpx2.NetworkError, httpx2.ProtocolError):  # it may be draining
                await client.get(f"{self.url}/health", timeout=PROBE_SECONDS)


def best_first(upstreams: list[Upstream]) -> list[Upstream]:
    return sorted(upstreams, key=lambda each: (each.is_resting, each.unfinished))


def open_client() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32),
        trust_env=False,  # a proxy meant for the internet cannot reach these
    )
