"""`outrider route`"""

from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

from typer import Option

from outrider.cli import listening
from outrider.server.settings import ServerSettings


def route(
    prefill: Annotated[list[str], Option(help="A kv_producer server's URL. Repeatable.")],
    decode: Annotated[list[str], Option(help="A kv_consumer server's URL. Repeatable.")],
    host: listening.Host = ServerSettings.host,
    port: listening.Port = ServerSettings.port,
    api_key: listening.ApiKeys = None,
    server_api_key: Annotated[
        str | None,
        Option(envvar="OUTRIDER_SERVER_API_KEY", help="The servers' key. Unset: the client's."),
    ] = None,
    allowed_origins: listening.Origins = None,
    shutdown_timeout: listening.ShutdownTimeout = ServerSettings.shutdown_timeout,
    access_log: listening.AccessLog = True,
) -> None:
    """Send each prompt to a prefill server, and stream its answer from a decode server."""
    prefill = [_server_url("--prefill", given) for given in prefill]
    decode = [_server_url("--decode", given) for given in decode]
    settings = ServerSettings(
        host=host,
        port=port,
        api_keys=listening.read_api_keys(api_key),
        allowed_origins=listening.read_origins(allowed_origins),
        shutdown_timeout=shutdown_timeout,
        access_log=access_log,
    )

    from outrider.server.router import Router, run  # slow, so after the checks

    run(Router(prefill, decode, settings, server_api_key), settings)


def _server_url(flag: str, given: str) -> str:
    """With or without a scheme, and with or without the /v1 that OpenAI's clients want."""
    url = given if "://" in given else f"http://{given}"
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
        if is_plain and parts.scheme in ("http", "https") and parts.username is None:
            return url.rstrip("/").removesuffix("/v1")
    raise ValueError(f"{flag}: expected a URL such as http://127.0.0.1:8001 (given {given!r:.80})")
