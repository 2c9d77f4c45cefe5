"""Every kernel compiles for Ampere and Hopper, as released models would launch it. Needs no GPU."""

import importlib
import pkgutil
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch

from outrider.core.batch import BatchBuilder, Capacity
from outrider.ops import create_backend, cuda
from outrider.ops.shard import Shard
from outrider.ops.types import (
    DRAW,
    SWIGLU,
    Activation,
    Convolution,
    Curve,
    Function,
    HeadPart,
    HyperMix,
    Norm,
    Recurrence,
    Rotation,
    Routing,
    Softmax,
)
from support.kernel_checks import ggml_blocks, nvfp4, quantized

triton = pytest.importorskip("triton")

WIDTH, VOCAB = 4096, 128256
SHARED_MEMORY = 99 * 1024  # the least that a supported GPU offers
SHARD = Shard(1, 2, 16)


def call_dense_ops(ops, full, variants):
    """In the shapes of Llama 3.1 8B."""
    from outrider.ops.cuda.padding import Size, pad

    x, norm = torch.zeros(512, WIDTH), Norm(torch.ones(WIDTH), 1e-5)
    for rows in (1, 512):
        ops.linear(x[:rows], ops.pack(x[:64].bfloat16(), torch.ones(64), activation=SWIGLU), norm)
    ops.embed(full.tokens, ops.pack(quantized(64, WIDTH, 8, 64)))
    qkv, rotations, one = torch.zeros(512, 6144), torch.zeros(64, 128), full.cut(1, 1, 1)
    cache = ops.allocate_kv(64, 8, 128, torch.bfloat16)
    queries = ops.rotate_and_store(qkv, rotations, cache, full)
    ops.attend(queries, cache, full, Softmax(1.0))
    ops.soft_cap(torch.zeros(1, VOCAB), 30)
    pad(full, Size(3, 1, 3), Size(4, 4, 4))
    ops.sample(torch.zeros(1, VOCAB), np.zeros(1, DRAW))
    ops.log_sum_exp(torch.zeros(1, VOCAB))
    if variants:
        ops.linear(x[:1], ops.pack(quantized(64, WIDTH, 4, 32, offsets=True)), norm, x[:1, :64])
        ops.linear(
            x[:128], ops.pack(quantized(64, WIDTH, 8, 16, offsets=True))
        )  # most shared memory
        for kind in ("Q5_K", "IQ2_XS"):
            ops.linear(x[:1], ops.pack(ggml_blocks(kind, 64, WIDTH)))
        cache = ops.allocate_kv(64, 8, 128, torch.int8)
        ops.rotate_and_store(qkv, rotations, cache, full, shard=SHARD)
        ops.attend(queries[:1], cache, one, Softmax(1.0, 4096, torch.zeros(32), 50), SHARD)
        ops.rotate_and_store(qkv, None, cache, full)
        ops.layer_norm(x, norm, norm.weight)
        ops.add(x, x), ops.multiply(x, torch.zeros(512, 1))
        for function in get_args(Function):
            ops.activate(x, function)
        gelu = ops.pack(x[:64].bfloat16(), activation=Activation("gelu", False, 7.0))
        ops.linear(x[:1], gelu, scale=0.5)
        for gate, up in [("situ", "soft_cap"), ("quick_gelu", "plus_one")]:
            curves = Activation(gate, limit=7.0, up=Curve(up, 7.0))
            ops.linear(x[:1], ops.pack(x[:64].bfloat16(), activation=curves))
        ops.attend(queries[:1], cache, one, Softmax(1.0, 8192, chunked=True))
        ops.linear(x[:1], ops.pack(nvfp4(64, WIDTH)))


