"""From settings to a listening server, and back."""

import gc
import logging
import sys
from contextlib import closing

from outrider.config.options import EngineOptions
from outrider.server.listening import HttpServer, take_port
from outrider.server.settings import ServerSettings

logger = logging.getLogger("outrider")


def run(options: EngineOptions, settings: ServerSettings) -> None:
    """Serves until SIGTERM or SIGINT, and then until the requests in progress have finished."""
    with take_port(settings) as listener:
        # These are slow, so a taken port is found first.
        from outrider.engine.engine import Engine
        from outrider.server.app import Api

        engine = Engine(options, chat=settings.chat)
        api = Api(engine, settings)
        if engine.tokenizer and (dialect := engine.dialect()).can_chat:
            logger.info(
                "Tools    %s; thoughts: %s",
                dialect.tool_format.name,
                dialect.reasoning_name or "none",
            )
        # A collection would walk all of PyTorch, and a busy thread would hold up each op for 5 ms.
        gc.freeze()
        sys.setswitchinterval(0.001)
        with closing(api.steps):
            server = HttpServer(api.app(), settings, api.steps.stop)
            server.listen(listener, f"Serving {options.model}")
