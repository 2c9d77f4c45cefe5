"""Each test runs in Triton's interpreter, and again on a GPU or an NPU if there is one."""

import importlib.util

import pytest
import torch

from outrider.ops import create_backend

DEVICES = {"interpreter": "cpu", "gpu": "cuda:0"}
if importlib.util.find_spec("torch_npu"):
    DEVICES["on_npu"] = "npu:0"


@pytest.fixture(params=list(DEVICES.values()), ids=list(DEVICES))
def device(request):
    pytest.importorskip("triton")
    if request.param == "cuda:0" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Only in this folder: `test_general_ops.py` runs the interpreter as it is installed."""
    if importlib.util.find_spec("triton"):
        from support.quick_interpreter import install

        install(monkeypatch)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def backend(device):
    return "npu" if device == "npu:0" else "cuda"


@pytest.fixture
def ops(backend, device):
    return create_backend(backend, device, 1)


@pytest.fixture
def reference():
    return create_backend("reference", "cpu", torch.get_num_threads())
