"""From settings to a listening server, and back."""

from contextlib import closing

from outrider.config.options import EngineOptions
from outrider.engine.engine import Engine
from outrider.server.app import Api
from outrider.server.listening import HttpServer, take_port
from outrider.server.settings import ServerSettings


def run(options: EngineOptions, settings: ServerSettings) -> None:
    """Serves until SIGTERM or SIGINT, and then until the requests in progress have finished."""
    with take_port(settings) as listener:  # a taken port is found before the load
        api = Api(Engine(options), settings)
        with closing(api.steps):
            server = HttpServer(api.app(), settings, api.steps.stop)
            server.listen(listener, f"Serving {options.model}")
