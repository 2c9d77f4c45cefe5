"""Every kernel compiles for Ampere and Hopper, as an 8B model would launch it. Needs no GPU."""

import importlib
import pkgutil

import numpy as np
import pytest
import torch

from outrider.backends import create_backend, cuda
from outrider.backends.base import DRAW, Norm
from outrider.backends.quantized import Quantized
from outrider.batch import BatchBuilder, Capacity

triton = pytest.importorskip("triton")

WIDTH, VOCAB = 4096, 128256
SHARED_MEMORY = 99 * 1024  # the least that a supported GPU offers


def call_every_op():
    from outrider.backends.cuda.attention import attend
    from outrider.backends.cuda.padding import Size, pad

    ops = create_backend("cuda", "cpu", 1)
    full = BatchBuilder(Capacity(512, 64, 192, 4, 16, 64), {}, ops.device).full
    x, norm = torch.zeros(512, WIDTH), Norm(torch.ones(WIDTH), 1e-5)
    codes, dense = torch.zeros(64, WIDTH, dtype=torch.uint8), x[:64].bfloat16()
    int8 = ops.pack(Quantized(codes, torch.ones(64, WIDTH // 64).half(), 8, WIDTH))
    int4 = ops.pack(Quantized(codes, torch.ones(64, WIDTH // 32).half(), 4, WIDTH))
    for matrix in (int8, int4):
        ops.linear(x[:1], matrix, norm, residual=x[:1, :64])
    for rows in (1, 512):
        ops.linear(x[:rows], ops.pack(dense, torch.ones(64), gated=True), norm)
    ops.embed(full.tokens, int8)
    cache = ops.allocate_cache(64, 8, 128, torch.bfloat16)
    queries = ops.rotate_and_store(torch.zeros(512, 6144), torch.zeros(64, 128), cache, full)
    attend(queries[:1], cache, full.cut(1, 1, 1), 1.0, 4096, programs=264)
    attend(queries, cache, full, 1.0, None, programs=264)
    pad(full, Size(3, 1, 3), Size(4, 4, 4))
    ops.sample(torch.zeros(1, VOCAB), np.zeros(1, DRAW))
    ops.log_sum_exp(torch.zeros(1, VOCAB))


def compile_launch(capability, kernel, arguments, keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    values = dict(zip(kernel.arg_names, arguments)) | keywords
    constants = {name: x for name, x in values.items() if name in keywords or x is None}
    signature = {
        name: "constexpr" if name in constants else triton.runtime.jit.mangle_type(values[name])
        for name in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, argument in enumerate(arguments)
        if isinstance(argument, torch.Tensor)
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(
        source, triton.backends.compiler.GPUTarget("cuda", capability, 32), options
    )


def all_kernels():
    """Those that ask which program they are; the one that does not, `_pad`, runs alone."""
    for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, triton.JITFunction) and "program_id" in value.src:
                yield value.__name__


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, monkeypatch):
    launches = []
    monkeypatch.setattr(
        "outrider.backends.cuda.interpreter.run",
        lambda kernel, grid, *arguments, **keywords: launches.append((kernel, arguments, keywords)),
    )
    call_every_op()
    assert {kernel.__name__ for kernel, _, _ in launches} == {"_pad", *all_kernels()}
    for launch in launches:
        compiled = compile_launch(capability, *launch)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY, compiled.name
