import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import openai
import pytest

from outrider import LLM
from outrider.engine.engine import Engine
from outrider.options import EngineOptions
from outrider.server.app import Api
from outrider.server.run import HttpServer, bind
from outrider.server.settings import ServerSettings

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from server_client import Server

NGRAM = {"method": "ngram", "num_speculative_tokens": 8, "adaptive": False}


def pytest_configure(config):
    # The SDK says this of /v1/completions, which evaluation tools still depend on.
    config.addinivalue_line("filterwarnings", "ignore:^deprecated$:DeprecationWarning")


@contextmanager
def threaded_server(model, options=None, **settings):
    """On a real socket but in this process, which saves seconds of imports."""
    settings = ServerSettings(served_model_names=["tiny"], access_log=False, **settings)
    options = {"num_threads": 1, "speculative_config": NGRAM} | (options or {})
    api = Api(Engine(EngineOptions(model=str(model), **options)), settings)
    with closing(api.steps), bind("127.0.0.1", 0) as listener:
        listener.listen()
        http = HttpServer(api, settings)
        thread = threading.Thread(target=http.run, args=[[listener]])
        thread.start()
        server = Server(listener.getsockname()[1])
        server.steps, server.http = api.steps, http
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unset", max_retries=0) as client:
            server.client = client
            try:
                yield server
            finally:
                http.should_exit = True
                thread.join()


@pytest.fixture
def start_server():
    with ExitStack() as servers:
        yield lambda *args, **kwargs: servers.enter_context(threaded_server(*args, **kwargs))


@pytest.fixture(scope="session")
def server(llama):
    """Two stages and a drafter."""
    with threaded_server(llama, {"pipeline_parallel_size": 2, "num_threads": 2}) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture(scope="session")
def offline(llama):
    """One stage and no drafter."""
    with LLM(llama, num_threads=1) as llm:
        yield llm


@pytest.fixture
def accepts_drafts(server):
    before = server.steps.engine.scheduler.stats.accepted_tokens
    yield
    assert server.steps.engine.scheduler.stats.accepted_tokens > before
