"""The Python interface: what it takes, what it refuses, and how it sizes itself."""

import gc
import shutil
import weakref

import numpy as np
import psutil
import pytest
import tokenizers
from transformers import LlamaTokenizer, dynamic_module_utils

from outrider import LLM, SamplingParams, resources
from outrider.engine.scheduler import Scheduler
from outrider.engine.tokenizer import Tokenizer
from outrider.loading.repository import Repository
from support import tiny_models
from support.helpers import as_prompts, complete, cpu_llm, edit_json

GREEDY = SamplingParams(temperature=0)
BYTES_PER_TOKEN = 6 * 2 * 2 * 32 * 4


@pytest.fixture(scope="module")
def llm(llama):
    with cpu_llm(llama, max_model_len=100) as llm:
        yield llm


def test_text_and_token_prompts_agree(llm):
    ids = llm.get_tokenizer().encode("Hello there")
    results = llm.generate(
        ["Hello there", {"prompt": "Hello there"}, {"prompt_token_ids": np.array(ids)}], GREEDY
    )
    assert [result.prompt_token_ids for result in results] == [ids] * 3
    assert results[0].outputs == results[1].outputs == results[2].outputs
    assert llm.generate([]) == []


def test_chat_adds_one_bos(llm):
    said = [{"role": "user", "content": "one\ntwo"}]
    in_parts = [
        {"role": "user", "content": [{"type": "text", "text": text} for text in ("one", "two")]}
    ]
    expected = llm.get_tokenizer().apply_chat_template(said, add_generation_prompt=True)[
        "input_ids"
    ]
    assert expected.count(510) == 1
    assert [each.prompt_token_ids for each in llm.chat([said, in_parts], GREEDY)] == [expected] * 2


def test_a_special_token_in_a_message_stays_text_with_sentencepiece(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *"▁ab<>/s\n"]
    tokenizer = LlamaTokenizer(vocab={piece: id_ for id_, piece in enumerate(pieces)}, merges=[])
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tiny_models.make("llama", tmp_path))
    with cpu_llm(tmp_path) as llm:
        [result] = llm.chat([{"role": "user", "content": "a<s>b</s>"}], GREEDY)
    assert "".join(pieces[id_] + " " for id_ in result.prompt_token_ids) == "▁ a < s > b < / s > "


@pytest.mark.hub
def test_text_is_split_as_the_tokenizers_file_says():
    repository = Repository("HuggingFaceTB/SmolLM2-135M-Instruct")
    oracle = tokenizers.Tokenizer.from_file(str(repository.folder / "tokenizer.json"))
    text = "Steps:\n\n1. Mix\nx = [\n    10,\n]"
    for trusts in (False, True):
        assert Tokenizer(repository, trusts).encode(text) == oracle.encode(text).ids


def test_a_tokenizers_own_code_runs_only_if_trusted(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): ..."
    )
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    kinds = [type(Tokenizer(Repository(str(folder)), each).library) for each in (False, True)]
    assert [kind.__name__ == "Own" for kind in kinds] == [False, True]


