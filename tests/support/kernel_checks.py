"""Inputs for kernels, and how their results are compared with the reference backend's."""

from dataclasses import replace

import numpy as np
import torch

from outrider.core.batch import BatchBuilder, Capacity
from outrider.core.spans import Span
from outrider.loading.gguf.blocks import NATIVE, read_blocks
from outrider.loading.quantized import Nvfp4
from outrider.ops.interface import PlainKV
from outrider.ops.types import Norm, RowStorage
from outrider.quant.blocks import Blocks
from outrider.quant.quantized import Quantized
from random_blocks import random_blocks

NAMED_TYPES = [name for name, each in NATIVE.items() if each.layout.name]

# The interpreter's time goes by the number of programs, and so by layers and widths.
SMALL = {"num_hidden_layers": 1, "intermediate_size": 32}
SMALL_V4 = SMALL | {
    "compress_ratios": [4],
    "num_hash_layers": 1,
    "index_topk": 2,
    "hc_sinkhorn_iters": 2,
}


def assert_matches(actual, expected, dtype=torch.float32):
    """Row by row. A 16-bit op rounds up to four times, by half an epsilon each; in float32, the
    order of a sum matters more."""
    assert actual.shape == expected.shape
    errors = (actual.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(1e-20)
    assert errors.max() < (1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps)


def random_norm(width):
    return Norm(torch.rand(width) + 0.5, 1e-2)


def moved(value, device):
    """A copy of every tensor in `value`."""
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if isinstance(value, RowStorage):
        return replace(value, data=moved(value.data, device), scales=moved(value.scales, device))
    if isinstance(value, PlainKV):
        return PlainKV([moved(tensor, device) for tensor in value.tensors])
    if isinstance(value, tuple):
        members = [moved(member, device) for member in value]
        return value._make(members) if hasattr(value, "_make") else tuple(members)
    return value


def quantized(outputs, inputs, bits, group, floating=False, offsets=False, ordered=False):
    """Random codes, scaled to keep a product's entries near 1."""
    groups = -(-inputs // group)
    codes = torch.randint(2**bits, (outputs, groups * group), dtype=torch.uint8)
    spread, scale_type = 2**bits / 4, torch.float16
    if floating:
        codes[codes % 128 == 127] = 0  # FP8's NaN
        spread, scale_type = (100, torch.float32) if bits == 8 else (3, torch.bfloat16)
    scales = ((torch.rand(outputs, groups) + 0.5) / spread / inputs**0.5).to(scale_type)
    if floating and bits == 4:
        scales = scales.log2().round().exp2()
    shifts = (torch.randn(outputs, groups) / inputs**0.5).half() if offsets else None
    order = torch.randperm(inputs, dtype=torch.int32) if ordered else None
    return Quantized(codes, scales, bits, inputs, floating, shifts, order)


def nvfp4(outputs, inputs):
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    steps = (torch.rand(outputs, inputs // 16) * 400).to(torch.float8_e4m3fn).view(torch.uint8)
    sections, gains = (codes.unflatten(1, (-1, 8)), steps[..., None]), torch.rand(outputs) / 600
    return Blocks(sections, Nvfp4.ARRANGEMENT, inputs, gains=gains / inputs**0.5)


def ggml_blocks(kind, outputs, inputs, start=0):
    """Random ones, of which a tensor rank has the columns from `start` on."""
    random = np.random.default_rng(torch.randint(2**31, ()).item())
    shape = (outputs, -(-(start + inputs) // 256) * 256)
    whole = read_blocks(torch.from_numpy(random_blocks(kind, shape, inputs**-0.5, random)), kind)
    return whole.columns(range(start, start + inputs))


def batches(extents, block_size, device):
    """The same step on the host and on the device, from each span's (start, length)."""
    context = max(start + length for start, length in extents)
    each, slots = -(-context // block_size), len(extents)
    tables = torch.randperm(each * slots).view(slots, each).tolist()
    spans = [
        Span(slots - 1 - index, start, [0] * length, 1, 0, tables[index])
        for index, (start, length) in enumerate(extents)
    ]
    capacity = Capacity(256, slots, slots, each * slots, block_size, context)
    builders = [BatchBuilder(capacity, {}, torch.device(where)) for where in ("cpu", device)]
    return *(builder.build(spans, {}) for builder in builders), each * slots * block_size


def assert_attended_matches(actual, expected, dtype):
    assert_matches(actual.values, expected.values, dtype)
    if expected.log_sum_exp is None:
        assert actual.log_sum_exp is None
        return
    # Scores of a few units, from operands that are each off by half an epsilon.
    slack = 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual.log_sum_exp.cpu(), expected.log_sum_exp, atol=slack, rtol=0)


def assert_same_codes(actual, expected):
    """Of int8 caches, whose inputs differed in their last bits: that may tip a rare code."""
    (codes, scales), (expected_codes, expected_scales) = moved(tuple(actual), "cpu"), expected
    assert torch.equal(scales, expected_scales)
    errors = (codes.int() - expected_codes).abs()
    assert errors.max() <= 1 and errors.sum() <= 2
