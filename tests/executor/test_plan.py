"""One plan serves the `plan` command and the run, and one rank runs with nothing around it."""

import json
import tempfile
import threading

import msgspec
import psutil
import pytest

from outrider import SamplingParams
from outrider.config.speculative import SpeculativeConfig
from outrider.executor.local import Executor
from outrider.executor.pipeline import Pipeline
from outrider.executor.plan import Plan
from outrider.speculation.methods import METHODS
from outrider.validation import choices_of
from support import tiny_deepseek, tiny_models
from support.helpers import NGRAM, complete, cpu_llm, draft_model, eagle3, plan
from support.planning import plan_for
from support.tiny_blocks import OwnDSpark, ZLab
from support.tiny_heads import Head


@pytest.fixture(params=METHODS)
def case(request, llama, small_llama, tmp_path):
    """A target, and a drafter for it."""
    if request.param == "mtp":
        folder = tiny_models.make("deepseek_v4", tmp_path)
        tiny_deepseek.add_mtp(folder, "deepseek_v4")
        return folder, {"method": "mtp"}
    if request.param == "eagle3":
        return llama, eagle3(Head().save(tmp_path))
    if request.param == "dflash":
        return llama, {"method": "dflash", "model": str(ZLab().save(tmp_path))}
    if request.param == "dspark":
        OwnDSpark(folder := tiny_models.make("deepseek_v4", tmp_path))
        return folder, {"method": "dspark"}
    others = {"ngram": NGRAM, "draft_model": draft_model(small_llama)}
    return llama, others.get(request.param, {"method": request.param})


def test_the_option_names_every_registered_method():
    [field] = [each for each in msgspec.structs.fields(SpeculativeConfig) if each.name == "method"]
    assert set(choices_of(field.type)) == {"auto", *METHODS}


def test_a_drafter_leaves_its_target_as_it_was(case):
    folder, drafter = case
    drafted = plan_for(folder, speculative_config=drafter)
    drafted.rank_models()
    assert drafted.source == plan_for(folder).source
    encoded = msgspec.msgpack.encode(drafted)
    assert msgspec.msgpack.encode(msgspec.msgpack.decode(encoded, type=Plan)) == encoded


def test_the_stages_load_what_the_command_shows(case, monkeypatch):
    folder, drafter = case
    flags = ["-pp", "2", "--dtype", "float32", "--speculative-config", json.dumps(drafter)]
    stages = json.loads(plan(folder, *flags, "--json"))["stages"]
    loaded, reports, load = [], [], Pipeline.load

    def watch(self, plan, specs, advance):
        reports.extend(load(self, plan, specs, loaded.append))
        return reports

    monkeypatch.setattr(Pipeline, "load", watch)
    options = {"pipeline_parallel_size": 2, "dtype": "float32", "skip_tokenizer_init": True}
    with cpu_llm(folder, speculative_config=drafter, **options) as llm:
        assert list(llm._engine.plan.layer_counts) == [each["num_layers"] for each in stages]
    assert sum(loaded) == sum(each["weight_bytes"] for each in stages)
    assert [(each.footprint.per_token, each.footprint.per_slot) for each in reports] == [
        (each["cache_bytes_per_token"], each["cache_bytes_per_request"]) for each in stages
    ]


def test_one_rank_starts_no_thread_process_or_folder(llama, monkeypatch):
    def refuse(*arguments, **keywords):
        raise AssertionError("one rank needs none")

    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    monkeypatch.setattr(tempfile, "mkdtemp", refuse)
    with cpu_llm(llama, speculative_config=NGRAM) as llm:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        output = complete(llm, [1, 2] * 9, SamplingParams(max_tokens=8, ignore_eos=True))
        assert len(output.token_ids) == 8 and type(llm._engine.executor) is Executor
        assert set(threading.enumerate()) <= threads
        assert set(psutil.Process().children()) <= children
