from contextlib import ExitStack

import pytest

from outrider import LLM
from support.threaded import threaded_server


def pytest_configure(config):
    # The SDK says this of /v1/completions, which evaluation tools still depend on.
    config.addinivalue_line("filterwarnings", "ignore:^deprecated$:DeprecationWarning")


@pytest.fixture
def start_server():
    with ExitStack() as servers:
        yield lambda *args, **kwargs: servers.enter_context(threaded_server(*args, **kwargs))


@pytest.fixture(scope="module")
def server(llama):
    """Two stages and a drafter."""
    with threaded_server(llama, {"pipeline_parallel_size": 2, "num_threads": 2}) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return server.client


@pytest.fixture(scope="module")
def offline(llama):
    """One stage and no drafter."""
    with LLM(llama, num_threads=1) as llm:
        yield llm


@pytest.fixture
def accepts_drafts(server):
    before = server.steps.engine.scheduler.stats.accepted_tokens
    yield
    assert server.steps.engine.scheduler.stats.accepted_tokens > before
