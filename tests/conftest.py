import gc
import threading

import psutil
import pytest
import torch
from transformers.utils import logging

from outrider.executor.cluster import process
from outrider.speculation.head import HeadDrafter
from support import forking, tiny_models

logging.disable_progress_bar()
torch.set_num_threads(1)  # on tiny tensors, more threads only spin against the other test process

LAUNCH, process.launch = process.launch, forking.Forked


def pytest_collection_finish():
    gc.freeze()  # a collection over all that has been imported would stall every thread


def an_engine_is_open():
    """Of those with several ranks."""

    def look():
        return any(thread.name == "supervisor" for thread in threading.enumerate())

    if look():
        gc.collect()  # an engine closes when it is dropped
    return look()


@pytest.fixture(scope="module", autouse=True)
def engines_end_with_their_file():
    """Or they would meet whatever the next file patches, and which file that is varies."""
    yield
    assert not an_engine_is_open()


@pytest.fixture
def real_processes(monkeypatch):
    """Ranks start as they do for users: slowly, and as children of this process."""
    monkeypatch.setattr(process, "launch", LAUNCH)


@pytest.fixture
def quick_heartbeats(monkeypatch):
    """Only for tests that wait out a silence, since any stall of the machine now looks like one."""
    assert not an_engine_is_open(), "its ranks would seem frozen"
    forking.set_heartbeat(0.6, monkeypatch.setattr)


@pytest.fixture
def ranks(monkeypatch):
    """The process of every rank started so far, oldest first."""
    started = []

    def launch(connection):
        forked = forking.Forked(connection)
        started.append(psutil.Process(forked.pid))
        return forked

    monkeypatch.setattr(process, "launch", launch)
    yield started
    assert not psutil.wait_procs(started, timeout=5)[1], "a rank has been left running"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Six layers, with a tokenizer and a chat template."""
    return tiny_models.add_tokenizer(tiny_models.make("llama", tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    """The first five layers of `llama`: a drafter that is often right and often wrong."""
    folder = tmp_path_factory.mktemp("small_llama")
    return tiny_models.add_tokenizer(tiny_models.make("llama", folder, num_hidden_layers=5))


@pytest.fixture
def draft_logits(monkeypatch):
    """Every round's logits for the step's first request."""
    seen, widen = [], HeadDrafter._widen

    def record(self, logits):
        seen.append(logits[0].clone())
        return widen(self, logits)

    monkeypatch.setattr(HeadDrafter, "_widen", record)
    return seen
