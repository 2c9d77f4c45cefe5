"""From settings to a listening server, and back."""

from contextlib import closing

from outrider.config.options import EngineOptions
from outrider.server.listening import HttpServer, take_port
from outrider.server.settings import ServerSettings


def run(options: EngineOptions, settings: ServerSettings) -> None:
    """Serves until SIGTERM or SIGINT, and then until the requests in progress have finished."""
    with take_port(settings) as listener:
        # These are slow, so a taken port is found first.
        from outrider.engine.engine import Engine
        from outrider.server.app import Api

        api = Api(Engine(options, chat=settings.chat), settings)
        with closing(api.steps):
            server = HttpServer(api.app(), settings, api.steps.stop)
            server.listen(listener, f"Serving {options.model}")
