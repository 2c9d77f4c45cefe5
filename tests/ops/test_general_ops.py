"""Activations, elementwise ops and attention's options, on every backend.

The reference backend is checked against PyTorch, and the others against the reference backend.
"""

import math
from dataclasses import replace
from typing import get_args

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from outrider.core.batch import BatchBuilder, Capacity
from outrider.core.spans import Span
from outrider.ops import create_backend
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.types import Activation, Curve, Function, Routing, Softmax
from support.kernel_checks import assert_attended_matches, assert_matches, moved, random_norm

reference = create_backend("reference", "cpu", torch.get_num_threads())

DEFINITIONS = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x) ** 2,
    "sigmoid": functional.sigmoid,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}
ACTIVATIONS = [
    Activation(function, gated, limit)
    for function in get_args(Function)
    for gated, limit in [(False, math.inf), (True, 0.8)]
] + [
    Activation("gelu", False, 1),
    Activation("quick_gelu", limit=0.8, up=Curve("plus_one", 0.8)),
    Activation("situ", limit=1.5, up=Curve("soft_cap", 2.5)),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def call(ops, name, *arguments):
    return getattr(ops, name)(*moved(arguments, ops.device))


@pytest.mark.parametrize("function", get_args(Function))
def test_activate(ops, function):
    x = torch.cat([torch.linspace(-12, 12, 4996), torch.tensor([0, 1e-9, 200, -200])])[None]
    expected = DEFINITIONS[function](x.double()).float()
    assert_close(call(ops, "activate", x, function).cpu(), expected, rtol=1e-6, atol=1e-6)


def test_signed_root(ops):
    x = torch.tensor([[-4, -1e-9, 0, 1e-9, 0.25]])
    assert_close(call(ops, "signed_root", x).cpu(), torch.tensor([[-2, -1e-3, 0, 1e-3, 0.5]]))


def test_ungroup(ops):
    batch = BatchBuilder(Capacity(3, 1, 1, 9, 4, 36), {}, ops.device).full
    batch.positions[:] = torch.tensor([1, 5, 10])
    selected = torch.tensor([[-1.0, -1], [0, 1], [0, 2]])
    assert call(ops, "ungroup", selected, 3, batch).tolist() == [
        [0, 1, -1, -1, -1, -1, -1, -1],
        [0, 1, 2, 3, 4, 5, -1, -1],
        [0, 1, 2, 6, 7, 8, 9, 10],
    ]


def test_gains_follow_normalisation(ops):
    batch = BatchBuilder(Capacity(3, 1, 1, 9, 4, 36), {}, ops.device).full
    logits, gains = torch.randn(3, 8), torch.rand(8)
    found = call(ops, "route", logits, Routing(2, "softmax", True), batch, None, None, gains)
    choices, weights = (each.cpu() for each in found)
    assert_close(weights, logits.gather(1, choices.long()).softmax(1) * gains[choices.long()])


def test_soft_cap_is_accurate_at_every_size(ops):
    x = torch.logspace(-6, 4, 999) * torch.tensor([[1], [-1]])
    expected = (30 * (x.double() / 30).tanh()).float()
    assert_close(call(ops, "soft_cap", x, 30).cpu(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("shape", [(1, 1), (7, 37), (2, 4500), (0, 5)], ids=str)
def test_arithmetic_is_exact(ops, shape):
    x, y, gates = torch.randn(shape), torch.randn(shape), torch.randn(shape[0], 1)
    assert torch.equal(call(ops, "add", x, y).cpu(), x + y)
    assert torch.equal(call(ops, "multiply", x, y).cpu(), x * y)
    runs = torch.randn(shape[0], 3 * 21)
    expected = runs * y[:, :1].repeat(1, 3).cumsum(1).repeat_interleave(21, 1)
    assert torch.equal(call(ops, "multiply", runs, y[:, :1].repeat(1, 3).cumsum(1)).cpu(), expected)
    assert torch.equal(call(ops, "multiply", x, gates).cpu(), x * gates)
    assert torch.equal(call(ops, "scale", x, 3).cpu(), x * 3)


def test_norms(ops):
    x, norm, bias = torch.randn(5, 300) * 3 + 1, random_norm(300), torch.randn(300)
    assert_matches(call(ops, "norm", x, norm), functional.rms_norm(x, [300], *norm))
    expected = functional.layer_norm(x, [300], norm.weight, bias, norm.epsilon)
    assert_matches(call(ops, "layer_norm", x, norm, bias), expected)


def curved(x, function, limit):
    match function:
        case "identity" | "plus_one":
            return x.clamp(-limit, limit) + (function == "plus_one")
        case "soft_cap" | "situ":
            return limit * (x / limit).tanh() * (x.sigmoid() if function == "situ" else 1)
    return DEFINITIONS[function](x.clamp(max=limit))


def activated(y, activation):
    parts = y.chunk(len(activation.curves), dim=-1)
    return math.prod(curved(x, *curve) for x, curve in zip(parts, activation.curves))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS], ids=str)
@pytest.mark.parametrize("rows", [3, 20])  # either side of where a GPU turns to cuBLAS
def test_linear(ops, rows, activation):
    x, weight, bias = torch.randn(rows, 40), torch.randn(42, 40) / 6, torch.randn(42)
    norm = random_norm(40)
    y = functional.linear(functional.rms_norm(x, [40], *norm), weight, bias)
    y = activated(y, activation) if activation else y
    residual = torch.randn(y.shape)
    actual = call(ops, "linear", x, ops.pack(weight, bias, activation), norm, residual, 0.3)
    assert_matches(actual, residual + 0.3 * y)


def test_a_product_with_only_a_scale(ops):
    x, weight = torch.randn(20, 40), torch.randn(42, 40)
    assert_matches(call(ops, "linear", x, ops.pack(weight), None, None, 2), 2 * x @ weight.T)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS[2:6], *ACTIVATIONS[-2:]], ids=str)
