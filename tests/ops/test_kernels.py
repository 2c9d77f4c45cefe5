"""Each native op against its definition, on every instruction set that this processor has."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from outrider.core.batch import BatchBuilder, Capacity
from outrider.core.spans import Span
from outrider.ops.cpu import _native
from outrider.ops.cpu.backend import CpuOps
from outrider.ops.reference.backend import ReferenceOps
from outrider.ops.types import DRAW, SWIGLU, Norm, Softmax
from outrider.quant.layouts import INTEGER_LAYOUTS
from outrider.quant.quantized import Quantized
from outrider.quant.stored import dense
from support.kernel_checks import NAMED_TYPES, ggml_blocks

CPU = torch.device("cpu")
reference = ReferenceOps(CPU, torch.get_num_threads())


@pytest.fixture(params=_native.instruction_sets())
def native(request, monkeypatch):
    monkeypatch.setenv("OUTRIDER_INSTRUCTION_SET", request.param)
    torch.manual_seed(0)
    return CpuOps(threads=3)


def random_codes(outputs, inputs, bits, group, *extras):
    groups = -(-inputs // group)
    codes = torch.randint(2**bits, (outputs, groups * group), dtype=torch.uint8)
    weight = Quantized(codes, (torch.randn(outputs, groups) / 2**bits).half(), bits, inputs)
    if "offsets" in extras:
        weight = replace(weight, offsets=(torch.randn(outputs, groups) / 4).half())
    if "fp4" in extras:
        scales = torch.randint(-7, -3, (outputs, groups)).bfloat16().exp2()
        weight = replace(weight, scales=scales, floating=True)
    return weight


def exactly_quantizable(rows, inputs):
    """Whole numbers with a 127 in every group, which int8 activations hold without error."""
    x = torch.randint(-60, 61, (rows, inputs)).float()
    x[:, ::16], x[:, 1::16] = 127, 0
    return x


QUANTIZED = [
    *INTEGER_LAYOUTS,
    (4, 32, "offsets"),
    (5, 32, "offsets"),
    (8, 64, "offsets"),
    (4, 32, "fp4"),
]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    "stored", [torch.float32, torch.bfloat16, torch.float16, *QUANTIZED, *NAMED_TYPES], ids=str
)
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 1), (70, 97), (128, 528)])
def test_linear(native, outputs, inputs, stored, gated):
    if isinstance(stored, tuple):
        weight = random_codes(outputs, inputs, *stored)
    elif isinstance(stored, str):
        weight = ggml_blocks(stored, outputs, inputs, start=208 * (inputs == 97))
    else:
        weight = torch.randn(outputs, inputs).to(stored)
    x, bias = exactly_quantizable(101, inputs) / 512, torch.randn(outputs)
    residual = torch.randn(101, outputs // (1 + gated))
    activation = SWIGLU if gated else None
    packed = native.pack(weight, bias, activation)
    expected = reference.linear(x, reference.pack(weight, bias, activation), residual=residual)
    together = native.linear(x, packed, residual=residual)
    assert_close(together, expected, rtol=1e-5, atol=2e-5)
    for rows in range(1, 10):
        assert torch.equal(
            native.linear(x[-rows:], packed, residual=residual[-rows:]), together[-rows:]
        )
    tokens = torch.arange(outputs, dtype=torch.int32)
    assert torch.equal(
        native.embed(tokens, native.pack(weight)), reference.embed(tokens, reference.pack(weight))
    )


def test_reordered_inputs(native):
    order = torch.randperm(96, dtype=torch.int32)
    weight = replace(random_codes(40, 96, 4, 64, "offsets"), order=order)
    x = (exactly_quantizable(7, 96) / 512)[:, order.argsort()].contiguous()
    assert_close(native.linear(x, native.pack(weight)), x @ weight.dequantize().T)
    tokens = torch.arange(40, dtype=torch.int32)
    assert torch.equal(native.embed(tokens, native.pack(weight)), weight.dequantize())


@pytest.mark.parametrize("sizes", [(32, 16, 9), (40, 7, 9)])
@pytest.mark.parametrize("kind", ["Q4_K", "IQ2_XS", torch.float16], ids=str)
def test_parts_multiply_as_one_matrix(native, kind, sizes):
    whole = (
        ggml_blocks(kind, sum(sizes), 256)
        if isinstance(kind, str)
        else torch.randn(sum(sizes), 256).to(kind)
    )
    parts = [whole[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
    x = torch.randn(5, 256)
    expected = native.linear(x, native.pack(whole))
    for each in (parts, [native.interleave(part) for part in parts]):
        assert torch.equal(native.linear(x, native.pack_parts(each)), expected)


@pytest.mark.parametrize("kind", NAMED_TYPES)
def test_panels_keep_every_weight_and_can_be_cut(native, kind):
    weight = ggml_blocks(kind, 41, 768)
    panels, values = native.interleave(weight), weight.dequantize()
    assert panels.data.numel() == 48 * weight.sections[0][0].numel()
    for rows, columns in [(slice(0, 41), range(768)), (slice(16, 40), range(288, 600))]:
        assert torch.equal(dense(panels[rows].columns(columns)), values[rows, columns])
    assert torch.equal(dense(panels[5:30]), values[5:30])


@pytest.mark.parametrize("kind", NAMED_TYPES)
def test_blocks_of_extreme_bits_do_not_saturate(native, kind):
    """All their codes and steps are the highest, but for the lattices', which have no order."""
    weight = ggml_blocks(kind, 16, 256)
    bits = np.unpackbits(weight.sections[0].numpy(), axis=-1, bitorder="little")
    for field in weight.arrangement.places.keys() & {"codes", "steps"}:
        bits[..., weight.arrangement.places[field]] = 1
    weight = replace(weight, sections=(torch.from_numpy(np.packbits(bits, -1, "little")),))
    x = torch.tensor([[127.0, 0.0], [-64.0, -63.0], [63.0, 64.0]]).repeat(1, 128)
    expected = x.double() @ weight.dequantize().double().T
    slack = 1e-6 * float((x.abs() @ weight.dequantize().abs().T).max())
    assert_close(native.linear(x, native.pack(weight)), expected.float(), rtol=0, atol=slack)


