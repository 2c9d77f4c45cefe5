"""Promise 1 for experts, latent attention and V4's rings; and their drafters."""

import functools

import pytest
import torch
from torch.nn.functional import rms_norm
from torch.testing import assert_close
from transformers.modeling_layers import MtpModel

from outrider.engine import capacity
from support import tiny_deepseek, tiny_models
from support.helpers import NGRAM, as_prompts, complete, draft_model, eagle3, edit_json
from support.same_text import LONG, MTP, PARAMS, PROMPTS, check, first_chain, open_llm, plain
from support.tiny_heads import Head, draw


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def folder(family):
        made = tiny_models.make(family, tmp_path_factory.mktemp(family))
        if family in ("deepseek_v3", "deepseek_v32", "deepseek_v4"):
            tiny_deepseek.add_mtp(made, family)
        return made

    return folder


@pytest.mark.parametrize("family", tiny_models.SPARSE_FAMILIES)
def test_chunks_hits_threads_and_drafts_change_nothing(models, family):
    folder = models(family)
    stats = check(folder, max_num_batched_tokens=37, num_threads=3, speculative_config=NGRAM)
    assert stats.cached_tokens > 600 and 0 < stats.accepted_tokens < stats.draft_tokens
    check(folder, quantization="int4", dtype="bfloat16", enforce_eager=True, block_size=24)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_preemption_and_running_ahead(models, family, monkeypatch):
    monkeypatch.setattr(capacity, "SNAPSHOT_INTERVALS", (64,))
    monkeypatch.setattr(capacity, "MAX_KV_SLOTS", 384)  # few blocks, with rings for everyone
    stats = check(models(family), pipeline_parallel_size=2, speculative_config=NGRAM, block_size=4)
    assert stats.preemptions > 0 and 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_an_int8_cache_keeps_its_own_text(models, family):
    options = {"max_num_batched_tokens": 37, "num_threads": 2, "speculative_config": MTP}
    stats = check(folder := models(family), kv_cache_dtype="int8", **options)
    assert stats.cached_tokens > 600 and 0 < stats.accepted_tokens < stats.draft_tokens
    assert plain(folder, kv_cache_dtype="int8") != plain(folder)


def test_v4_learns_to_resume_where_prompts_part(models):
    prompts = [LONG[:130] + [number] * 140 for number in range(3)]
    with open_llm(models("deepseek_v4")) as llm:
        results = [llm.generate(as_prompts(each), PARAMS[0])[0] for each in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 0, 128]
    with open_llm(models("deepseek_v4")) as llm:
        assert complete(llm, prompts[2], PARAMS[0]) == results[2].outputs[0]


def test_v4_drafts_for_itself(models):
    stats = check(folder := models("deepseek_v4"), speculative_config=draft_model(folder))
    assert stats.accepted_tokens == stats.draft_tokens > 200


def test_a_reused_selection_crosses_a_cut(models, tmp_path):
    check(models("glm_moe_dsa"), pipeline_layer_partition=[2, 1, 3])
    reusing = tiny_models.make(
        "deepseek_v4", tmp_path, use_index_cache=True, index_topk_pattern="FSF"
    )
    check(reusing, pipeline_layer_partition=[2, 4])
    assert plain(reusing) != plain(models("deepseek_v4"))


@pytest.mark.parametrize(
    ("family", "variants"),
    [
        ("deepseek_v3", [{"pipeline_layer_partition": [cut, 6 - cut]} for cut in range(1, 6)]),
        ("deepseek_v32", [{"max_num_batched_tokens": 50}]),
        ("deepseek_v4", [{"max_num_batched_tokens": 50}, {"pipeline_layer_partition": [1, 2, 3]}]),
    ],
)
def test_mtp_accepts_the_same_drafts_however_it_runs(models, family, variants):
    alone = check(
        models(family), speculative_config=MTP, max_num_seqs=1, enable_prefix_caching=False
    )
    assert min(alone.accepted_tokens_by_position) > 0 and alone.accepted_tokens < alone.draft_tokens
    for options in variants:
        stats = check(models(family), speculative_config=MTP, **options)
        assert stats.accepted_tokens_by_position == alone.accepted_tokens_by_position
        assert stats.cached_tokens > 0


@torch.no_grad()
def test_v3_draft_logits_match_transformers(models, draft_logits):
    tokens, drafts, ours = first_chain(models("deepseek_v3"), MTP, draft_logits, LONG[:40])
    target = tiny_models.load(models("deepseek_v3"))
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.6\..*"]
    mtp = MtpModel.from_pretrained(target, device_map={"": "cpu"})
    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[-1]
    for step in range(3):
        following = torch.tensor([tokens[1:] + drafts[:step]])
        outputs = mtp.forward_layer(
            0, states, torch.arange(following.shape[1])[None], None, input_ids=following
        )
        assert_close(ours[step], mtp.shared_head(outputs)[0, -1], atol=1e-4, rtol=0)
        states = torch.cat([states, outputs[:, -1:]], dim=1)


