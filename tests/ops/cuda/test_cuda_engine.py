"""Whole models through the CUDA backend."""

import functools

import pytest
import torch

from outrider import LLM, SamplingParams
from outrider.executor.stage import Stage
from outrider.speculation import head
from support import tiny_deepseek, tiny_models
from support.helpers import NGRAM, draft_model, eagle3
from support.kernel_checks import SMALL, SMALL_V4
from support.tiny_heads import Head


@pytest.fixture
def card(device):
    if device == "cpu":
        pytest.skip("too long for the interpreter")
    return device


OPTIONS = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 2**24, "num_threads": 1}
ORACLE = {"device": "cpu", "backend": "reference"}


def generate(model, lengths, max_tokens, sampling=None, **options):
    """By default, greedy for the first prompt and seeded sampling for the others."""
    prompts = [{"prompt_token_ids": tiny_models.prompt(n, seed=n)} for n in lengths]
    params = [
        SamplingParams(
            seed=i,
            max_tokens=max_tokens,
            **sampling or {"temperature": 0.8 * bool(i), "logprobs": 0},
        )
        for i in range(len(lengths))
    ]
    with LLM(model, **OPTIONS | options) as llm:
        return [result.outputs[0] for result in llm.generate(prompts, params)], llm.stats()


def logprobs(output):
    return [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs)]


def assert_same_text(actual, expected):
    assert [each.token_ids for each in actual] == [each.token_ids for each in expected]
    for ours, theirs in zip(actual, expected):
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-4)


def test_a_drafter_changes_nothing(device, backend, tmp_path):
    target = tiny_models.make("llama", tmp_path / "target", **SMALL)
    draft = tiny_models.make("llama", tmp_path / "draft", **SMALL, rms_norm_eps=10.0)
    drafter = draft_model(draft, num_speculative_tokens=2)
    actual, stats = generate(
        target, [3, 6], 4, device=device, backend=backend, speculative_config=drafter, block_size=4
    )
    assert_same_text(actual, generate(target, [3, 6], 4, **ORACLE)[0])
    assert 0 < stats.accepted_tokens < stats.draft_tokens


FEW_HEADS = {"linear_num_value_heads": 2, "linear_num_key_heads": 1, "num_hidden_layers": 2}
HYBRIDS = {
    "qwen3_5_text": FEW_HEADS | {"full_attention_interval": 2},
    "qwen4_exp_text": FEW_HEADS
    | {
        "full_attention_interval": 2,
        "ple_layer_ids": [1],
        "indexer_budget": 2,
        "indexer_compress_ratio": 2,
    },
    "nemotron_h": {"hybrid_override_pattern": "ME", "mamba_num_heads": 2, "num_hidden_layers": 2},
    "glm5_next": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
    | {"mlp_layer_types": ["dense"] * 2, "linear_num_heads": 1, "hc_sinkhorn_iters": 2}
    | {"index_topk": 2, "index_kpool": 2},
}


@pytest.mark.parametrize("family", HYBRIDS)
def test_hybrids(device, backend, family, tmp_path):
    """Three rows are padded to four."""
    folder = tiny_models.make(family, tmp_path, **HYBRIDS[family])
    options = {"device": device, "backend": backend, "max_num_batched_tokens": 4}
    assert_same_text(generate(folder, [7], 2, **options)[0], generate(folder, [7], 2, **ORACLE)[0])


@pytest.fixture
def host_waits(monkeypatch):
    """For each step, an S for every launch of the sampler, and a W for every read by the host."""
    from outrider.ops.cuda import sampling

    # Tensors throughout, as on a GPU.
    upload = head.HeadDrafter._upload
    monkeypatch.setattr(head.HeadDrafter, "_upload", lambda *given: torch.as_tensor(upload(*given)))
    monkeypatch.setattr(head, "_array", lambda x: x)
    steps = []

    def spy(owner, name, note):
        original = getattr(owner, name)

        def noted(*arguments, **keywords):
            if steps:
                steps[-1] += note
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, noted)

    spy(sampling, "launch", "S")
    for read in ("tolist", "item", "cpu", "__bool__", "__int__", "__index__"):
        spy(torch.Tensor, read, "W")
    begin = Stage.begin
    monkeypatch.setattr(Stage, "begin", lambda *given: steps.append("") or begin(*given))
    return steps


def check_head(model, config, device, backend, lengths, temperature, host_waits, draft_logits):
    """A random head agrees with its target through shared noise, so the temperature is high."""
    run = functools.partial(
        generate, model, lengths, 5, {"temperature": temperature}, speculative_config=config
    )
    actual, stats = run(device=device, backend=backend)
    ours, waits = [each.cpu() for each in draft_logits], list(host_waits)
    draft_logits.clear()
    expected, expected_stats = run(**ORACLE)
    assert [each.token_ids for each in actual] == [each.token_ids for each in expected]
    torch.testing.assert_close(ours, draft_logits, atol=1e-4, rtol=0)
    assert 0 < stats.accepted_tokens == expected_stats.accepted_tokens < stats.draft_tokens
    assert any(step.startswith("SSS") for step in waits)
    assert not any("WS" in step for step in waits)