@pytest.mark.parametrize(("bits", "group"), INTEGER_LAYOUTS)
def test_extreme_values_do_not_saturate(native, bits, group):
    codes = torch.tensor([[0], [2**bits - 1]], dtype=torch.uint8).repeat(1, 128)
    weight = Quantized(codes, torch.ones(2, 128 // group).half(), bits, 128)
    x = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, 0.0], [3.0, 1.0], [0.0, 0.0]]).repeat(1, 64)
    # A pair's two codes are each off by at most a half, in 127.
    assert_close(
        native.linear(x, native.pack(weight)), x @ weight.dequantize().T, rtol=1 / 126, atol=0
    )


def test_norms(native):
    x, y, norm = torch.randn(5, 37) * 30, torch.randn(5, 16), Norm(torch.randn(37), 1e-5)
    assert_close(native.join((x, norm), (y, None)), reference.join((x, norm), (y, None)))
    weight = torch.randn(9, 37)
    assert_close(
        native.linear(x, native.pack(weight), norm),
        reference.linear(x, reference.pack(weight), norm),
    )


@pytest.mark.parametrize(("bits", "relative_error"), [(8, 0.006), (5, 0.042), (4, 0.083)])
def test_quantize(native, bits, relative_error):
    """On Gaussian weights, 4 bits with no search for the scale would give 0.086."""
    weight = torch.randn(300, 200).bfloat16()
    weight[0] = 0
    ours, defined = native.quantize(weight, bits), reference.quantize(weight, bits)
    assert (ours.codes != defined.codes).float().mean() < 1e-3  # near-ties in the scale search
    assert (ours.dequantize() - weight).norm() < relative_error * weight.float().norm()
    assert not ours.dequantize()[0].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "window"),
    [(4, 4, 64, 16, None), (7, 1, 22, 32, None), (6, 2, 32, 3, 140), (2, 1, 16, 16, 1)],
)
def test_attention(native, dtype, heads, kv_heads, size, block_size, window):
    blocks = torch.randperm(900 // block_size).tolist()
    first, second = blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]
    steps = [
        [Span(1, 0, [0] * 290, 0, 0, first), Span(0, 0, [0] * 5, 0, 0, second)],
        [Span(1, 290, [0], 0, 0, [])],
        [Span(0, 3, [0] * 130, 0, 0, []), Span(1, 291, [0] * 4, 0, 0, [])],
    ]
    builder = BatchBuilder(Capacity(300, 2, 2, len(blocks), block_size, 460), {}, CPU)
    caches = {ops: ops.allocate_kv(900, kv_heads, size, dtype) for ops in (native, reference)}
    # Quarter turns, so that both backends round the very same keys into the cache.
    angles = torch.randint(4, (460, size // 2 - 1)) * torch.pi / 2
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1).round()
    query_norm = Norm(torch.randn(size), 1e-6)
    for spans in steps:
        batch = builder.build(spans, {})
        qkv = torch.randn(len(batch.tokens), (heads + 2 * kv_heads) * size)
        ours, defined = (
            ops.attend(
                ops.rotate_and_store(qkv, rotations, cache, batch, query_norm),
                cache,
                batch,
                Softmax(0.2, window),
            ).values
            for ops, cache in caches.items()
        )
        assert_close(ours, defined)


def test_sampling_picks_the_tokens_that_its_definition_does(native):
    random = np.random.default_rng(0)
    logits = torch.randn(400, 1003) * 3
    logits[::7] = logits[::7].round()  # ties
    logits[::5, 100:900] = -torch.inf
    choices = ([0, 1e-20, 0.3, 1, 5], [1, 1, 0.95, 0.5, 1e-6], [0, 0, 0.1, 1], [0, 0, 1, 40, 1003])
    draws = np.array(
        [(random.integers(2**64, dtype="u8"), *map(random.choice, choices)) for _ in logits], DRAW
    )
    assert native.sample(logits, draws) == reference.sample(logits, draws)
    assert_close(native.log_sum_exp(logits), reference.log_sum_exp(logits))


def test_a_buffer_of_the_wrong_shape_is_refused(native):
    with pytest.raises(ValueError, match="wrong shape"):
        native.linear(torch.zeros(1, 31), native.pack(torch.zeros(4, 32)))