def call_sparse_ops(ops, full, variants):
    """In the shapes of DeepSeek-V3 and V4-Flash."""
    one, norm = full.cut(1, 1, 1), Norm(torch.ones(512), 1e-6)
    x, rotation = torch.zeros(512, WIDTH).bfloat16(), Rotation(torch.zeros(64, 64), 448)
    logits, bias = torch.zeros(1, 256), torch.zeros(256)
    choices, weights = ops.route(logits, Routing(8, "sigmoid", True, 2.5, 8, 4), one, bias)
    weight, activation = quantized(32, WIDTH, 4, 32, True), Activation(limit=10.0)
    fp4 = ops.stack([ops.pack(weight, bias[:32], activation) for _ in range(8)])
    ops.routed_linear(x[:1], fp4, choices)
    ops.combine(torch.zeros(1, 8 * WIDTH), 8, weights, torch.zeros(1, WIDTH))

    mix = HyperMix(torch.zeros(1, 24), torch.zeros(24), torch.ones(3), 1e-6)
    ops.hyper_gates(mix, 4)
    ops.hyper_merge(torch.zeros(1, 4 * WIDTH), torch.zeros(1, WIDTH), mix, 20)

    queries = ops.join_heads(
        one, 64, HeadPart(torch.zeros(1, 64 * 512), norm=norm, rotation=rotation)
    )
    states = ops.allocate_rows(64, 512, torch.float32, ring=16, fresh=32)
    keys = ops.allocate_rows(64, 128, torch.int8, ratio=4)
    ops.store_rows(torch.zeros(1, 512), states, one)
    ops.compress(states, torch.zeros(4, 256), norm, rotation._replace(offset=64), keys, one)
    ops.keep_rows(states, one)
    selected = ops.select_top(torch.zeros(1, 64 * 128), torch.zeros(1, 64), keys, 512, one)
    latents = ops.allocate_rows(64, 576, torch.bfloat16)
    ops.attend_rows(torch.zeros(1, 128 * 576).bfloat16(), one, Softmax(1.0), 512, entries=latents)
    if variants:
        ops.route(logits, Routing(6, "sqrtsoftplus", True), one, table=logits, gains=bias)
        ops.routed_linear(x[:1], ops.stack([ops.pack(nvfp4(32, WIDTH))] * 8), choices)
        ops.routed_linear(x, ops.stack([ops.pack(quantized(128, WIDTH, 8, 128, True))]))
        window = ops.allocate_rows(64, 512, torch.bfloat16, ring=136, fresh=32)
        entries = ops.allocate_rows(64, 512, torch.bfloat16, ratio=4, shard=SHARD)
        softmax = Softmax(1.0, 128, torch.zeros(64))
        ops.attend_rows(queries.bfloat16(), one, softmax, 512, window, entries, selected)


def call_recurrent_ops(ops, full, variants):
    """In the shapes of Qwen3.5-27B, GLM-5.3-Flash and Nemotron 3 Super."""
    rules = [Recurrence(16, 128, 128, 0, 3, torch.ones(48), torch.ones(48))]
    if variants:
        rules.append(Recurrence(64, 128, 128, 0, 1, torch.ones(64), torch.ones(8192), -5.0))
        rules.append(Recurrence(8, 128, 64, 0, 16, *torch.ones(2, 128), skip=torch.ones(128)))
    for rule in rules:
        heads, keys = len(rule.rates), rule.key_heads * rule.key_size
        taps = torch.ones(4, 2 * keys + heads * rule.value_size)
        x = torch.zeros(512, taps.shape[1] + len(rule.bias) + heads * (rule.skip is None))
        history = ops.allocate_rows(54, x.shape[1], torch.float32, ring=27, fresh=54)
        states = ops.allocate_states(2, heads, rule.key_size, rule.value_size)
        ops.recur(x, history, Convolution(taps), rule, states, full)
        ops.keep_rows(history, full, x)
    ops.convolve(x, history, Convolution(x[:4], dilation=3), full)
    keys = ops.allocate_rows(64, 128, torch.bfloat16, ratio=4)
    ops.ungroup(ops.select_top(torch.zeros(512, 4 * 128), None, keys, 512, full), 4, full)
    keys = ops.allocate_rows(64, 128, torch.bfloat16)
    blocks = ops.select_top(torch.zeros(512, 128), None, keys, 15, full, block=128)
    if variants:
        ops.signed_root(x)
        ops.ungroup(blocks, 128, full, own_apart=True)
        rows = ops.allocate_rows(64, 512, torch.bfloat16)
        ops.attend_rows(
            torch.zeros(512, 12 * 512), full, Softmax(1.0), 256, None, rows, x[:, :2051]
        )


def all_kernels():
    """Those that ask which program they are; the one that does not, `_pad`, runs alone."""
    for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if (
                isinstance(value, triton.JITFunction)
                and value.__name__.startswith("_")
                and "program_id" in value.src
            ):
                yield value.__name__


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, monkeypatch):
    """Triton goes through all of a real launch but the last step, for a made-up card."""
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )
    compiled = []
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # for speed
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=card))
    monkeypatch.setattr(
        "outrider.ops.cuda.interpreter.run",
        lambda kernel, grid, *arguments, **keywords: compiled.append(
            kernel.warmup(*arguments, grid=grid, **keywords)
        ),
    )
    ops = create_backend("cuda", "cpu", 1)
    ops.programs = 264
    full = BatchBuilder(Capacity(512, 64, 192, 4, 128, 32768), {}, ops.device).full
    for call in (call_dense_ops, call_sparse_ops, call_recurrent_ops):
        call(ops, full, variants=capability == 80)  # Ampere has the fewer types and instructions
    ops.target = replace(ops.target, row_columns=WIDTH // 2)
    ops.norm(torch.zeros(1, WIDTH), Norm(torch.ones(WIDTH), 1e-5))
    assert {kernel.name for kernel in compiled} == {"_pad", *all_kernels()}
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name
