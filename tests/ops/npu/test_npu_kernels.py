"""What Ascend's limits change in the kernels, against the reference backend.

The limits are lowered here, so that small inputs reach them.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ops.cuda import test_cuda_kernels as dense
from ops.cuda import test_cuda_sparse_kernels as sparse
from outrider.ops.reference.sampling import keyed_uniforms
from outrider.ops.shard import WHOLE, Shard
from support.kernel_checks import assert_matches, moved, random_norm

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from outrider.ops.cuda import launch, noise  # noqa: E402


@pytest.fixture
def on(ops, reference, device):
    """The first arguments of the tests that all accelerators share."""
    limits = {"most_programs": 3, "row_columns": 128, "head_elements": 64, "logits": 128}
    ops.target = replace(ops.target, **limits)
    return ops, reference, device


@pytest.mark.parametrize(
    ("stored", "rows"), [(torch.bfloat16, 1), (torch.float32, 5), (4, 5), (8, 131)], ids=str
)
def test_linear(on, stored, rows):
    dense.test_linear(*on, stored, rows, inputs=300, gated=True, extras=True)


def test_blocks(on):
    dense.test_blocks_run_as_stored(*on, "Q4_K")


@pytest.mark.parametrize("make", [sparse.dense(torch.bfloat16), sparse.fp8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("chosen", [2, None])
def test_routed_linear(on, make, chosen):
    sparse.test_routed_linear(*on, make, 20, 3, chosen, False, True, 1.5)


def test_a_stack_of_some_experts_gives_zeros_for_the_others(on):
    ops, reference, device = on
    x, weights = torch.randn(3, 40), torch.randn(2, 24, 40)
    choices = torch.tensor([[0.0, 3], [2, 4], [3, 2]])
    ours, theirs = (each.stack([*map(each.pack, weights)]) for each in (ops, reference))
    actual = ops.routed_linear(x.to(device), ours, choices.to(device), first=2)
    assert_matches(actual, reference.routed_linear(x, theirs, choices, first=2))


def test_rows_that_do_not_fit_on_the_chip(on):
    ops, reference, device = on
    x, norm, bias = torch.randn(3, 300) + 2, random_norm(300), torch.randn(300)
    indices = torch.tensor([2, 0], dtype=torch.int32)
    assert torch.equal(ops.take_rows(*moved((x, indices), device)).cpu(), x[indices])
    parts = ((x, None), (x, norm))
    assert_matches(ops.join(*moved(parts, device)), reference.join(*parts))
    inputs = (x, norm, bias)
    assert_matches(ops.layer_norm(*moved(inputs, device)), reference.layer_norm(*inputs))


def test_heads_are_rotated_a_few_at_a_time(on):
    dense.test_rotate_and_store(*on, torch.float32, size=24, rotated=16, normed=True)


def test_attend(on):
    dense.test_attend(*on, [(20, 1), (3, 9)], torch.bfloat16, 4, 128, 16, None, programs=1)
    dense.test_int8_and_sharded_caches(*on, torch.int8, Shard(1, 2, 4), 30, programs=6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_attend_rows(on, dtype):
    case = sparse.MLA | {"width": 576, "value_width": 512}
    sparse.test_attend_rows(*on, case, dtype, heads=40, programs=1, shard=WHOLE)


def test_select_top(on, monkeypatch):
    sparse.test_select_top(*on, monkeypatch, torch.bfloat16, ratio=4, heads=3, programs=1)


def test_sample_draws_the_same_tokens(on):
    dense.test_sample_draws_the_same_tokens(*on, vocabulary=200)


@triton.jit
def _hashes(keys, tokens, out, COUNT: tl.constexpr):
    key, places = keys + 2 * tl.program_id(0), tl.arange(0, COUNT)
    bits = noise._hash_in_words((tl.load(key + 1), tl.load(key)), tl.load(tokens + places))
    tl.store(out + tl.program_id(0) * COUNT + places, bits)


def test_the_hash_in_32_bit_words_has_the_bits_of_the_64_bit_one(ops):
    random = np.random.default_rng(0)
    edges = np.array([0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1], np.uint64)
    keys = np.concatenate([edges, random.integers(2**64, size=6, dtype=np.uint64)])
    tokens = np.concatenate([np.arange(512), random.integers(2**31, size=512)])
    inputs = moved((torch.from_numpy(keys.view(np.int32)), torch.tensor(tokens).int()), ops.device)
    out = torch.empty(len(keys), len(tokens), dtype=torch.int32, device=ops.device)
    launch.launch(_hashes, (len(keys),), *inputs, out, COUNT=len(tokens))
    assert np.array_equal((out.cpu().numpy() + 0.5) / 2**23, keyed_uniforms(keys[:, None], tokens))


@pytest.mark.parametrize(
    ("most", "expected"),
    [
        (None, [((2, 5), None)]),
        (10, [((2, 5), 0)]),
        (5, [((2, 2), 0), ((2, 2), 2), ((2, 1), 4)]),
        (1, [((2, 1), skipped) for skipped in range(5)]),
    ],
)
def test_a_launch_is_cut_along_one_axis(most, expected, monkeypatch):
    launches = []
    monkeypatch.setattr(launch, "launch", lambda _, grid, skipped: launches.append((grid, skipped)))
    launch.launch_in_parts(most, 1, None, (2, 5))
    assert launches == expected
