"""The link between accelerators: over gloo on host tensors, and over NCCL given two GPUs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed as dist

from outrider.distributed.collectives import LIBRARIES
from outrider.distributed.device_link import DeviceReceiver, DeviceSender, can_link
from outrider.errors import StageError
from support.ranks import gloo

WIDTHS = {"hidden": 24, "selected entries": 5}


@pytest.fixture(params=[("cpu", "cpu"), ("cuda:0", "cuda:1")], ids=["gloo", "gpus"])
def link(request, monkeypatch):
    source, target = map(torch.device, request.param)
    if source.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setitem(LIBRARIES, "cpu", gloo)
    store = dist.HashStore()
    ends = DeviceSender(store, source, WIDTHS), DeviceReceiver(store, target, WIDTHS)
    for end in ends:
        end.wait_until_connected()
    yield *ends, source
    for end in ends:
        end.close()


def test_a_sender_runs_ahead_and_reuses_its_buffers(link):
    sender, receiver, device = link
    buffers = {name: torch.empty(4096, width, device=device) for name, width in WIDTHS.items()}
    sent = []
    for rows in (3, 4096, 1, 3):
        tensors = {name: each[:rows].normal_() for name, each in reversed(buffers.items())}
        sent.append({name: each.to("cpu", copy=True) for name, each in tensors.items()})
        sender.send(tensors)
    received = [receiver.receive(len(tensors["hidden"])) for tensors in sent]
    torch.testing.assert_close(received, sent, rtol=0, atol=0, check_device=False)


def test_closing_releases_a_receiver_whose_peer_is_silent(link):
    _, receiver, _ = link
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(receiver.receive, 2)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        receiver.close("stage 0 has died")
        with pytest.raises(StageError, match="stage 0 has died"):
            waiting.result(5)
    with pytest.raises(StageError, match="stage 0 has died"):
        receiver.receive(2)


def test_only_two_cards_of_one_kind_are_linked():
    assert can_link("cuda:0", "cuda:1")
    assert not can_link("cuda:0", "cuda:0")
    assert not can_link("cuda:0", "cpu")
    assert not can_link("cpu", "cpu")
