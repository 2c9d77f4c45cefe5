"""DFlash, DFlash2 and DSpark. A wrong head changes no text, so these compare draft logits."""

import pytest
import torch
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.config.options import EngineOptions
from outrider.packer.pack import pack_model
from outrider.speculation.block import BlockDrafter
from support import same_text, tiny_models
from support.helpers import complete, cpu_llm, edit_json
from support.tiny_blocks import (
    BLOCK,
    DFLASH2,
    RANK,
    SLIDING,
    OwnDSpark,
    Speculators,
    ZLab,
    dflash_gguf,
)

PROMPT = tiny_models.prompt(150)
FIXED = {"adaptive": False, "run_ahead": False}


def drafter(folder, **settings):
    return {"method": "dflash", "model": str(folder)} | FIXED | settings


@pytest.fixture
def blocks(monkeypatch):
    """For each block of one request: its anchor's position, its result, and its final logits."""
    seen, guess = [], BlockDrafter._guess

    def record(self, own, logits, states, depth):
        if depth == 0:
            seen.append((own[0].span.start, own[0].result, []))
        sample = self._ops.sample
        with monkeypatch.context() as patch:
            patch.setattr(
                self._ops,
                "sample",
                lambda x, draws: seen[-1][2].append(x[0].cpu().clone()) or sample(x, draws),
            )
            guess(self, own, logits, states, depth)

    monkeypatch.setattr(BlockDrafter, "_guess", record)
    return seen


def assert_drafts_like(head, target, config, blocks, **options):
    options = {"skip_tokenizer_init": True, "max_num_batched_tokens": 64} | options
    with cpu_llm(target, speculative_config=config, **options) as llm:
        text = (
            PROMPT + complete(llm, PROMPT, SamplingParams(temperature=0, max_tokens=14)).token_ids
        )
    oracle = tiny_models.load(target)
    assert len(blocks) >= 3
    for anchor, result, logits in blocks[:3]:
        expected = head.logits(oracle, text[: anchor + 1], result.drafts)
        assert_close(torch.stack(logits), expected, atol=2e-4, rtol=0)
        assert result.confidences == pytest.approx(
            getattr(head, "confidences", result.confidences), abs=1e-4
        )


HEADS = {
    "dflash": lambda: ZLab(),
    "scaled": lambda: ZLab(
        input_embedding_scale=3, output_multiplier=0.5, final_logit_softcapping=2
    ),
    "causal window": lambda: ZLab(SLIDING),
    "open window": lambda: ZLab(SLIDING | {"is_causal": False}),
    "dflash2": lambda: ZLab(SLIDING, **DFLASH2),
    "speculators dflash": lambda: Speculators("dflash", SLIDING, draft_vocab_size=256),
    "speculators dflash2": lambda: Speculators("dflash2", SLIDING, **DFLASH2),
    "dspark": lambda: Speculators("dspark", markov_rank=RANK, draft_vocab_size=256),
    "dspark after the anchor": lambda: Speculators(
        "dspark", markov_rank=RANK, sample_from_anchor=False
    ),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", HEADS)
def test_draft_logits_match_the_heads_own_library(llama, tmp_path, blocks, name, backend):
    head = HEADS[name]()
    assert_drafts_like(head, llama, drafter(head.save(tmp_path)), blocks, backend=backend)


def test_deepspecs_layout_needs_no_method(llama, tmp_path, blocks):
    head = Speculators("dspark", markov_rank=RANK)
    assert_drafts_like(head, llama, {"model": str(head.save_flat(tmp_path))} | FIXED, blocks)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("scaled", {"embedding_scale": 3.0, "logit_scale": 0.5, "final_logit_softcapping": 2.0}),
        (
            "dflash2",
            DFLASH2
            | {"attention.sliding_window": 20, "attention.sliding_window_pattern": [True, False]},
        ),
        ("dspark", {"has_confidence_head": True}),
    ],
)
def test_gguf_heads(llama, tmp_path, blocks, caplog, name, settings):
    head = HEADS[name]()
    path = dflash_gguf(tmp_path / "head.gguf", head, **settings)
    assert_drafts_like(head, llama, {"model": str(path)} | FIXED, blocks)
    assert "ignored" not in caplog.text


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    folder = tiny_models.make("deepseek_v4", tmp_path_factory.mktemp("v4"))
    return folder, OwnDSpark(folder)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_deepseeks_own_head(v4, blocks, backend):
    assert_drafts_like(v4[1], v4[0], {"method": "auto"} | FIXED, blocks, backend=backend)


