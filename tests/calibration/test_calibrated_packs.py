"""`outrider pack --calibrate`, and the models that it writes."""

import json
import shutil
from random import Random
from statistics import fmean

import pytest

from outrider import SamplingParams
from outrider.calibration import ALLOWANCE
from support import tiny_gguf, tiny_models
from support.helpers import as_prompts, cpu_llm, plan
from support.packing import open_model, pack, said_by

INT4 = ("--quantization", "int4")
CALIBRATE = (*INT4, "--calibrate")
# Two tensor ranks cut the attention's output matrix in the middle of a group of 64. The router
# fills a panel, so that files have no padding.
SIZES = {"num_hidden_layers": 2, "head_dim": 16, "num_local_experts": 16}


def words(seed):
    """Few, so that activations have something in common, as they do in real text."""
    return Random(seed).choices(range(24), k=64)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def distance(model, source, **options):
    """The mean squared gap in the logprobs of prompts that calibration has not seen."""

    def logprobs(llm):
        prompts = as_prompts(*map(words, range(100, 104)))
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
        rows = (pair for x in results for pair in zip(x.prompt_token_ids, x.prompt_logprobs))
        return [row[token].logprob for token, row in rows if row]

    with open_model(model, **options) as rounded, open_model(source) as exact:
        return fmean((a - b) ** 2 for a, b in zip(logprobs(rounded), logprobs(exact)))


def planned_bytes(model, *flags):
    return json.loads(plan(model, "--json", *flags))["stages"][0]["weight_bytes"]


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    return write_lines(path, as_prompts(*map(words, range(8))))


@pytest.fixture(scope="module", params=["llama", "granitemoe", "granitemoe-Q8_0"])
def models(request, tmp_path_factory, prompts):
    """A source, and its calibrated pack."""
    folder, (family, _, kind) = tmp_path_factory.mktemp("models"), request.param.partition("-")
    source = tiny_models.add_tokenizer(tiny_models.make(family, folder / "source", **SIZES))
    if kind:
        source = tiny_gguf.convert(source, folder / "model.gguf", lambda name: kind)
    return source, pack(source, folder / "packed", *CALIBRATE, "--prompts", prompts)


@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2}], ids=str)
def test_it_is_closer_to_its_source_than_plain_int4(models, options):
    source, packed = models
    assert distance(packed, source, **options) < 0.7 * distance(source, source, quantization="int4")


def test_a_pipeline_says_the_same(models):
    _, packed = models
    assert said_by(packed, pipeline_parallel_size=2) == said_by(packed)


def test_the_plan_has_its_true_size_which_is_within_the_allowance(models):
    source, packed = models
    stored = sum(path.stat().st_size for path in packed.glob("*.bin"))
    assert planned_bytes(packed) == stored <= ALLOWANCE * planned_bytes(source, *INT4)


def test_the_model_can_write_its_own_text(llama, tmp_path):
    with cpu_llm(pack(llama, tmp_path / "packed", *CALIBRATE)) as llm:
        [reply] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=5))
    assert len(reply.outputs[0].token_ids) == 5


def test_prompts_may_be_text_or_chats(small_llama, tmp_path):
    """Neither kind alone has enough tokens."""
    rows = [{"prompt": "1 " * 70}, {"messages": [{"role": "user", "content": "2 " * 70}]}]
    path = write_lines(tmp_path / "prompts.jsonl", rows)
    packed = pack(small_llama, tmp_path / "packed", *CALIBRATE, "--prompts", path)
    assert said_by(packed) != said_by(small_llama, quantization="int4")


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        (INT4, '"Hello"', "--prompts is for --calibrate"),
        (["--calibrate"], '"Hello"', "--calibrate needs --quantization"),
        (CALIBRATE, "", "holds no prompts"),
        (CALIBRATE, "Hello", "line 1: not valid JSON"),
        (CALIBRATE, '{"text": "Hello"}', "line 1: expected an object with exactly one of"),
        (CALIBRATE, '"Hello"', "needs at least 256 tokens"),
        (CALIBRATE, json.dumps({"prompt_token_ids": [512] * 300}), "512 is outside the vocab"),
    ],
    ids=range(7),
)
def test_bad_input_leaves_nothing_behind(llama, tmp_path, flags, content, message):
    (path := tmp_path / "prompts.jsonl").write_text(content)
    with pytest.raises(ValueError, match=message):
        pack(llama, tmp_path / "packed", *flags, "--prompts", path)
    assert not (tmp_path / "packed").exists()


def test_a_model_that_has_no_bits_to_lose_is_refused(models, tmp_path):
    _, packed = models
    with pytest.raises(ValueError, match="nothing to calibrate"):
        pack(packed, tmp_path / "again", *CALIBRATE)


def test_the_disk_needs_room_for_the_allowance(llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=planned_bytes(llama, *INT4))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    pack(llama, tmp_path / "plain", *INT4)
    with pytest.raises(ValueError, match="the packed model takes"):
        pack(llama, tmp_path / "calibrated", *CALIBRATE)
