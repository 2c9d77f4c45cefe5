import pytest
import torch

from outrider.ops import create_backend


@pytest.fixture(params=["reference", "cpu", "interpreter", "gpu"])
def ops(request):
    if request.param in ("reference", "cpu"):
        return create_backend(request.param, "cpu", 3 if request.param == "cpu" else 1)
    pytest.importorskip("triton")
    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return create_backend("cuda", "cuda:0" if request.param == "gpu" else "cpu", 1)
