"""Servers on a real socket but in this process, which saves seconds of imports."""

import threading
from contextlib import closing, contextmanager

import openai

from outrider.config.options import EngineOptions
from outrider.engine.engine import Engine
from outrider.server.app import Api
from outrider.server.listening import HttpServer, bind
from outrider.server.settings import ServerSettings
from server_client import Server

NGRAM = {"method": "ngram", "num_speculative_tokens": 8, "adaptive": False}


@contextmanager
def listening(http):
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=http.run, args=[[listener]])
        thread.start()
        server = Server(listener.getsockname()[1])
        with openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key="unset",
            max_retries=0,
        ) as client:
            server.http, server.client = http, client
            try:
                yield server
            finally:
                http.should_exit = True
                thread.join()


@contextmanager
def threaded_server(model, options=None, **settings):
    settings = ServerSettings(**{"served_model_names": ["tiny"], "access_log": False} | settings)
    options = {"num_threads": 1, "speculative_config": NGRAM} | (options or {})
    api = Api(Engine(EngineOptions(model=str(model), **options), chat=settings.chat), settings)
    with closing(api.steps), listening(HttpServer(api.app(), settings, api.steps.stop)) as server:
        server.steps = api.steps
        yield server


@contextmanager
def paused(server):
    """Holds the engine before its next step, so that a test need not race it."""
    # A request left over from another test would get to the pause first, and block all orders.
    server.wait_for("vllm:num_requests_waiting", 0)
    server.wait_for("vllm:num_requests_running", 0)
    engine, resume = server.steps.engine, threading.Event()
    step = engine.step
    engine.step = lambda: resume.wait() and step()
    try:
        yield
    finally:
        del engine.step
        resume.set()
