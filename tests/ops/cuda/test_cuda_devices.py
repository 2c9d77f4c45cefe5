"""Which device each stage gets, on machines that the tests make up."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

from outrider.config.options import EngineOptions
from outrider.ops import rank_devices


@pytest.fixture
def place(monkeypatch):
    def place(gpus=0, packages=("triton",), stages=None, old=(), **keywords):
        def properties(index):
            return SimpleNamespace(name="Tesla T4", major=7 if index in old else 8, minor=5)

        with monkeypatch.context() as machine:
            machine.setattr(torch.cuda, "is_available", lambda: gpus > 0)
            machine.setattr(torch.cuda, "device_count", lambda: gpus)
            machine.setattr(torch.cuda, "get_device_properties", properties)
            machine.setattr(importlib.util, "find_spec", lambda name: name in packages or None)
            options = EngineOptions(model="any", **keywords)
            devices = rank_devices(options, stages or range(options.num_stages))
            return [" ".join(ranks) for ranks in devices]

    return place


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["cpu"]),
        ({"gpus": 1}, ["cuda:0"]),
        ({"gpus": 1, "backend": "cpu"}, ["cpu"]),
        ({"gpus": 2, "old": [1]}, ["cuda:0"]),
        ({"gpus": 2, "old": [1], "tensor_parallel_size": 2}, ["cpu cpu"]),
        ({"gpus": 1, "old": [0], "backend": "reference"}, ["cuda:0"]),
        ({"gpus": 1, "old": [0], "device": "cuda"}, ["cuda:0"]),
        ({"gpus": 2, "pipeline_parallel_size": 3}, ["cuda:0", "cuda:1", "cuda:0"]),
        ({"gpus": 2, "device": "cuda, cpu,cuda"}, ["cuda:0", "cpu", "cuda:1"]),
        ({"gpus": 2, "device": ["cuda:1", "cpu"]}, ["cuda:1", "cpu"]),
        ({"backend": "cuda", "device": "cpu"}, ["cpu"]),
        ({"backend": "npu", "device": "cpu"}, ["cpu"]),
        ({"tensor_parallel_size": 2}, ["cpu cpu"]),
        (
            {"gpus": 4, "pipeline_parallel_size": 2, "tensor_parallel_size": 2},
            ["cuda:0 cuda:1", "cuda:2 cuda:3"],
        ),
        ({"gpus": 4, "device": "cuda:1", "tensor_parallel_size": 2}, ["cuda:1 cuda:2"]),
        ({"gpus": 2, "device": "cuda:7,cuda,cpu", "stages": range(1, 3)}, ["cuda:0", "cpu"]),
    ],
)
def test_placement(place, options, expected):
    assert place(**options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device: expected one of"),
        ({"device": []}, "device: expected one of"),
        ({"device": "cpu,cpu", "pipeline_parallel_size": 3}, "device has 2 entries"),
        ({"device": "cuda"}, "sees 0 cuda devices"),
        ({"backend": "cuda"}, "sees 0 cuda devices"),
        ({"gpus": 1, "device": "cuda:1"}, "no 'cuda:1'"),
        ({"gpus": 2, "device": "cuda:1", "tensor_parallel_size": 2}, "no 'cuda:2'"),
        ({"gpus": 1, "device": "cuda", "backend": "cpu"}, "cannot run on device 'cuda'"),
        ({"gpus": 1, "packages": ()}, r"pip install 'outrider\[cuda\]'"),
        ({"device": "npu"}, "needs torch_npu"),
        ({"backend": "npu", "gpus": 1}, "needs torch_npu"),
        ({"backend": "npu", "device": "cuda", "gpus": 1}, "cannot run on device 'cuda'"),
    ],
)
def test_refusal(place, options, message):
    with pytest.raises(ValueError, match=message):
        place(**options)


def test_auto_passes_over_an_old_card_and_says_so_once(place, caplog):
    for _ in range(2):
        assert place(gpus=1, old=[0], packages=(), pipeline_parallel_size=2) == ["cpu", "cpu"]
    [notice] = caplog.messages
    assert "Using the CPU, as cuda:0 (Tesla T4) has compute capability 7.5" in notice


def test_the_ranks_of_a_stage_cannot_share_a_card(place):
    with pytest.raises(ValueError, match="2 ranks needs as many cuda devices, but PyTorch sees 1"):
        place(gpus=1, device="cuda", tensor_parallel_size=2)
