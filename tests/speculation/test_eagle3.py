"""EAGLE-3. A wrong head changes no text, so these compare draft logits and accepted counts."""

import functools
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outrider import SamplingParams
from support import same_text, tiny_models
from support.helpers import as_prompts, complete, cpu_llm, eagle3, edit_json
from support.tiny_blocks import gguf_name, write_gguf
from support.tiny_heads import LAYER, Head, load_with_speculators, speculators_chain
from to_gguf import interleave_rope_rows

PROMPT = tiny_models.prompt(90)


def assert_drafts_like(head, target, folder, draft_logits, **options):
    with cpu_llm(
        target, speculative_config=eagle3(folder), skip_tokenizer_init=True, **options
    ) as llm:
        tokens = complete(llm, PROMPT, SamplingParams(temperature=0, max_tokens=12)).token_ids
        assert llm.stats().accepted_tokens == 0  # so that each step gains exactly one token
    oracle = tiny_models.load(target)
    expected = torch.cat([head.chain(oracle, PROMPT + tokens[:count], 3) for count in (1, 2, 3)])
    assert_close(torch.stack(draft_logits[:9]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "head",
    [
        Head(),
        Head(switches={"norm_before_residual": True, "norm_before_fc": True}),
        Head(switches={"norm_output": True, "fc_norm": True}, own=("lm_head", "embed_tokens")),
        Head(aux_layers=[0, 3, 3], kept_ids=None, own=()),
    ],
)
def test_draft_logits_over_three_steps(llama, tmp_path, draft_logits, head, backend):
    assert_drafts_like(
        head, llama, head.save(tmp_path), draft_logits, backend=backend, max_num_batched_tokens=32
    )


@pytest.mark.parametrize(
    ("layout", "aux_layers", "family"),
    [
        ("eagle", [2, 4, 5], "qwen2"),
        ("specforge", [2, 3, 7], "qwen3"),
        ("nvidia", [2, 3, 7], "mistral"),
    ],
)
def test_published_layouts(tmp_path, draft_logits, caplog, layout, aux_layers, family):
    target, head = (
        tiny_models.make(family, tmp_path / "target", num_hidden_layers=8),
        Head(aux_layers),
    )
    with caplog.at_level(logging.INFO, "outrider"):
        assert_drafts_like(head, target, head.save(tmp_path / "head", layout), draft_logits)
    assert f"inputs of layers {str(aux_layers)[1:-1]}" in caplog.text


@pytest.mark.parametrize(
    "switch", [None, "norm_before_residual", "norm_output", "norm_before_fc", "fc_norm"]
)
def test_draft_logits_match_the_speculators_library(llama, tmp_path, draft_logits, switch):
    head, target = Head(switches={switch: True} if switch else {}), tiny_models.load(llama)
    oracle = load_with_speculators(head.save(tmp_path), target)
    with cpu_llm(llama, speculative_config=eagle3(tmp_path)) as llm:
        first = complete(llm, PROMPT, SamplingParams(temperature=0)).token_ids[0]
    ours = torch.stack(draft_logits[:3])
    drafts = head.ids[ours.argmax(-1)].tolist()
    assert_close(
        ours, speculators_chain(oracle, target, [*PROMPT, first], drafts), atol=1e-4, rtol=0
    )


def test_a_gguf_head(llama, tmp_path, draft_logits):
    head, tensors = Head(switches={"norm_before_residual": True, "norm_before_fc": True}), {}
    own = {"fc": "fc", "input_norm": "enc.output_norm", "layers.0.hidden_norm": "blk.0.attn_norm_2"}
    for name, weight in head.weights.items():
        if name.endswith(("q_proj", "k_proj")):
            weight = interleave_rope_rows(weight, len(weight) // LAYER["head_dim"])
        tensors[f"{own[name]}.weight" if name in own else gguf_name(f"{name}.weight")] = weight
    settings = {"target_layers": head.aux_layers} | head.switches
    path = write_gguf(
        tmp_path / "head.gguf", "eagle3", LAYER, settings, tensors | {"d2t": head.ids}
    )
    assert_drafts_like(head, llama, path, draft_logits)


def test_a_head_with_a_sliding_window(llama, tmp_path, draft_logits):
    """Only its first draft: in training, the window does not move on with the later ones."""
    layer = LAYER | {"layer_types": ["sliding_attention"], "sliding_window": 20}
    head, target = Head(), tiny_models.load(llama)
    edit_json(head.save(tmp_path) / "config.json", transformer_layer_config=layer)
    with cpu_llm(llama, speculative_config=eagle3(tmp_path)) as llm:
        first = complete(llm, PROMPT, SamplingParams(temperature=0)).token_ids[0]
    [expected] = speculators_chain(
        load_with_speculators(tmp_path, target), target, [*PROMPT, first], [1]
    )
    assert_close(draft_logits[0], expected, atol=1e-4, rtol=0)
    assert not torch.allclose(expected, head.chain(target, [*PROMPT, first], 1)[0], atol=0.01)


# A random head agrees with its target only through the noise that they share.
PROMPTS = [PROMPT, [*PROMPT[:48], 5, 6], PROMPT[:49], [9]]
NOISY = [
    SamplingParams(
        temperature=2.5,
        seed=seed,
        max_tokens=60,
        ignore_eos=True,
        logprobs=0,
        logit_bias=dict.fromkeys(range(1, 40, 2), 25),
    )
    for seed in range(len(PROMPTS))
]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return Head().save(tmp_path_factory.mktemp("head"))


@functools.cache
def plain(llama):
    with cpu_llm(llama) as llm:
        return [each.outputs for each in llm.generate(as_prompts(*PROMPTS), NOISY)]


def run(llama, config, **options):
    with cpu_llm(llama, speculative_config=config, **options) as llm:
        assert [each.outputs for each in llm.generate(as_prompts(*PROMPTS), NOISY)] == plain(llama)
        return llm.stats()


@pytest.fixture(scope="module")
def accepted_alone(llama, head):
    stats = run(llama, eagle3(head), max_num_seqs=1, enable_prefix_caching=False)
    assert min(stats.accepted_tokens_by_position) > 0 and stats.accepted_tokens < stats.draft_tokens
    return stats.accepted_tokens_by_position


@pytest.mark.parametrize(
    "partition", [[6], *([cut, 6 - cut] for cut in range(1, 6)), [1, 2, 3], [2, 1, 2, 1]], ids=str
)
def test_every_cut_accepts_the_same_drafts(llama, head, accepted_alone, partition):
    stats = run(llama, eagle3(head), pipeline_layer_partition=partition)
    assert stats.accepted_tokens_by_position == accepted_alone


@pytest.mark.parametrize(
    "options", [{"max_num_batched_tokens": 17}, {"enforce_eager": True}, {"block_size": 3}], ids=str
)
def test_chunks_and_hits_accept_the_same_drafts(llama, head, accepted_alone, options):
    stats = run(llama, eagle3(head), **options)
    assert stats.accepted_tokens_by_position == accepted_alone and stats.cached_tokens > 0


def test_a_block_is_shared_only_with_the_token_after_it(llama, head):
    with cpu_llm(llama, speculative_config=eagle3(head)) as llm:
        results = llm.generate(as_prompts(*PROMPTS), SamplingParams(max_tokens=1))
    assert [result.num_cached_tokens for result in results] == [0, 32, 48, 0]


def test_the_last_boundary_can_be_tapped_by_override(llama, head, accepted_alone):
    config = eagle3(head, eagle_aux_hidden_state_layer_ids=[0, 4, 6])
    whole, cut = (run(llama, config, pipeline_parallel_size=stages) for stages in (1, 2))
    assert whole.accepted_tokens_by_position == cut.accepted_tokens_by_position != accepted_alone


def test_preemption_and_the_context_limit(llama, head):
    room = {"kv_cache_memory_bytes": 160 * (6 * 512 + 256), "max_model_len": 150}
    stats = run(llama, eagle3(head, run_ahead=True), pipeline_parallel_size=2, **room)
    assert stats.preemptions > 0 and stats.accepted_tokens > 0


def test_adaptive_and_quantised(llama, head):
    run(llama, eagle3(head, adaptive=True, run_ahead=True), pipeline_parallel_size=2)
    assert run(llama, eagle3(head, quantization="int4")).accepted_tokens > 0


def test_drafts_follow_a_grammar(llama, head):
    same_text.check_under_a_grammar(llama, eagle3(head), PROMPT)


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_collapse_is_reported_once(llama, head, caplog, adaptive):
    run(llama, eagle3(head))
    assert "collapsed" not in caplog.text
    with cpu_llm(llama, speculative_config=eagle3(head, adaptive=adaptive)) as llm:
        complete(llm, PROMPT, SamplingParams(temperature=0, max_tokens=150, ignore_eos=True))
    assert caplog.text.count("acceptance has collapsed") == 1


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"hidden_size": 96}, "hidden size of 64, and the model's is 96"),
        ({"vocab_size": 600}, "vocabulary of 512, and the model's is 600"),
        ({"num_hidden_layers": 4}, r"reads layers \[1, 3, 5\], and the model has 4"),
    ],
)
def test_a_head_for_another_model_is_refused(tmp_path, head, target, message):
    with pytest.raises(ValueError, match=message):
        cpu_llm(
            tiny_models.make("llama", tmp_path, **target),
            skip_tokenizer_init=True,
            speculative_config=eagle3(head),
        )


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"layers.0.hidden_norm.weight": None}, "EAGLE-1"),
        ({}, {"mask_hidden": torch.ones(1)}, "P-EAGLE"),
        ({}, {"norm.weight": None}, r"missing tensors: norm\.weight"),
        ({}, {"d2t": torch.full((256,), 300)}, "ids outside"),
        ({"speculators_model_type": "medusa"}, {}, "'medusa'"),
        (
            {"eagle_aux_hidden_state_layer_ids": [1, 2]},
            {},
            "takes 3 hidden states, and 2 are named",
        ),
        ({"outrider_format": 99}, {}, "newer Outrider"),
    ],
)
def test_other_kinds_of_head_are_refused(llama, tmp_path, config, tensors, message):
    path = Head().save(tmp_path) / "model.safetensors"
    edit_json(tmp_path / "config.json", **config)
    save_file(
        {
            name: each.clone()
            for name, each in (load_file(path) | tensors).items()
            if each is not None
        },
        path,
    )
    with pytest.raises(ValueError, match=message):
        cpu_llm(llama, speculative_config=eagle3(tmp_path))
