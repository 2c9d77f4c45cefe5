"""Drafts from earlier replies and from predictions, and what `auto` chooses."""

import pytest

from outrider import SamplingParams
from outrider.cli.flags import BY_DEFAULT
from outrider.config.options import EngineOptions
from outrider.core.request import Request
from outrider.engine.sizing import size_up
from outrider.speculation import suffix
from support import tiny_deepseek, tiny_models
from support.helpers import complete, cpu_llm

PROMPT = tiny_models.prompt(60)
PARAMS = SamplingParams(temperature=5, seed=1, max_tokens=80, ignore_eos=True)  # never repeats
FIXED = {"adaptive": False}


def accepted(llm, params=PARAMS, **prompt):
    before = llm.stats().accepted_tokens
    [result] = llm.generate({"prompt_token_ids": PROMPT} | prompt, params)
    return result.outputs[0].token_ids, llm.stats().accepted_tokens - before


def test_a_reply_is_drafted_from_an_earlier_one_under_the_same_salt(llama):
    with cpu_llm(llama, speculative_config={"method": "suffix"} | FIXED) as llm:
        runs = [accepted(llm, cache_salt=salt) for salt in ("a", "b", None, "a")]
    assert all(tokens == runs[0][0] for tokens, _ in runs)
    assert [count > 60 for _, count in runs] == [False, False, False, True]
    assert runs[0][1] == runs[1][1] == runs[2][1]


def test_the_oldest_replies_are_forgotten(monkeypatch):
    monkeypatch.setattr(suffix, "MOST_TOKENS", 400)
    replies, requests = suffix.Replies(), []
    for first in range(0, 2000, 100):
        requests.append(Request(list(range(first, first + 100)), PARAMS, 0, (), 999))
        requests[-1].prompt_length = 10
        replies.add(requests[-1])
        del requests[-1].tokens[50:]
    found = [replies.find(each) is not None for each in requests]
    assert found == sorted(found) and 2 <= sum(found) <= 6


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x[:30] + x[36:],
        lambda x: x[:30] + " 1 2 3 " + x[30:],
        lambda x: "99 " + x[3:],
    ],
    ids=["right", "short", "long", "wrong at first"],
)
def test_a_prediction_is_followed_and_rejoined(llama, change):
    with cpu_llm(llama, speculative_config={"method": "ngram"} | FIXED) as llm:
        tokenizer = llm.get_tokenizer()
        # Tokens that stay apart when their text is encoded again
        marks = {tokenizer.encode(x, add_special_tokens=False)[0]: 90 for x in "~^|`@QZXJVK"}
        params = PARAMS.replace(logit_bias=marks)
        plain, unaided = accepted(llm, params)
        tokens, count = accepted(llm, params.replace(prediction=change(tokenizer.decode(plain))))
    assert tokens == plain and unaided < 20 and count > 55


@pytest.mark.parametrize("has_head", [False, True])
def test_auto_takes_the_checkpoints_own_head(tmp_path, has_head):
    folder = tiny_models.make("deepseek_v3", tmp_path)
    if has_head:
        tiny_deepseek.add_mtp(folder, "deepseek_v3")
    with cpu_llm(folder, skip_tokenizer_init=True) as llm:
        expected = complete(llm, PROMPT, PARAMS)
    with cpu_llm(folder, skip_tokenizer_init=True, speculative_config={"method": "auto"}) as llm:
        assert complete(llm, PROMPT, PARAMS) == expected
        assert llm._engine.plan.drafter.on_last_stage == has_head


def test_a_store_written_without_auto_still_hits(tmp_path):
    tiny_deepseek.add_mtp(
        folder := tiny_models.make("deepseek_v3", tmp_path / "model"), "deepseek_v3"
    )
    store = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path / "store")}}
    options = {"skip_tokenizer_init": True, "kv_transfer_config": store}
    for config, cached in ((None, 0), ({"method": "auto"}, 48)):
        with cpu_llm(folder, speculative_config=config, **options) as llm:
            assert llm.generate({"prompt_token_ids": PROMPT}, PARAMS)[0].num_cached_tokens == cached


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_default_drafter_gives_way_to_the_context(tmp_path, backend):
    tiny_deepseek.add_mtp(tiny_models.make("deepseek_v4", tmp_path), "deepseek_v4")
    methods = []
    for size in (1 << 19, 1 << 20, 1 << 21, 1 << 26):
        options = EngineOptions(model=str(tmp_path), backend=backend, kv_cache_memory_bytes=size)
        plain, default = (
            size_up(options.replace(speculative_config=x)) for x in (None, BY_DEFAULT)
        )
        assert default.fit.max_model_len >= 0.9 * plain.fit.max_model_len
        methods.append(default.drafter)
    assert (methods[-1], None in methods) == ("mtp" if backend == "cpu" else None, True)