def test_routed_linear_with_biases(ops, activation):
    x, weights, biases = torch.randn(5, 40), torch.randn(3, 42, 40) / 6, torch.randn(3, 42)
    biases[1] = 0
    members = [ops.pack(w, b if b.any() else None, activation) for w, b in zip(weights, biases)]
    choices = torch.randint(3, (5, 2))
    y = torch.einsum("ti,tcoi->tco", x, weights[choices]) + biases[choices]
    expected = (activated(y, activation) if activation else y).flatten(1)
    assert_matches(call(ops, "routed_linear", x, ops.stack(members), choices.float()), expected)


CONTEXT, HEADS, KV_HEADS, SIZE = 288, 4, 2, 24


def step(ops, start, length, block_size):
    """One request, whose blocks are in reverse order."""
    blocks = list(range(CONTEXT // block_size))[::-1]
    builder = BatchBuilder(Capacity(CONTEXT, 1, 1, 0, block_size, CONTEXT), {}, ops.device)
    return builder.build([Span(0, start, [0] * length, 0, 0, blocks)], {})


def filled(ops, qkv, block_size, dtype=torch.float32, shard=WHOLE):
    """A cache with no RoPE, and the queries."""
    cache = ops.allocate_kv(CONTEXT // shard.size, KV_HEADS, SIZE, dtype)
    batch = step(ops, 0, len(qkv), block_size)
    return cache, ops.rotate_and_store(qkv.to(ops.device), None, cache, batch, shard=shard)


def random_qkv(tokens):
    return torch.randn(tokens, (HEADS + 2 * KV_HEADS) * SIZE)


def defined_attention(qkv, softmax):
    q, k, v = qkv.unflatten(1, (-1, SIZE)).transpose(0, 1).split([HEADS, KV_HEADS, KV_HEADS])
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 0) for x in (k, v))
    scores = softmax.soft_cap * (q @ k.mT * softmax.scale / softmax.soft_cap).tanh()
    visible = torch.ones(len(qkv), len(qkv)).tril().triu(1 - (softmax.window or len(qkv)))
    sinks = softmax.sinks[:, None, None].expand(-1, len(qkv), 1)
    weights = functional.softmax(torch.cat([scores + visible.log(), sinks], -1), -1)
    return (weights[..., :-1] @ v).transpose(0, 1)


@pytest.mark.parametrize(
    ("tokens", "start", "window", "ranks"),
    [(20, 0, None, 1), (140, 138, None, 1), (140, 139, 30, 2), (5, 0, None, 2)],
)
def test_sinks_and_soft_cap(ops, tokens, start, window, ranks):
    """A few queries split a long context among threads or programs. Only the last rank has the
    sinks, and the first queries see nothing else there."""
    ops.programs = 8
    qkv, softmax = random_qkv(tokens), Softmax(1, window, torch.randn(HEADS) + 3, 4)
    softmax.sinks[0] = -torch.inf
    results = []
    for rank in range(ranks):
        shard = Shard(rank, ranks, 2) if ranks > 1 else WHOLE
        cache, queries = filled(ops, qkv, 16, shard=shard)
        own = softmax if rank == ranks - 1 else softmax._replace(sinks=None)
        batch = step(ops, start, tokens - start, 16)
        results.append(moved(call(ops, "attend", queries[start:], cache, batch, own, shard), "cpu"))
    actual = torch.stack([each.values for each in results]).unflatten(2, (HEADS, SIZE))
    if ranks > 1:
        actual *= torch.stack([each.log_sum_exp for each in results]).softmax(0)[..., None]
    assert_matches(actual.sum(0), defined_attention(qkv, softmax)[start:])


@pytest.mark.parametrize(("tokens", "start"), [(70, 0), (91, 89), (91, 90)])
def test_chunks(ops, tokens, start):
    qkv, softmax = random_qkv(tokens), Softmax(1, 30, torch.randn(HEADS), 4, chunked=True)
    cache, queries = filled(ops, qkv, 16)
    batch = step(ops, start, tokens - start, 16)
    actual = call(ops, "attend", queries[start:], cache, batch, softmax).values
    expected = torch.cat([defined_attention(chunk, softmax) for chunk in qkv.split(30)])
    assert_matches(actual, expected[start:].flatten(1))


@pytest.mark.parametrize(("window", "anchored"), [(None, False), (30, False), (30, True)])
def test_a_block_of_drafts_sees_all_of_itself(ops, window, anchored):
    qkv, results = random_qkv(131), []
    softmax = Softmax(0.2, window, whole_span=True, anchored=anchored)
    for each in (ops, reference):
        cache, queries = filled(each, qkv, 16)
        results.append(call(each, "attend", queries[126:], cache, step(each, 126, 5, 16), softmax))
    assert_attended_matches(*results, torch.float32)


def test_a_stack_of_some_experts_gives_zeros_for_the_others(ops):
    weights, x = torch.randn(5, 20, 32), torch.randn(3, 32)
    choices = torch.tensor([[0.0, 2], [3, 4], [1, 3]])
    stack = ops.stack([ops.pack(each) for each in weights[2:4]])
    found = ops.routed_linear(x.to(ops.device), stack, choices.to(ops.device), first=2)
    weights[[0, 1, 4]] = 0
    assert_matches(found, torch.einsum("ti,tcoi->tco", x, weights[choices.long()]).flatten(1))


def test_soft_cap_applies_after_an_int8_caches_scales(ops):
    qkv, softmax, results = random_qkv(20), Softmax(0.2, None, torch.randn(HEADS), 1), []
    for each in (ops, reference):
        cache, queries = filled(each, qkv, 16, torch.int8)
        results.append(call(each, "attend", queries, cache, step(each, 0, 20, 16), softmax))
    assert_attended_matches(*results, torch.bfloat16 if ops.name == "cuda" else torch.float32)


@pytest.mark.parametrize(
    ("block_size", "dtype", "shard"),
    [
        (16, torch.float32, WHOLE),
        (32, torch.int8, WHOLE),
        (1, torch.float16, WHOLE),
        (6, torch.float32, WHOLE),
        (24, torch.int8, WHOLE),
        (12, torch.float32, Shard(1, 2, 2)),
        (32, torch.bfloat16, Shard(0, 2, 4)),
    ],
    ids=str,
)
def test_blocks_before_the_window_may_be_freed(ops, block_size, dtype, shard):
    """They are filled with NaN, or NaN scales, and their table entries name another such block."""
    cache, queries = filled(ops, random_qkv(80), block_size, dtype, shard)
    for start, length, window in [(60, 20, 23), (79, 1, 6), (77, 2, 1)]:
        batch = step(ops, start, length, block_size)
        arguments = (queries[start : start + length], cache, batch, Softmax(0.2, window), shard)
        expected = ops.attend(*arguments)
        freed = batch.block_tables[0, : (start + 1 - window) // block_size]
        blocks = freed.cpu().long().numpy()
        for region in ops.locate_blocks(cache, blocks, block_size // shard.size):
            region.write(region.read() | 0xFF)
        freed.fill_(int(blocks[0]))
        assert not expected.values.isnan().any()
        assert_close(ops.attend(*arguments), expected, rtol=0, atol=0)


def test_attend_rows_refuses_what_it_cannot_do(ops):
    ring = ops.allocate_rows(16, 16, torch.float32, ring=8, fresh=8)
    arguments = (torch.zeros(1, 16), step(ops, 0, 1, 16))
    with pytest.raises(ValueError, match="soft_cap"):
        ops.attend_rows(*arguments, Softmax(1, 4, soft_cap=30), 16, ring)
    with pytest.raises(ValueError, match="needs a window"):
        ops.attend_rows(*arguments, Softmax(1), 16, ring)


def chain(ops):
    """Every general op, first on a row for each token and then on the output rows."""
    torch.manual_seed(1)
    table, norm, bias = ops.pack(torch.randn(9, 40)), random_norm(40), torch.randn(40)
    norm, bias = moved((norm, bias), ops.device)
    gate = ops.pack(torch.randn(1, 40), activation=Activation("sigmoid", gated=False))
    stack = ops.stack([ops.pack(torch.randn(80, 40), torch.randn(80), Activation("gelu"))])

    def mix(x):
        y = ops.multiply(ops.layer_norm(x, norm, bias), ops.linear(x, gate, scale=2))
        y = ops.multiply(ops.routed_linear(y, stack), ops.activate(x, "gelu_tanh"))
        return ops.norm(ops.add(ops.soft_cap(y, 5), ops.scale(x, 0.5)), norm)

    def forward(batch):
        x = mix(ops.embed(batch.tokens, table))
        return {"tokens": x, "outputs": mix(ops.take_rows(x, batch.output_rows))}

    return forward


def test_captured_ops_follow_the_batchs_rows(ops):
    builder, forward = BatchBuilder(Capacity(4, 1, 2, 1, 4, 4), {}, ops.device), chain(ops)
    captured = ops.capture(forward, builder.full)
    for tokens, outputs in [([1, 5, 8], 1), ([2, 7], 2), ([3], 0)]:
        batch = builder.build([Span(0, 0, tokens, outputs, 0, [0])], {})
        assert_close(captured(batch), forward(batch))


def test_cpu_bits_depend_on_neither_rows_nor_threads():
    tokens, qkv = torch.randint(9, (60,), dtype=torch.int32), random_qkv(270)
    softmax, results = Softmax(0.3, 200, torch.randn(HEADS), 2), []
    for threads, rows in [(1, 60), (3, 60), (2, 7), (3, 1)]:
        ops = create_backend("cpu", "cpu", threads)
        batch = replace(step(ops, 270 - rows, rows, 6), tokens=tokens[-rows:])
        cache, queries = filled(ops, qkv, 6)
        attended = ops.attend(queries[-rows:], cache, batch, softmax).values
        results.append(torch.cat([chain(ops)(batch)["tokens"], attended], dim=1))
    for result in results:
        assert torch.equal(result, results[0][-len(result) :])
