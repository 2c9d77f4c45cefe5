"""Every kernel goes through Ascend's compiler, as released models would launch it. Needs no NPU.

triton-ascend takes a kernel as far as LLVM IR, with its on-chip memory planned. Machine code is
made by `bisheng`, which comes with CANN. Where that is missing, a script passes the IR along.
"""

import math
import os
import platform
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from ops.cuda import test_cuda_compile as shared
from outrider.core.batch import BatchBuilder, Capacity
from outrider.ops import create_backend
from outrider.ops.types import SWIGLU, HeadPart, Norm, Rotation, Routing, Softmax
from support.kernel_checks import NAMED_TYPES, ggml_blocks, quantized

triton = pytest.importorskip("triton")
compiler = pytest.importorskip("triton.backends.ascend.compiler", reason="needs triton-ascend")

SOCS = {"Ascend910B3": 20, "Ascend910_9391": 24, "Ascend950PR_9579": 28}  # and their cube cores
MOST_WORKSPACE = 1 << 30  # bytes for one launch
PASS_ALONG = """#!/bin/sh
for each; do
    case $last:$each in -o:*) out=$each;; *.ll | *.o) inputs="$inputs $each";; esac
    last=$each
done
case $out in
    *.so) cat $inputs >> "$(dirname "$out")/kernel.o";;  # it states the workspace's size
    *) cat $inputs > "$out~" && mv "$out~" "$out";;
esac
"""


def call_large_ops(ops, full):
    """The widest rows and heads, and the most of them."""
    zeros, one = torch.zeros, full.cut(1, 1, 1)
    for width in (7168, 28672):
        norm = Norm(torch.ones(width), 1e-6)
        ops.norm(zeros(1, width), norm), ops.layer_norm(zeros(1, width), norm, norm.weight)
    for heads, kv_heads, size, dtype in [
        (128, 8, 128, torch.float32),
        (64, 1, 64, torch.float16),
        (96, 8, 80, torch.bfloat16),
        (96, 8, 80, torch.int8),
        (16, 2, 256, torch.int8),
        (32, 4, 512, torch.bfloat16),
    ]:
        cache, norm = ops.allocate_kv(64, kv_heads, size, dtype), Norm(torch.ones(size), 1e-6)
        qkv = zeros(512, (heads + 2 * kv_heads) * size)
        queries = ops.rotate_and_store(qkv, zeros(64, size), cache, full, norm, norm)
        ops.attend(queries, cache, full, Softmax(1.0, 4096, zeros(heads), 50))
    for dtype in (torch.float32, torch.int8):
        latents, keys = ops.allocate_rows(64, 576, dtype), ops.allocate_rows(64, 128, dtype)
        selected = ops.select_top(zeros(512, 64 * 128), zeros(512, 64), keys, 2048, full)
        ops.attend_rows(zeros(512, 128 * 576), full, Softmax(1.0), 512, None, latents, selected)
    rotation = Rotation(zeros(64, 64), 0)
    ops.join_heads(one, 128, HeadPart(zeros(1, 128 * 192), slice(128, None), rotation=rotation))
    states = ops.allocate_rows(64, 1024, torch.float32, ring=136, fresh=32)
    entries = ops.allocate_rows(64, 512, torch.int8, ratio=128)
    ops.compress(states, zeros(128, 512), Norm(torch.ones(512), 1e-6), rotation, entries, one)
    _, weights = ops.route(zeros(1, 896), Routing(16, "softmax", True), one)
    ops.combine(zeros(1, 16 * 7168), 16, weights, zeros(1, 7168))