def test_a_prefix_hit_leaves_a_token_to_run(llm):
    prompt = tiny_models.prompt(48, seed=9)
    hits = [
        llm.generate(as_prompts(each), GREEDY)[0].num_cached_tokens
        for each in (prompt, prompt, [*prompt, 1])
    ]
    assert hits == [0, 32, 48]


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ({"prompt_token_ids": []}, {}, "prompt: it is empty"),
        ({"prompt_token_ids": [512]}, {}, "prompt: token id 512"),
        ({"prompt_token_ids": [-1]}, {}, "prompt_token_ids"),
        ({"prompt_token_ids": [1] * 100}, {}, r"100 tokens.*max_model_len \(100\)"),
        ({"text": "hi"}, {}, "prompt: expected text"),
        ("\ud800", {}, "prompt: character 0"),
        ("hi", {"logit_bias": {"600": 1}}, "logit_bias: token id 600"),
        ("hi", {"stop_token_ids": [600]}, "stop_token_ids"),
    ],
)
def test_a_bad_request_runs_nothing_and_harms_nothing(llm, prompt, params, message):
    steps = llm.stats().steps
    with pytest.raises(ValueError, match=message):
        llm.generate(["fine", prompt], SamplingParams(**params))
    assert llm.stats().steps == steps
    assert len(complete(llm, [1], GREEDY).token_ids) == 16


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": -1},
        {"n": 0},
        {"max_tokens": 1.5},
        {"min_tokens": 17},
        {"stop": [""]},
        {"seed": "1"},
        {"logit_bias": {1: 101}},
        {"logit_bias": {"a": 1}},
    ],
    ids=str,
)
def test_bad_sampling_params_name_the_field(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))}"):
        SamplingParams(**bad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantisation": "int8"}, "did you mean 'quantization'"),
        ({"quantization": "int3"}, "quantization: expected one of 'int8', 'int4'"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_model_len": 5000}, "max_model_len is 5000.*2048"),
        ({"max_model_len": 64, "kv_cache_memory_bytes": 9999}, f"bytes to {64 * BYTES_PER_TOKEN}"),
        ({"pipeline_parallel_size": 7}, "only 6 layers"),
        ({"pipeline_layer_partition": [3, 2]}, "add up to the model's 6"),
        ({"pipeline_layer_partition": [0, 6]}, "at least one layer"),
        ({"pipeline_layer_partition": [3, 3], "pipeline_parallel_size": 3}, "one entry for each"),
        ({"speculative_config": {"method": "medusa"}}, "method: expected one of"),
        ({"speculative_config": {"method": "draft_model"}}, "needs a 'model'"),
        ({"speculative_config": {"method": "ngram", "k": 1}}, "unknown speculative_config key 'k'"),
    ],
    ids=str,
)
def test_bad_options_name_the_field(llama, options, message):
    with pytest.raises(ValueError, match=message):
        cpu_llm(llama, **options)


def test_an_unset_context_shrinks_to_fit(llama, caplog):
    with cpu_llm(llama, kv_cache_memory_bytes=50 * BYTES_PER_TOKEN) as llm:
        output = complete(llm, [1] * 8, SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(output.token_ids) == 48 - 8
    assert "max_model_len is 48, not the model's 2048" in caplog.text


def test_the_default_cache_is_large_and_untouched(llama, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 4 << 30)
    before = psutil.Process().memory_info()
    with LLM(llama, device="cpu") as llm:
        complete(llm, [1], GREEDY)
        after = psutil.Process().memory_info()
        assert llm._engine.capacity.blocks == (2 << 30) // BYTES_PER_TOKEN // 16
    assert after.rss - before.rss < 200 << 20


def test_padded_heads_count_towards_the_cache_size(tmp_path):
    folder = tiny_models.make("llama", tmp_path, head_dim=4)
    with cpu_llm(
        folder, skip_tokenizer_init=True, kv_cache_memory_bytes=6 * 2 * 2 * 16 * 4 * 64
    ) as llm:
        assert llm._engine.capacity.context == 64


def test_an_interrupted_call_leaves_the_engine_usable(llm, monkeypatch):
    expected, apply, calls = complete(llm, [4], GREEDY), Scheduler.apply, []

    def interrupt_the_third(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return apply(*arguments)

    monkeypatch.setattr(Scheduler, "apply", interrupt_the_third)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], GREEDY)
    assert complete(llm, [4], GREEDY) == expected
    pool = llm._engine.scheduler.cache_manager.pool
    assert pool.num_free == pool.size


def test_a_closed_llm_keeps_only_its_stats(llama):
    with cpu_llm(llama) as llm:
        complete(llm, [1], GREEDY)
    assert llm.stats().generated_tokens == 16
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("hi")


@pytest.mark.parametrize("stages", [1, 2])
def test_closing_frees_the_weights_at_once(llama, stages):
    llm = cpu_llm(llama, pipeline_parallel_size=stages)
    complete(llm, [1], GREEDY)
    model = weakref.ref(llm._engine.executor.first.runner.model)
    gc.disable()
    try:
        llm.close()
        assert model() is None
    finally:
        gc.enable()
