"""A socket, and an app served on it until a signal comes."""

import asyncio
import ipaddress
import logging
import signal
import socket
import ssl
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
        access = logging.getLogger("uvicorn.access")
        access.setLevel(log.getEffectiveLevel())
        access.addFilter(_is_news)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=settings.access_log,
            lifespan="off",
            ssl_keyfile=settings.ssl_keyfile,
            ssl_certfile=settings.ssl_certfile,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_timeout + FINAL_ERROR_SECONDS,
        )
        super().__init__(config)
        self._stop_work, self._patience = stop_work, settings.shutdown_timeout

    def listen(self, listener: socket.socket, activity: str) -> None:
        host, port = listener.getsockname()[:2]
        listener.listen(self.config.backlog)
        shown = f"[{host}]" if ":" in host else host
        print(
            f"{activity} at http{'s' * self.config.is_ssl}://{shown}:{port}",
            file=sys.stderr,
            flush=True,
        )
        self.run([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Left to uvicorn, a stream that outlasts the timeout would just break off.
        asyncio.get_running_loop().call_later(self._patience, self._stop_work)
        await super().shutdown(sockets)


def _is_news(record: logging.LogRecord) -> bool:
    """Probes, and the page, ask every second."""
    *_, path, _, status = record.args or ("", "", 0)
    return log.isEnabledFor(logging.DEBUG) or not (
        path in ("/health", "/metrics") and status == 200
    )


def take_port(settings: ServerSettings) -> socket.socket:
    # uvicorn raises the signal again once it has drained, which would skip closing the stages.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    if settings.ssl_certfile or settings.ssl_keyfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                settings.ssl_certfile or "", settings.ssl_keyfile
            )
        except OSError as error:
            raise ValueError(f"--ssl-certfile and --ssl-keyfile cannot be used: {error}") from None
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
