"""A stage's ranks against one rank, as Runners on threads."""

import copy
import functools
import random
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
from msgspec.structs import replace
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.core.batch import Capacity
from outrider.core.spans import NewRequest, Span
from outrider.distributed import mesh, prefill_context
from outrider.errors import StageError
from outrider.modeling.decoder import Exports
from support import tiny_deepseek, tiny_gguf, tiny_models, tiny_quantized
from support.planning import load_runner, plan_for
from support.ranks import connect, groups_of, together

CONTEXT, SLOTS, WIDTH = 256, 4, 64
BIASED = {"attention_bias": True, "mlp_bias": True, "vocab_size": 509, "intermediate_size": 200}
VARIANTS = {
    "llama with biases": ("llama", BIASED),
    "qwen3_5_text with more heads": ("qwen3_5_text", {"linear_num_value_heads": 8}),
}


def sizes(tensor=1, prefill=1, decode=1):
    return {
        "tensor_parallel_size": tensor,
        "prefill_context_parallel_size": prefill,
        "decode_context_parallel_size": decode,
    }


@pytest.fixture(autouse=True)
def no_spinning(monkeypatch):
    """A thread would spin against the very peer that it waits for."""
    monkeypatch.setattr(mesh, "SPIN_SECONDS", 0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def folder(name):
        family, changes = VARIANTS.get(name, (name, {}))
        return tiny_models.make(family, tmp_path_factory.mktemp(family), **changes)

    return folder


def script(block_size, embeds):
    """Chunks of many lengths, beside decodes, a verification that misses, and a prefix hit."""
    draw, per_slot = random.Random(0), -(-CONTEXT // block_size)
    tables = [list(range(slot * per_slot, (slot + 1) * per_slot))[::-1] for slot in range(SLOTS)]
    hit = 128 // block_size * block_size
    tables[3][: hit // block_size] = tables[0][: hit // block_size]

    def span(slot, start, end, outputs=1, **rest):
        tokens = [draw.randrange(500) for _ in range(start, end)]
        admitted = NewRequest(SamplingParams(), 0, [], 0, []) if "restore" in rest else None
        return Span(slot, start, tokens, outputs, 0, tables[slot], admitted, **rest)

    given = torch.randn(20, WIDTH, generator=torch.Generator().manual_seed(0))
    embeddings = bytearray(given.numpy()) if embeds else None
    return [
        [span(1, 0, 1)],
        [span(1, 1, 2), span(0, 0, 37, 0), span(2, 0, 25, 24, embeddings=embeddings)],
        [
            span(1, 2, 6, 4, unsettled=3),
            span(2, 25, 26),
            span(0, 37, max(hit, 38), 0, snapshot=SLOTS),
        ],
        [span(1, 4, 5), span(2, 26, 27)],
        [
            span(0, max(hit, 38), 161, 9, unsettled=8),
            span(3, hit, 173, restore=SLOTS if hit else None),
        ],
        [span(0, 161, 162), span(3, 173, 177, 4), span(1, 5, 6)],
    ]


class Ranks:
    """The runners of one stage."""

    def __init__(self, plan, layers):
        options = plan.options
        self.groups = groups_of(options.ranks_per_stage)
        blocks = SLOTS * -(-CONTEXT // options.block_size)
        capacity = Capacity(400, SLOTS, 32, blocks, options.block_size, CONTEXT, snapshots=1)
        self.runners = [load_runner(plan, group, layers) for group in self.groups]
        for runner in self.runners:
            runner.format = runner.format._replace(ring_slack=8)
            runner.allocate(capacity)
        connect(self.groups)

    def run(self, spans, received, around_layer=None):
        def run(group, runner):
            return runner.run(copy.deepcopy(spans), received, around_layer)

        first, *_ = together(run, self.groups, self.runners)
        for span in spans:
            span.embeddings = None
        return {name: rows.clone() for name, rows in first.items()}


def open_stages(folder, cuts=(0, 6), **settings):
    plan = replace(plan_for(folder, **settings), exports=Exports((1, 3, 6)))
    return plan.options, [Ranks(plan, range(*ends)) for ends in pairwise(cuts)]


def results(folder, around_layer=None, **settings):
    options, stages = open_stages(folder, **{"block_size": 32} | settings)
    outputs = []
    for spans in script(options.block_size, not stages[0].runners[0].model.routes_by_token):
        tensors = {}
        for stage in stages:
            tensors = stage.run(spans, tensors, around_layer)
        outputs.append(tensors)
    return outputs


alone = functools.cache(results)


def check(folder, split, exact=False, cuts=(0, 6), **settings):
    tolerance = 0 if exact else 1e-4
    ours = results(folder, cuts=cuts, **settings, **split)
    assert_close(ours, alone(folder, **settings), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("llama", 2, {}),
        ("llama", 3, {"quantization": "int8", "dtype": "bfloat16"}),
        ("mistral", 2, {}),
        ("minimax_m2", 2, {}),
        ("deepseek_v32", 3, {}),
        ("glm_moe_dsa", 2, {}),
        ("deepseek_v4", 2, {}),
        ("deepseek_v4", 3, {"quantization": "int4", "dtype": "bfloat16"}),
        *((family, 2, {}) for family in ("qwen4_exp_text", "nemotron_h", "glm5_next")),
        ("qwen3_5_text", 3, {}),
    ],
)
def test_prefill_context_keeps_every_bit(models, family, ranks, settings):
    check(models(family), sizes(prefill=ranks), exact=True, cuts=(0, 3, 6), **settings)


def test_pieces_cover_a_step_and_level_the_causal_work():
    draw = random.Random(0)
    for _ in range(200):
        ranks, lengths = draw.randint(2, 5), [draw.randint(1, 90) for _ in range(4)]
        spans = [Span(0, 0, [0] * n, draw.randint(0, n), 0, []) for n in lengths]
        if turns := prefill_context.deal(spans, ranks):
            pieces = [piece for turn in turns for piece in turn]
            assert all(turns) and len(turns) == 2 * ranks
            assert sorted(row for each in pieces for row in each.rows) == [*range(sum(lengths))]
            assert sum(len(each.outputs) for each in pieces) == sum(s.num_outputs for s in spans)
    turns = prefill_context.deal([Span(0, 0, [0] * 600, 1, 0, [])], 3)
    assert len({sum(turns[rank][0].rows) + sum(turns[-1 - rank][0].rows) for rank in range(3)}) == 1


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("llama", 2),
        ("llama with biases", 4),  # more ranks than key heads, and uneven widths
        ("qwen2", 2),
        ("granite", 2),
        ("granitemoe", 2),
        ("phi3", 2),
        ("qwen3_moe", 2),
        ("minimax_m2", 2),
        ("minimax_m2", 4),
        ("deepseek_v2", 2),
        ("deepseek_v3", 4),
        ("deepseek_v32", 2),
        ("glm_moe_dsa", 2),
        ("deepseek_v4", 2),
        ("deepseek_v4", 4),  # more ranks than output groups
        *((family, 2) for family in tiny_models.HYBRIDS),
        ("qwen3_5_text with more heads", 4),  # two ranks for each key head
    ],
)
def test_tensor_ranks_agree_with_one(models, family, ranks):
    check(models(family), sizes(tensor=ranks), cuts=(0, 3, 6))


@pytest.mark.parametrize(
    ("family", "ranks"),
    [("mixtral", 2), ("deepseek_v3", 4), ("gpt_oss", 2), ("llama4_text", 2), ("nemotron_h", 2)],
)
def test_ranks_with_whole_experts_agree_with_one(models, family, ranks):
    check(models(family), sizes(tensor=ranks), cuts=(0, 3, 6), enable_expert_parallel=True)


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("llama", sizes(2, 2, 2) | {"cp_kv_cache_interleave_size": 4}),
        ("deepseek_v32", sizes(tensor=2, prefill=2)),
        ("deepseek_v4", sizes(2, 2, 2)),
        ("qwen3_5_text", sizes(2, 2, 2)),
        ("qwen4_exp_text", sizes(decode=2)),
        ("glm5_next", sizes(decode=2)),
    ],
)
def test_the_splits_compose(models, family, split):
    check(models(family), split, block_size=256 if family == "deepseek_v4" else 32)


