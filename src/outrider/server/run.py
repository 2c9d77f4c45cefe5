"""From settings to a listening server, and back."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
from contextlib import closing

import uvicorn

from outrider.engine.engine import Engine
from outrider.options import EngineOptions
from outrider.server.app import Api
from outrider.server.settings import ServerSettings

log = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that none is closed just as it is reused.
KEEP_ALIVE_SECONDS = 75
LAST_WORDS_SECONDS = 5  # for clients to read the error that ends their streams


def run(options: EngineOptions, settings: ServerSettings) -> None:
    """Serves until SIGTERM or SIGINT, and then until the requests in progress have finished."""
    # uvicorn raises the signal again once it has drained, which would skip closing the stages.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    with bind(settings.host, settings.port) as listener:  # a taken port is found before the load
        host, port = listener.getsockname()[:2]
        if warning := exposure_warning(host, settings):
            log.warning(warning)
        api = Api(Engine(options), settings)
        with closing(api.steps):
            server = HttpServer(api, settings)
            listener.listen(server.config.backlog)
            shown = f"[{host}]" if ":" in host else host
            print(f"Serving {options.model} at http://{shown}:{port}", file=sys.stderr, flush=True)
            server.run([listener])


class HttpServer(uvicorn.Server):
    def __init__(self, api: Api, settings: ServerSettings) -> None:
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        config = uvicorn.Config(
            api.app(),
            log_config=None,
            access_log=settings.access_log,
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_timeout + LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._stop_engine, self._patience = api.steps.stop, settings.shutdown_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Left to uvicorn, a stream that outlasts the timeout would just break off.
        asyncio.get_running_loop().call_later(self._patience, self._stop_engine)
        await super().shutdown(sockets)


def bind(host: str, port: int) -> socket.socket:
    """Not yet listening, so that probes are refused, and do not hang, while the model loads."""
    try:
        # asyncio turns Nagle's delay off only on a socket that names its protocol.
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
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