def test_a_packed_model_keeps_its_head(v4, tmp_path):
    pack_model(EngineOptions(model=str(v4[0]), skip_tokenizer_init=True), tmp_path / "packed")
    stats = [
        same_text.check(x, speculative_config={"method": "dspark"} | FIXED)
        for x in (v4[0], tmp_path / "packed")
    ]
    assert stats[0].accepted_tokens == stats[1].accepted_tokens > 0


def test_deepseeks_head_across_cuts_and_ahead(v4):
    config = {"method": "dspark", "adaptive": False}
    assert same_text.check(
        v4[0], speculative_config=config, pipeline_parallel_size=3
    ).accepted_tokens


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return HEADS["dflash2"]().save(tmp_path_factory.mktemp("head"))


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline_layer_partition": [1, 2, 3]},
        {"pipeline_layer_partition": [4, 2]},
        {"max_num_batched_tokens": 32, "block_size": 3, "enforce_eager": True},
    ],
    ids=str,
)
def test_cuts_chunks_and_hits_accept_the_same_drafts(llama, head, options):
    alone = same_text.check(
        llama, speculative_config=drafter(head), max_num_seqs=1, enable_prefix_caching=False
    )
    stats = same_text.check(llama, speculative_config=drafter(head), max_num_seqs=1, **options)
    assert stats.accepted_tokens_by_position == alone.accepted_tokens_by_position
    assert (
        alone.accepted_tokens_by_position[BLOCK - 2]
        > 0
        == alone.draft_tokens_by_position[BLOCK - 1]
    )


@pytest.mark.parametrize("family", ["qwen3_next", "gemma3_text", "mixtral"])
def test_on_other_targets(tmp_path, head, family):
    target, config = tiny_models.make(family, tmp_path), {"method": "dflash", "model": str(head)}
    assert same_text.check(target, speculative_config=config, pipeline_parallel_size=2).draft_tokens
    assert same_text.check(target, speculative_config=drafter(head)).accepted_tokens


@pytest.mark.parametrize(
    "options", [{"max_num_batched_tokens": 3}, {"max_model_len": 337}], ids=str
)
def test_where_blocks_hardly_fit(llama, head, options):
    assert same_text.check(llama, speculative_config=drafter(head), **options).accepted_tokens


def test_drafts_follow_a_grammar(llama, head):
    same_text.check_under_a_grammar(llama, drafter(head), PROMPT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"markov_head_type": "rnn"}, "only 'vanilla'"),
        ({"hidden_size": 96}, "hidden size of 96, and the model's is 64"),
        (
            {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 1]}},
            "takes 3 hidden states",
        ),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 1, 6]}}, "the model has 6"),
        ({"dflash_config": {"mask_token_id": 999, "target_layer_ids": [0, 1, 2]}}, "mask token"),
        ({"dflash_config": {"target_layer_ids": [0, 1, 2]}}, "mask_token_id"),
        ({"num_hidden_layers": 1}, r"unused: layers\.1"),
    ],
)
def test_refusals(llama, tmp_path, changes, message):
    edit_json(ZLab().save(tmp_path) / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        cpu_llm(llama, speculative_config=drafter(tmp_path))


def test_a_model_with_no_head_of_its_own(llama):
    with pytest.raises(ValueError, match="no DSpark head"):
        cpu_llm(llama, speculative_config={"method": "dspark"})