def test_a_prefill_rank_multiplies_only_its_own_rows(models, monkeypatch):
    _, [stage] = open_stages(models("llama"), cuts=(0, 2), block_size=32, **sizes(prefill=2))
    ops, seen = stage.runners[1].ops, set()

    def linear(x, *rest, original=ops.linear, **named):
        seen.add(len(x))
        return original(x, *rest, **named)

    monkeypatch.setattr(ops, "linear", linear)
    stage.run([Span(0, 0, [1] * 96, 1, 0, [0, 1, 2])], {})
    assert seen == {48}


def test_the_reference_backend_splits_too(models):
    check(models("qwen3"), sizes(2, 2, 2), backend="reference")


def test_every_rank_enters_the_hook_around_each_layer(models):
    entered = []

    @contextmanager
    def around(layer):
        entered.append(layer)
        yield

    ours = results(models("llama"), around, **sizes(tensor=2, prefill=2))
    assert_close(ours, alone(models("llama")), atol=1e-4, rtol=0)
    assert sorted(entered) == sorted([*range(6)] * 4 * len(ours))


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantised_shards_are_parts_of_the_quantised_whole(models, quantization):
    """The reference backend does not round activations, so only the order of sums differs."""
    check(models("llama"), sizes(tensor=2), backend="reference", quantization=quantization)