def test_an_eagle3_head_drafts_with_no_wait(device, backend, tmp_path, host_waits, draft_logits):
    model = tiny_models.make("llama", tmp_path / "target", num_hidden_layers=1)
    folder = Head(aux_layers=[0, 0, 1], kept_ids=[*range(400)]).save(tmp_path / "head")
    config = eagle3(folder, num_speculative_tokens=2)
    check_head(model, config, device, backend, [3, 2], 4, host_waits, draft_logits)


def test_v4_drafts_with_its_mtp_layer(device, backend, tmp_path, host_waits, draft_logits):
    """Past 12 tokens, the indexer has to choose."""
    tiny_deepseek.add_mtp(tiny_models.make("deepseek_v4", tmp_path, **SMALL_V4), "deepseek_v4")
    config = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
    check_head(tmp_path, config, device, backend, [10], 2, host_waits, draft_logits)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"first_k_dense_replace": 0}),
        ("deepseek_v32", {"index_topk": 3}),
        ("minimax_m2", {}),
        ("granitemoe", {}),
        ("gpt_oss", {"layer_types": ["sliding_attention"], "sliding_window": 3}),
        ("gemma4_text", {"layer_types": ["full_attention"]}),
        ("llama4_text", {"interleave_moe_layer_step": 1, "attention_chunk_size": 3}),
        (
            "minimax_m3_vl",
            {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
            | {"index_block_size": 2, "index_topk_blocks": 2},
        ),
    ],
)
def test_models_with_experts_and_latents(device, backend, tmp_path, family, changes):
    model = tiny_models.make(family, tmp_path, **SMALL | changes)
    actual, _ = generate(model, [5], 2, device=device, backend=backend, enforce_eager=True)
    assert_same_text(actual, generate(model, [5], 2, **ORACLE)[0])


def test_padded_steps_write_to_no_window_block(device, backend, tmp_path):
    """Three requests pad a step to four rows, where the prompts' step had a token."""
    model = tiny_models.make("mistral", tmp_path, **SMALL | {"sliding_window": 6})
    actual, _ = generate(model, [5, 9, 3], 3, device=device, backend=backend)
    assert_same_text(actual, generate(model, [5, 9, 3], 3, **ORACLE)[0])


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_long_sparse_contexts_match_the_reference(card, family, tmp_path):
    """Both of V4's compressors emit. A short ladder keeps the compiling short."""
    layers = {"compress_ratios": [4, 128]} if family == "deepseek_v4" else {}
    model = tiny_models.make(family, tmp_path, num_hidden_layers=2, **layers)
    options = {"max_num_batched_tokens": 48, "speculative_config": NGRAM}
    actual, _ = generate(model, [250, 1, 33], 24, device=card, **options)
    assert_same_text(actual, generate(model, [250, 1, 33], 24, **ORACLE)[0])


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_families_match_the_reference(card, family, tmp_path):
    """With steps on the ladder and above it."""
    model, lengths = tiny_models.make(family, tmp_path), [700, 1, 33, 150, 18]
    actual, _ = generate(model, lengths, 24, device=card, max_num_batched_tokens=640)
    assert_same_text(actual, generate(model, lengths, 24, **ORACLE)[0])


@pytest.mark.parametrize(
    "options",
    [
        {"enforce_eager": True},
        {"device": "{0},cpu"},
        {"device": "cpu,{0},{0}", "speculative_config": {"method": "ngram"}},
        {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.5},
    ],
    ids=["eager", "card then cpu", "cpu then cards", "sized by its budget"],
)
def test_placements_match_the_reference(card, llama, options):
    devices = options.get("device", "{0}").format(card.partition(":")[0])
    actual, _ = generate(llama, [40, 9], 24, **options | {"device": devices})
    assert_same_text(actual, generate(llama, [40, 9], 24, **ORACLE)[0])


@pytest.mark.parametrize(
    "precision",
    [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "int4"}],
    ids=str,
)
def test_narrow_weights_score_a_prompt_as_the_reference_does(card, llama, precision):
    prompt, scores = tiny_models.prompt(200), []
    for options in ({"device": card}, ORACLE):
        with LLM(llama, **OPTIONS, **precision, **options) as llm:
            params = SamplingParams(max_tokens=1, prompt_logprobs=0)
            [result] = llm.generate({"prompt_token_ids": prompt}, params)
        entries = zip(prompt[1:], result.prompt_logprobs[1:])
        scores.append(torch.tensor([entry[token].logprob for token, entry in entries]))
    # Logits here have a spread of 2, and operands keep 8 bits: a few roundings of 2 / 2^8 each.
    assert (scores[0] - scores[1]).abs().mean() < 4 * 2 / 2**8


def test_the_cache_budget_leaves_room_for_the_largest_step(card, backend):
    from outrider.ops import create_backend

    ops, step_bytes = create_backend(backend, card, 1), 2**28
    idle = ops.cache_budget(0.9)
    busy = ops.cache_budget(0.9, lambda: torch.empty(step_bytes, dtype=torch.uint8, device=card))
    assert idle - busy == pytest.approx(2 * step_bytes, rel=0.1)