def call_products(ops, full):
    """Each format as experts, with the tiles for few and for many tokens, and expanded."""
    width, floats = 2048, (torch.float32, torch.bfloat16, torch.float16)
    weights = [
        torch.zeros(outputs, width, dtype=dtype) for dtype in floats for outputs in (96, 128)
    ]
    weights += [
        quantized(128, width, 8, 64),
        quantized(128, width, 8, 128, floating=True),
        quantized(128, width, 4, 32, floating=True),
        quantized(128, width, 4, 128, offsets=True, ordered=True),
        quantized(128, width, 5, 32, offsets=True),
    ]
    for weight in weights:
        stack = ops.stack([ops.pack(weight, activation=SWIGLU) for _ in range(8)])
        for tokens in (1, 512):
            ops.routed_linear(torch.zeros(tokens, width), stack, torch.zeros(tokens, 2))
        ops.linear(torch.zeros(512, width), ops.pack(weight))


def call_block_products(ops, full):
    for kind in NAMED_TYPES:
        matrix = ops.pack(ggml_blocks(kind, 64, 2048), activation=SWIGLU)
        ops.routed_linear(torch.zeros(128, 2048), ops.stack([matrix]), torch.zeros(128, 1))
        ops.linear(torch.zeros(512, 2048), matrix)


@pytest.fixture(scope="module")
def toolchain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cann")
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("TRITON_CACHE_DIR", str(folder / "cache"))  # no real run may find these
        if not shutil.which("bisheng"):
            for name in ("bisheng", "ld.lld"):
                (folder / name).write_text(PASS_ALONG)
                (folder / name).chmod(0o755)
            (system := folder / f"{platform.machine()}-linux").mkdir()
            (system / "ascend_toolkit_install.info").write_text("version=9.3.0")
            patches.setenv("ASCEND_HOME_PATH", str(folder))
            patches.setenv("PATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(params=SOCS)
def lowered(request, toolchain, monkeypatch):
    """The kernel and the grid of each launch, which stops short of a made-up card."""
    from outrider.ops.npu.target import compiler_options

    soc, cubes, launches = request.param, SOCS[request.param], []
    cores = SimpleNamespace(
        get_aicore_num=lambda: cubes,
        get_aivector_core_num=lambda: 2 * cubes,
        get_device_limit=lambda: (False, cubes, 2 * cubes),
    )
    card = SimpleNamespace(
        get_current_device=lambda: soc,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("npu", soc, 0),
        utils=cores,
    )

    def lower(kernel, grid, *arguments, **keywords):
        launches.append((kernel.warmup(*arguments, grid=grid, **compiler_options(keywords)), grid))

    monkeypatch.setattr(compiler, "NPUUtils", lambda: cores)
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr("outrider.ops.cuda.interpreter.run", lower)
    return launches


def workspace(kernel):
    """For each program."""
    stated = re.search(rb"workspace_shape_function.*?ret i64 (\d+)", kernel.asm["npubin"], re.S)
    return getattr(kernel.metadata, "workspace_size", int(stated[1]) if stated else 0)


def check(launches, *calls):
    ops = create_backend("npu", "cpu", 1)
    ops.programs = 40
    full = BatchBuilder(Capacity(512, 256, 192, 4, 128, 32768), {}, ops.device).full
    for call in calls:
        call(ops, full)
    assert any(workspace(kernel) for kernel, _ in launches)
    for kernel, grid in launches:
        assert kernel.asm["npubin"]
        assert kernel.metadata.auto_blockify_enabled, kernel.name  # or a grid would have a limit
        assert workspace(kernel) * math.prod(grid) <= MOST_WORKSPACE, kernel.name
    return {kernel.name for kernel, _ in launches}


def test_every_kernel_lowers(lowered):
    def call_shared_ops(ops, full):
        for call in (shared.call_dense_ops, shared.call_sparse_ops, shared.call_recurrent_ops):
            call(ops, full, variants=True)

    assert check(lowered, call_shared_ops, call_large_ops) == {"_pad", *shared.all_kernels()}


@pytest.mark.parametrize("call", [call_products, call_block_products])
def test_every_format_lowers(lowered, call):
    assert check(lowered, call) >= {"_stream", "_dequantize"}
