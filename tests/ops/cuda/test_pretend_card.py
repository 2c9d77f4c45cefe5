"""The host's side of a GPU run, on a stand-in that refuses what a GPU would."""

import pytest
import torch

from outrider import LLM, SamplingParams
from outrider.core.spans import Span
from outrider.distributed.group import Group
from support import tiny_models
from support.helpers import as_prompts, eagle3
from support.kernel_checks import SMALL, SMALL_V4
from support.planning import open_runner
from support.tiny_heads import Head

pytest.importorskip("triton")
from support import pretend_card

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real one")

SECOND = "cuda:1"  # which is not the thread's current device


def test_it_refuses_what_a_gpu_would():
    with pretend_card.installed():
        x, graph = torch.ones(2, device=SECOND), torch.cuda.CUDAGraph()
        assert x.new_empty(2).isnan().all()
        for other in ("cpu", "cuda:0"):
            with pytest.raises(RuntimeError, match="mixes"):
                x + torch.ones(2, device=other)
        graph.capture_begin(None, "thread_local")
        x.mul_(2)
        for wait in (x.tolist, x.sum().item):
            with pytest.raises(RuntimeError, match="being captured"):
                wait()
        graph.capture_end()
        graph.replay()
        assert x.tolist() == [2, 2]


def test_an_engine_sizes_its_cache_drafts_and_edits_logits(tmp_path):
    model = tiny_models.add_tokenizer(tiny_models.make("llama", tmp_path / "target", **SMALL))
    head = Head(aux_layers=[0, 0, 1], kept_ids=[*range(400)]).save(tmp_path / "head")
    options = {"max_num_batched_tokens": 2, "max_num_seqs": 1, "max_model_len": 16}
    options |= {"num_threads": 1, "speculative_config": eagle3(head, num_speculative_tokens=1)}
    edits = {"repetition_penalty": 1.2, "frequency_penalty": 1, "logit_bias": {7: 2}}
    edits |= {"min_tokens": 1, "structured_outputs": {"regex": "[a-z]{9}"}}
    params = SamplingParams(seed=1, temperature=9, max_tokens=4, logprobs=0, **edits)

    def generate(**placement):
        with LLM(model, **options, **placement) as llm:
            [result] = llm.generate(as_prompts([5, 6]), params)
            return result.outputs[0].token_ids, llm.stats().accepted_tokens

    expected = generate(device="cpu", backend="reference", kv_cache_memory_bytes=1 << 20)
    with pretend_card.installed():
        assert generate(device=SECOND) == expected
    assert expected[1] > 0


def test_v4_replays_a_padded_step_with_junk_in_its_padding(tmp_path):
    folder = tiny_models.make("deepseek_v4", tmp_path, **SMALL_V4)
    spans = [Span(0, 0, [1, 2, 3], 1, 0, [1])]
    expected = open_runner(folder, "cpu", tokens=4, backend="reference").run(spans, {})
    with pretend_card.installed():
        actual = open_runner(folder, SECOND, tokens=4).run(spans, {})["logits"].cpu()
    torch.testing.assert_close(actual, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error")
def test_a_tensor_rank_captures_with_no_peer_and_no_warning(tmp_path):
    """Its pass begins with a host op, so the first graph is empty."""
    folder = tiny_models.make("llama", tmp_path, **SMALL)
    with pretend_card.installed():
        open_runner(folder, SECOND, Group(1, 2, SECOND), tokens=1, tensor_parallel_size=2)
