"""The `npu` backend in Triton's interpreter, and again on an NPU if there is one."""

import importlib.util

import pytest

from ops.cuda.conftest import ops, quick_interpreter, reference, seeded  # noqa: F401

DEVICES = {"interpreter": "cpu"}
if importlib.util.find_spec("torch_npu"):
    DEVICES["on_npu"] = "npu:0"


@pytest.fixture(params=list(DEVICES.values()), ids=list(DEVICES))
def device(request):
    pytest.importorskip("triton")
    return request.param


@pytest.fixture
def backend():
    return "npu"
