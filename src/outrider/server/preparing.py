"""Parsing, templates, tokenising and grammars: off the event loop, and while the client waits."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request

from outrider.patience import GaveUp, Patience
from outrider.server import web
from outrider.server.errors import ApiError
from outrider.server.fields import Json, read_fields
from outrider.server.settings import MAX_PREPARING_SECONDS

Result = TypeVar("Result")

# Bodies up to each size have threads of their own, so a small one never waits behind large ones.
# Each thread takes the GIL from the steps, and memory by the size of its body, so they are few.
LANES = {1 << 12: 2, 1 << 16: 2, 1 << 20: 2, 1 << 62: 1}


class Preparing:
    def __init__(self) -> None:
        self.count = 0  # of requests that wait for a thread, or have one
        self._lanes = {size: ThreadPoolExecutor(n, "preparing") for size, n in LANES.items()}

    async def run(self, request: Request, work: Callable[[Json], Result]) -> Result:
        patience = Patience(MAX_PREPARING_SECONDS)

        async def prepare(raw: bytes) -> Result:
            lane = next(pool for size, pool in self._lanes.items() if len(raw) <= size)
            try:
                return await asyncio.wrap_future(
                    lane.submit(patience.run, lambda: work(read_fields(raw)))
                )
            except GaveUp as error:
                raise ApiError.of(error) from None

        async def hang_up() -> Result:
            await web.disconnection(request.receive)
            raise ApiError(499, "the client has left")

        raw = await web.read_body(request)
        self.count += 1
        try:
            return await web.race(prepare(raw), hang_up())
        finally:
            self.count -= 1
            patience.is_abandoned.set()
