"""The host's side of an NPU run, on a stand-in that refuses what an NPU would."""

import importlib.util
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from ops.cuda.test_cuda_engine import assert_same_text, logprobs
from outrider import LLM, SamplingParams
from support import tiny_models
from support.forking import context
from support.helpers import as_prompts, eagle3
from support.kernel_checks import SMALL, SMALL_V4, assert_matches
from support.tiny_heads import Head

pytest.importorskip("triton")
from on_a_pretend_npu import run

pytestmark = pytest.mark.skipif(
    bool(importlib.util.find_spec("torch_npu")), reason="there is a real torch_npu"
)

OPTIONS = {"max_num_batched_tokens": 4, "max_num_seqs": 2, "max_model_len": 16, "num_threads": 1}
OPTIONS |= {"skip_tokenizer_init": True}


@pytest.fixture(scope="module")
def npu():
    with ProcessPoolExecutor(1, context) as process:
        yield lambda *arguments, **keywords: process.submit(run, *arguments, **keywords).result()


def on_the_reference(model, prompts, params, options):
    oracle = {"device": "cpu", "backend": "reference", "kv_cache_memory_bytes": 1 << 20}
    with LLM(model, **options, **oracle) as llm:
        return [result.outputs[0] for result in llm.generate(prompts, params)], llm.stats()


def test_requests_share_steps_and_a_head_drafts(npu, tmp_path):
    model = tiny_models.make("llama", tmp_path / "target", **SMALL)
    head = Head(aux_layers=[0, 0, 1], kept_ids=[*range(400)]).save(tmp_path / "head")
    options = OPTIONS | {"speculative_config": eagle3(head, num_speculative_tokens=1)}
    params = SamplingParams(seed=1, temperature=9, max_tokens=4, logprobs=0)
    job = (model, as_prompts([5, 6], [7]), params, options)
    (actual, stats), (expected, expected_stats) = npu("generate", *job), on_the_reference(*job)
    assert_same_text(actual, expected)
    assert stats.accepted_tokens == expected_stats.accepted_tokens > 0


def test_experts_and_sparse_attention_with_junk_in_the_padding(npu, tmp_path):
    model = tiny_models.make("deepseek_v4", tmp_path, **SMALL_V4)
    job = (model, as_prompts([1, 2, 3]), SamplingParams(seed=1, max_tokens=1, logprobs=0), OPTIONS)
    assert_same_text(npu("generate", *job)[0], on_the_reference(*job)[0])


def test_16_bit_weights(npu, tmp_path):
    model = tiny_models.make("llama", tmp_path, **SMALL)
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    job = (model, as_prompts([5, 6], [7]), params, OPTIONS | {"dtype": "bfloat16"})
    for ours, theirs in zip(npu("generate", *job)[0], on_the_reference(*job)[0], strict=True):
        # Logits here have a spread of 2, and operands keep 8 bits: a few roundings of 2 / 2^8.
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=4 * 2 / 2**8)


@pytest.mark.parametrize("card", ["Ascend910B1", "Ascend910_9391", "Ascend950PR_9579"])
def test_an_npu_gets_its_own_backend(npu, card):
    assert npu("open_backend", card=card) == ("npu", True, {"allow_internal_format": False})


@pytest.mark.parametrize("card", ["Ascend310P3", "Ascend910A", "Ascend910B"])
def test_an_old_card_is_refused(npu, card):
    with pytest.raises(ValueError, match=f"is an {card}; use backend 'reference'"):
        npu("open_backend", card=card)


def test_only_the_npu_backend_needs_the_compiler(npu):
    assert npu("place", {"backend": "npu", "tensor_parallel_size": 2}) == [["npu:0", "npu:1"]]
    assert npu("place", {"device": "npu", "backend": "reference"}, False) == [["npu:0"]]
    with pytest.raises(ValueError, match=r"pip install 'outrider\[npu\]'"):
        npu("place", {"device": "npu"}, False)


def test_products_are_rounded_where_they_cannot_be_widened(npu):
    x, weight = torch.randn(2, 32), torch.randn(8, 32).bfloat16()
    actual = torch.tensor(npu("multiply_with_no_widening_product", x, weight))
    assert_matches(actual, x @ weight.float().T, torch.bfloat16)


def test_weights_that_the_host_quantised_reach_the_card(npu, reference):
    x, weight = torch.randn(2, 64), torch.randn(8, 64)
    expected = reference.linear(x, reference.pack(reference.quantize(weight, 4)))
    assert_matches(torch.tensor(npu("multiply_in_4_bits", x, weight)), expected, torch.bfloat16)


@pytest.mark.parametrize(("most", "uncaptured"), [(8, []), (6, [4]), (2, [1, 2, 4])])
def test_scarce_graphs_go_to_the_smallest_steps(npu, most, uncaptured):
    results, ran = npu("replay_with_few_graphs", most)
    assert results == [[[1 - tokens] * 2] * tokens for tokens in (1, 2, 3, 8)]
    assert ran == uncaptured