@pytest.mark.parametrize(
    ("family", "backend"), [("deepseek_v3", "cpu"), ("deepseek_v4", "reference")]
)
def test_fp8_and_fp4_files_are_sharded(tmp_path, family, backend):
    """As for all integer kernels, the order of a sum can tip the rounding of an activation."""
    folder = tiny_models.make(family, tmp_path, moe_intermediate_size=64)
    (tmp_path / "exact").mkdir()
    tiny_deepseek.store_in_few_bits(folder, tmp_path / "exact", 32)
    check(folder, sizes(tensor=2), backend=backend, dtype="float32")


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_gguf_files_are_sharded(models, tmp_path, family):
    """They reorder Llama's query and key rows, stack experts, and split the latent's matrix."""
    path = tiny_gguf.convert(models(family), tmp_path / "m.gguf", lambda name: "Q8_0")
    check(path, sizes(tensor=2), backend="reference", dtype="float32")


def test_awq_files_are_sharded(tmp_path):
    folder = tiny_models.make("llama", tmp_path / "stored")
    tiny_quantized.store(folder, tmp_path, tiny_quantized.awq, {})
    check(folder, sizes(tensor=2), backend="reference", dtype="float32")


def test_a_rank_holds_its_part_of_the_weights_and_of_the_cache(models):
    def sizes_of(split):
        [stage] = open_stages(models("llama"), **split)[1]
        return [
            (each.model.peers.cache_shard, each.weight_bytes, each.footprint.per_token)
            for each in stage.runners
        ]

    [(name, weights, cache)] = sizes_of(sizes())
    assert name == "" and sizes_of(sizes(prefill=2)) == [(name, weights, cache)] * 2
    for split, weight_share in ((sizes(tensor=2), 0.5), (sizes(decode=2), 1)):
        names, *amounts = zip(*sizes_of(split))
        assert amounts == [pytest.approx([weights * weight_share] * 2, 0.01), (cache / 2,) * 2]
        assert len(set(names)) == 2


def test_a_profile_run_needs_no_peer_and_a_recording_outlives_a_connection(models):
    _, [stage] = open_stages(models("llama"), block_size=32, **sizes(tensor=2, decode=2))
    first, *_ = script(32, embeds=False)
    stage.groups[3].close()
    with pytest.raises(StageError):
        stage.run(first, {})
    connect(stage.groups)
    assert_close(stage.run(first, {}), alone(models("llama"))[0], atol=1e-4, rtol=0)
    stage.groups[0].close()
    stage.runners[1].profile_run()


@pytest.mark.parametrize(
    ("family", "split", "mend"),
    [
        ("llama", sizes(tensor=3), "4 attention heads in 2 groups; use one of 1, 2, 4$"),
        ("deepseek_v3", sizes(tensor=8), "4 attention heads; use one of 1, 2, 4$"),
        ("llama", sizes(decode=3) | {"block_size": 16}, "multiple of 3"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_those_that_do(models, family, split, mend):
    with pytest.raises(ValueError, match=mend):
        open_stages(models(family), **split)
