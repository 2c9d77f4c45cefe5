"""The GPU kernels for experts and latent attention, one at a time, in DeepSeek's shapes.

Each is replayed as a graph with a cold L2 cache. Its rate counts the bytes that it must read.
There are no targets: compare with the copy bandwidth that benchmarks/gpu.py prints.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from triton.testing import do_bench

from outrider.core.batch import BatchBuilder, Capacity
from outrider.core.spans import Span
from outrider.ops.cuda.backend import CudaOps
from outrider.ops.cuda.graphs import Recorder
from outrider.ops.types import SWIGLU, Softmax
from outrider.quant.quantized import Quantized

CONTEXT, BLOCK, CHUNK = 32_768, 128, 512
WIDTH, INNER, EXPERTS, CHOSEN = 4096, 2048, 256, 6  # V4-Flash's

Case = tuple[str, Callable[[], object], int]  # with the bytes that it reads


def random_minifloats(outputs: int, inputs: int, bits: int) -> Quantized:
    group, scale_type = (128, torch.float32) if bits == 8 else (32, torch.bfloat16)
    codes = torch.randint(min(2**bits, 127), (outputs, inputs), dtype=torch.uint8)
    scales = torch.full((outputs, inputs // group), 2.0**-8, dtype=scale_type)
    return Quantized(codes, scales, bits, inputs, floating=True)


def products(ops: CudaOps) -> Iterator[Case]:
    matrix = ops.pack(random_minifloats(8 * WIDTH, WIDTH, 8))
    members = [
        ops.pack(random_minifloats(2 * INNER, WIDTH, 4), activation=SWIGLU) for _ in range(EXPERTS)
    ]
    stack, expert_bytes = ops.stack(members), members[0].values.nbytes
    for tokens in (1, CHUNK):
        x = torch.randn(tokens, WIDTH)
        yield f"FP8 product, {tokens}", partial(ops.linear, x, matrix), matrix.values.nbytes
        choices = torch.rand(tokens, EXPERTS).topk(CHOSEN).indices.float()
        work = partial(ops.routed_linear, x, stack, choices)
        yield f"FP4 experts, {tokens}", work, len(choices.unique()) * expert_bytes


def attention(ops: CudaOps) -> Iterator[Case]:
    blocks = CONTEXT // BLOCK
    with torch.device("cpu"):  # where it stages a step
        batches = BatchBuilder(Capacity(CHUNK, 1, 1, blocks, BLOCK, CONTEXT), {}, ops.device)
    latents = ops.allocate_rows(CONTEXT, 576, torch.bfloat16)
    keys = ops.allocate_rows(CONTEXT // 4, 128, torch.bfloat16, ratio=4)
    entries = ops.allocate_rows(CONTEXT // 4, 512, torch.bfloat16, ratio=4)
    window = ops.allocate_rows(128 + CHUNK, 512, torch.bfloat16, ring=128, fresh=128)
    for cache in (latents, keys, entries, window):
        cache.data.normal_()
    for tokens in (1, CHUNK):
        batch = batches.build([Span(0, CONTEXT - tokens, [0] * tokens, 1, 0, [*range(blocks)])], {})
        queries = torch.randn(tokens, 128 * 576)
        work = partial(ops.attend_rows, queries, batch, Softmax(0.04), 512, entries=latents)
        yield f"V3 attention, {tokens}", work, latents.data.nbytes

        inputs = torch.randn(tokens, 64 * 128), torch.randn(tokens, 64)
        select = partial(ops.select_top, *inputs, keys, 512, batch)
        yield f"V4 indexer, {tokens}", select, keys.data.nbytes

        sources = {"recent": window, "entries": entries, "selected": select()}
        work = partial(
            ops.attend_rows,
            torch.randn(tokens, 64 * 512),
            batch,
            Softmax(0.04, 128),
            512,
            **sources,
        )
        rows = len(sources["selected"].unique()) + 127 + tokens
        yield f"V4 attention, {tokens}", work, rows * entries.data[0].nbytes


def main() -> None:
    ops = CudaOps(torch.device("cuda:0"))
    recorder = Recorder(ops.device)
    print(f"\nKernel and tokens, at a context of {CONTEXT:,}")
    with ops.device:
        for cases in (products, attention):
            for name, work, size in cases(ops):
                seconds = do_bench(recorder.record(work), return_mode="median") / 1000
                print(f"{name:24}{seconds * 1e6:10,.0f} us{size / seconds / 1e9:10,.0f} GB/s")


if __name__ == "__main__":
    main()
