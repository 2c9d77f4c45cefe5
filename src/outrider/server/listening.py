"""A socket, and an app served on it until a signal comes."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from outrider.server.settings import ServerSettings

log = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that none is closed just as it is reused.
KEEP_ALIVE_SECONDS = 75
FINAL_ERROR_SECONDS = 5  # for clients to read the error that ends their streams


class HttpServer(uvicorn.Server):
    """`stop_work` is called on the requests that outlast the shutdown's timeout."""

    def __init__(
        self, app: FastAPI, settings: ServerSettings, stop_work: Callable[[], None] = lambda: None
    ) -> None:
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=settings.access_log,
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_timeout + FINAL_ERROR_SECONDS,
        )
        super().__init__(config)
        self._stop_work, self._patience = stop_work, settings.shutdown_timeout

    def listen(self, listener: socket.socket, activity: str) -> None:
        host, port = listener.getsockname()[:2]
        listener.listen(self.config.backlog)
        shown = f"[{host}]" if ":" in host else host
        print(f"{activity} at http://{shown}:{port}", file=sys.stderr, flush=True)
        self.run([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Left to uvicorn, a stream that outlasts the timeout would just break off.
        asyncio.get_running_loop().call_later(self._patience, self._stop_work)
        await super().shutdown(sockets)


def take_port(settings: ServerSettings) -> socket.socket:
    # uvicorn raises the signal again once it has drained, which would skip closing the stages.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    listener = bind(settings.host, settings.port)
    if warning := exposure_warning(listener.getsockname()[0], settings):
        log.warning(warning)
    return listener


def bind(host: str, port: int) -> socket.socket:
    """Not yet listening, so that probes are refused, and do not hang, while the model loads."""
    try:
        # asyncio turns Nagle's delay off only on a socket that names its protocol.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ValueError(
            f"cannot listen on --host {host} --port {port}: {error.strerror}"
        ) from None
    return listener


def exposure_warning(address: str, settings: ServerSettings) -> str | None:
    if settings.api_keys or ipaddress.ip_address(address).is_loopback:
        return None
    return f"warning: anyone who can reach {address} can use this server; set --api-key"