@torch.no_grad()
def test_v4_draft_logits_match_a_layer_of_transformers(tmp_path, draft_logits):
    target = tiny_models.load(tiny_models.make("deepseek_v4", tmp_path))
    around = tiny_deepseek.add_mtp(tmp_path, "deepseek_v4")
    tokens, drafts, ours = first_chain(
        tmp_path, MTP, draft_logits, tiny_models.clear_prompt(target, 40)
    )
    layer, outputs = tiny_deepseek.draft_layer_model("deepseek_v4"), []
    layer.lm_head = target.lm_head
    for model in (target, layer):
        model.model.layers[-1].register_forward_hook(lambda *call: outputs.append(call[2]))
    tiny_models.score(target, tokens[:-1])
    states = outputs.pop()
    for step in range(3):
        following = tokens[1:] + drafts[:step]
        embedded = rms_norm(
            target.model.embed_tokens.weight[following], (64,), around["enorm"], 1e-6
        )
        streams = rms_norm(states, (64,), around["hnorm"], 1e-6) @ around["h_proj"].T
        streams = streams + (embedded @ around["e_proj"].T)[:, None]
        with layer.model.layers[0].register_forward_pre_hook(
            lambda _, given, streams=streams: (streams, *given[1:])
        ):
            assert_close(
                ours[step].log_softmax(-1),
                tiny_models.score(layer, following)[-1],
                atol=1e-4,
                rtol=0,
            )
        states = torch.cat([states, outputs.pop()[:, -1:]], dim=1)


def test_mtp_needs_a_draft_layer(models, llama):
    with pytest.raises(ValueError, match="llama models have no MTP layer"):
        open_llm(llama, speculative_config=MTP)
    with pytest.raises(ValueError, match=r"no MTP layer \(model\.layers\.6\."):
        open_llm(models("deepseek_v2"), speculative_config=MTP)


def latent_head(folder):
    """An EAGLE-3 head with MLA. Returns the attention of transformers that has its weights."""
    Head([2, 3, 3]).save(folder, "nvidia")
    model = tiny_models.build("deepseek_v3", num_hidden_layers=1, rms_norm_eps=1e-5)
    attention = model.model.layers[0].self_attn
    for name in ("q_a_proj", "kv_a_proj_with_mqa"):
        projection = getattr(attention, name)
        projection.weight.data = draw(name, (projection.out_features, 128))
    tensors = {k: v for k, v in tiny_deepseek.read(folder).items() if "self_attn" not in k}
    tiny_deepseek.write(folder, tensors | attention.state_dict(prefix="layers.0.self_attn."))
    edit_json(
        folder / "config.json",
        ["head_dim", "rope_theta"],
        **tiny_models.MLA | {"model_type": "deepseek_v3"},
    )
    return model.model


def test_an_eagle3_head_with_latent_attention(models, tmp_path, draft_logits, monkeypatch):
    oracle, head, folder = latent_head(tmp_path), Head(aux_layers=[2, 3, 3]), models("deepseek_v3")

    def attend(both):
        turns = oracle.rotary_emb(both, torch.arange(len(both))[None])
        mask = torch.full((len(both), len(both)), -torch.inf).triu(1)[None, None]
        return oracle.layers[0].self_attn(
            both[None], position_embeddings=turns, attention_mask=mask
        )[0][0]

    monkeypatch.setattr(head, "attend", attend)
    tokens, _, ours = first_chain(folder, eagle3(tmp_path), draft_logits, LONG[:40])
    assert_close(ours, head.chain(tiny_models.load(folder), tokens, 3), atol=1e-4, rtol=0)


def test_eagle3_on_v4_across_a_cut(models, tmp_path):
    config = eagle3(Head().save(tmp_path))
    whole, cut = (
        check(models("deepseek_v4"), speculative_config=config, pipeline_parallel_size=n)
        for n in (1, 2)
    )
    assert whole.accepted_tokens == cut.accepted_tokens > 0


@pytest.mark.parametrize(("family", "stages"), [("qwen2", 2), ("deepseek_v4", 1)])
def test_a_prompt_of_embeddings(models, family, stages):
    folder = models(family)
    table = tiny_models.load(folder).get_input_embeddings().weight
    prompts = [{"prompt_embeds": table[tokens]} for tokens in PROMPTS]
    with open_llm(folder, max_num_batched_tokens=100, pipeline_parallel_size=stages) as llm:
        assert [each.outputs for each in llm.generate(prompts, PARAMS)] == plain(folder)
        again, nudged = llm.generate([prompts[0], {"prompt_embeds": table[LONG] * 1.01}], PARAMS[0])
        assert again.num_cached_tokens > 0 == nudged.num_cached_tokens
        assert again.outputs == plain(folder)[0] != nudged.outputs
        with pytest.raises(ValueError, match=r"prompt_embeds: .*\[tokens, 64\]"):
            llm.generate({"prompt_embeds": torch.zeros(3, 65)})
