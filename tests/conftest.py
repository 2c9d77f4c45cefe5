import forking
import psutil
import pytest
import tiny_models
import torch
from transformers.utils import logging

from outrider.cluster import process
from outrider.speculation.head import HeadDrafter

logging.disable_progress_bar()
torch.set_num_threads(1)  # on tiny tensors, more threads only spin against the other test process

LAUNCH, process.launch = process.launch, forking.Forked


@pytest.fixture
def real_processes(monkeypatch):
    """Ranks start as they do for users: slowly, and as children of this process."""
    monkeypatch.setattr(process, "launch", LAUNCH)


@pytest.fixture
def ranks(monkeypatch):
    """The process of every rank started so far, oldest first. Heartbeats are quick."""
    started = []

    def launch(connection):
        forked = forking.Forked(connection)
        started.append(psutil.Process(forked.pid))
        return forked

    monkeypatch.setattr(process, "launch", launch)
    forking.set_heartbeat(0.4, monkeypatch.setattr)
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
