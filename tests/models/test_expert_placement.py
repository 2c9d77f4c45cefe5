"""Routed experts in RAM beside a card, and whole on each rank."""

import pytest
import torch
from torch.testing import assert_close

from outrider import LLM, SamplingParams
from outrider.config.options import EngineOptions
from outrider.engine import offload, startup
from outrider.engine.fit import assess
from outrider.executor.cluster.machine import Memory, Placement
from outrider.executor.partition import StageBudget
from outrider.executor.plan import make_plan
from outrider.layers import routed_experts
from outrider.layers.weights import routed
from outrider.loading.repository import Repository
from outrider.runner.source import describe_model
from support import tiny_deepseek, tiny_models
from support.helpers import NGRAM, as_prompts, edit_json
from support.oracle import scores
from support.packing import pack
from support.planning import plan_for

OPTIONS = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 2**22, "num_threads": 1}
BESIDE = {"backend": "reference", "cpu_moe": True}  # which stands in for a card's backend
MTP = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
GB = 10**9


@pytest.fixture(params=["in RAM", "streamed"])
def way(request, monkeypatch):
    rows = 10**6 if request.param == "in RAM" else 0.5
    monkeypatch.setattr(routed_experts, "STREAMED_ROWS", rows)


def assert_like_the_oracle(model, lengths=(40, 3), tokens=8, **options):
    prompts = as_prompts(*(tiny_models.prompt(n, seed=n) for n in lengths))
    narrow = {"temperature": 3, "logit_bias": {1: 30, 3: 30}}  # so that some drafts hold
    params, found = SamplingParams(seed=0, max_tokens=tokens, logprobs=0, **narrow), []
    for own in ({"backend": "reference"}, options):
        with LLM(model, **OPTIONS | {"device": "cpu"} | own) as llm:
            outputs = [each.outputs[0] for each in llm.generate(prompts, params)]
            found.append([(x.token_ids, x.cumulative_logprob) for x in outputs])
            stats = llm.stats()
    assert found[1] == [(ids, pytest.approx(score, abs=1e-4 * tokens)) for ids, score in found[0]]
    return stats


@pytest.mark.parametrize("family", ["deepseek_v4", "gpt_oss", "llama4_text", "nemotron_h"])
def test_experts_on_the_host_score_alike(tmp_path, family, way):
    model = tiny_models.make(family, tmp_path)
    assert_close(scores(model, **BESIDE), scores(model, backend="reference"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_packed_models_experts_stream_as_they_are(tmp_path, monkeypatch, quantization):
    monkeypatch.setattr(routed_experts, "STREAMED_ROWS", 0)
    model = tiny_models.make("deepseek_v3", tmp_path / "model")
    packed = pack(model, tmp_path / "packed", "--quantization", quantization)
    assert_close(scores(packed, **BESIDE), scores(packed, backend="reference"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        BESIDE,
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        BESIDE | {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    ],
    ids=str,
)
def test_with_stages_and_a_head(tmp_path, options):
    tiny_deepseek.add_mtp(tiny_models.make("deepseek_v3", tmp_path), "deepseek_v3")
    stages = {"pipeline_parallel_size": 2, "speculative_config": MTP}
    assert assert_like_the_oracle(tmp_path, **stages, **options).accepted_tokens


@pytest.fixture
def small(tmp_path):
    pytest.importorskip("triton")
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    return tiny_models.make("deepseek_v3", tmp_path, **sizes)


@pytest.fixture
def quick_interpreter(monkeypatch):
    from support.quick_interpreter import install

    install(monkeypatch)


def test_beside_the_gpus_kernels(small, quick_interpreter):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"backend": "cuda", "device": device, "speculative_config": NGRAM}
    assert_like_the_oracle(small, [3], 4, cpu_moe=True, max_num_batched_tokens=4, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real one")
def test_between_graphs_on_a_pretend_card(small, quick_interpreter, way):
    """Three rows are padded to four."""
    from support import pretend_card

    with pretend_card.installed():
        sizes = {"max_num_batched_tokens": 4, "max_num_seqs": 1, "max_model_len": 16}
        assert_like_the_oracle(small, [3], 2, device="cuda:1", cpu_moe=True, **sizes)


def test_each_rank_has_its_own_experts_whole(tmp_path):
    model = tiny_models.make("mixtral", tmp_path, num_local_experts=5)
    plan = plan_for(model, tensor_parallel_size=2, enable_expert_parallel=True)
    whole, *ranks = (
        routed(each.scopes[0].weights)[0]
        for each in (plan.source.declare(), plan.declare(0), plan.declare(1))
    )
    assert [each.held for each in ranks] == [range(2), range(2, 5)]
    sizes = [each.num_bytes(plan.source.precision) for each in (whole, *ranks)]
    assert sizes[1:] == [sizes[0] * 2 // 5, sizes[0] * 3 // 5]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Only the config: 48 layers with 0.64 GB of experts each in int8, and 1 GB besides."""
    folder = tiny_models.make("qwen3_moe", tmp_path_factory.mktemp("large"))
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    sizes |= {"num_experts": 128, "num_local_experts": 128, "num_experts_per_tok": 8}
    edit_json(folder / "config.json", **sizes, mlp_only_layers=[], max_position_embeddings=40960)
    return folder


def placed(model, cards, ram=64, is_measured=False, **settings):
    options = EngineOptions(
        model=str(model),
        quantization="int8",
        dtype="bfloat16",
        pipeline_parallel_size=len(cards),
        **settings,
    )
    plan = make_plan(describe_model(Repository(str(model)), options), options, will_run=False)
    placements = [
        Placement([f"cuda:{n}"], [1], "card", [Memory(size * GB)], seats=[(0, 1)])
        for n, size in enumerate(cards)
    ]
    for each, size in zip(placements, cards):
        each.host_memory = Memory(ram * GB)
        each.budget = StageBudget(1, size * GB, True) if is_measured else None
    plan = startup.partition(plan, placements)
    return plan, assess(plan, startup.place_ranks(plan, placements), placements)


@pytest.mark.parametrize(
    ("cards", "is_measured"), [([12], False), ([24], False), ([8, 12], False), ([8, 12], True)]
)
def test_a_model_that_overflows_keeps_few_enough_experts_in_ram(large, cards, is_measured):
    plan, fit = placed(large, cards, is_measured=is_measured)
    assert fit.fits and fit.max_model_len >= offload.CONTEXT
    *on_cards, host = fit.devices
    assert host.resident_bytes == pytest.approx(0.642 * GB * len(plan.host_layers), rel=0.01)
    cache = offload.CONTEXT * 48 * 2048
    assert 0 < sum(each.spare_bytes for each in on_cards) - cache < 0.65 * GB * len(cards)


def test_what_is_asked_for_holds(large):
    assert placed(large, [80])[0].host_layers == set()
    assert placed(large, [80], n_cpu_moe=5)[0].host_layers == set(range(5))
    assert placed(large, [80], cpu_moe=True)[0].host_layers == set(range(48))
    assert "(cpu_moe)" in placed(large, [12], n_cpu_moe=0)[1].refusal
    assert "cpu needs" in placed(large, [12], ram=8)[1].refusal


def test_it_is_not_chosen_where_the_cpu_alone_is_faster(large, monkeypatch):
    monkeypatch.setattr(offload, "HAND_OVER_BYTES", GB)
    assert placed(large, [12])[0].host_layers == set()
