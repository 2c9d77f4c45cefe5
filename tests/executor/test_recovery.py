"""A rank that is lost on this machine is named and restarted, and no text changes."""

import asyncio
import contextlib
import shutil
import time

import psutil
import pytest

from outrider import AsyncLLM, SamplingParams, StageError
from outrider.engine.scheduler import Scheduler
from outrider.executor.cluster import process
from support import tiny_models
from support.helpers import NGRAM, as_prompts, cpu_llm, eventually, on_results

PROMPTS = as_prompts(tiny_models.prompt(70), tiny_models.prompt(40), [3])
PARAMS = SamplingParams(
    seed=5, max_tokens=40, logprobs=1, ignore_eos=True, presence_penalty=0.1, logit_bias={4: 9}
)
OPTIONS = {"skip_tokenizer_init": True, "speculative_config": NGRAM, "num_threads": 1}


def texts(llm):
    return [result.outputs for result in llm.generate(PROMPTS, PARAMS)]


def trouble(engine):
    try:
        engine.check_health()
    except StageError as error:
        return str(error)


def freeze_at_launch(ranks, monkeypatch):
    def launch_frozen(connection, launch=process.launch):
        launched = launch(connection)
        ranks[-1].suspend()
        return launched

    monkeypatch.setattr(process, "launch", launch_frozen)


@pytest.fixture(scope="module")
def expected(llama):
    with cpu_llm(llama, **OPTIONS) as llm:
        return texts(llm)


@pytest.mark.usefixtures("quick_heartbeats")
def test_requests_resume_after_kills_and_a_freeze(llama, expected, ranks, monkeypatch, caplog):
    with cpu_llm(llama, pipeline_layer_partition=[2, 3, 1], **OPTIONS) as llm:
        losses = {
            1: ranks[0].kill,
            12: lambda: ranks[1].send_signal(37),
            24: lambda: ranks[2].suspend(),
        }
        on_results(monkeypatch, losses)
        assert texts(llm) == expected and len(ranks) == 5
        assert llm.stats().accepted_tokens > 0
    assert "stage 1 (layers 2 to 4) was killed by SIGKILL" in caplog.text
    assert "stage 2 (layers 5 to 5) was killed by signal 37" in caplog.text
    assert "stage 1 (layers 2 to 4) failed: it has stopped responding" in caplog.text


def test_an_idle_engine_mends_itself_and_forgets_its_prefixes(llama, expected, ranks, caplog):
    with cpu_llm(llama, pipeline_parallel_size=2, **OPTIONS) as llm:
        texts(llm)
        ranks[0].kill()
        eventually(lambda: "All stages are back" in caplog.text)
        assert trouble(llm._engine) is None
        assert texts(llm) == expected


@pytest.mark.usefixtures("quick_heartbeats")
def test_a_stage_that_is_stopped_while_it_loads(llama, ranks, monkeypatch):
    freeze_at_launch(ranks, monkeypatch)
    monkeypatch.setattr(process, "MISSED_WHILE_LOADING", 10**6)
    with pytest.raises(StageError, match=r"stage 1 .* has stopped responding"):
        cpu_llm(llama, pipeline_parallel_size=2, **OPTIONS)


def test_a_stage_does_not_come_back_with_other_weights(llama, expected, ranks, tmp_path):
    def put_in_place(folder):  # by renaming, as the first stage has the old file open
        shutil.copy(folder / "model.safetensors", tmp_path / "next").replace(weights)

    weights = shutil.copytree(llama, tmp_path / "live") / "model.safetensors"
    with cpu_llm(weights.parent, pipeline_parallel_size=2, **OPTIONS) as llm:
        put_in_place(tiny_models.make("llama", tmp_path / "tuned", seed=1))
        ranks[0].kill()
        eventually(lambda: "model.safetensors has changed" in (trouble(llm._engine) or ""))
        put_in_place(llama)
        assert texts(llm) == expected


def test_relative_paths_mean_the_same_after_a_restart(llama, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    store = {"kv_connector": "disk", "kv_connector_extra_config": {"path": "kv"}}
    options = OPTIONS | {"pipeline_parallel_size": 2, "kv_transfer_config": store}
    with cpu_llm(llama, **options) as llm:
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        ranks[0].kill()
        eventually(lambda: len(ranks) == 2)
        texts(llm)
    assert (tmp_path / "kv").exists() and not (tmp_path / "elsewhere" / "kv").exists()


def test_the_ranks_of_a_stage_come_back_too(llama, ranks, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    split = {"pipeline_parallel_size": 2, "prefill_context_parallel_size": 2}
    with cpu_llm(llama, **split | OPTIONS) as llm:
        before = texts(llm)
        on_results(monkeypatch, {3: ranks[0].kill, 12: ranks[2].kill, 20: ranks[1].kill})
        assert texts(llm) == before and len(ranks) == 6
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llm._engine.executor.first.runner, "run", lambda *_: interrupt())
            texts(llm)
        assert texts(llm) == before and len(ranks) == 6


def test_requests_fail_when_it_is_overdue_and_later_ones_run(llama, expected, ranks, monkeypatch):
    def cannot_fork(connection):
        raise OSError("no memory")

    async def stream(llm):
        results = llm.generate(PROMPTS[0], PARAMS)
        return [token async for each in results for token in each.outputs[0].token_ids]

    async def main():
        options = OPTIONS | {"device": "cpu", "pipeline_parallel_size": 2, "recovery_timeout": 0.3}
        async with AsyncLLM(llama, **options) as llm:
            with monkeypatch.context() as patch:
                patch.setattr(process, "launch", cannot_fork)
                on_results(patch, {3: ranks[0].kill})
                with pytest.raises(StageError, match=r"stage 1 .* not back within 0.3 s"):
                    await stream(llm)
                eventually(lambda: "no memory" in trouble(llm))
            eventually(lambda: not trouble(llm))
            assert await stream(llm) == expected[0][0].token_ids

    asyncio.run(main())


def test_work_that_keeps_killing_a_stage_is_given_up(llama, expected, ranks, monkeypatch):
    with cpu_llm(llama, pipeline_parallel_size=2, **OPTIONS) as llm:
        first, run = llm._engine.executor.first.runner, llm._engine.executor.first.runner.run

        def poisonous(*arguments):
            with contextlib.suppress(psutil.NoSuchProcess):
                ranks[-1].kill()
            return run(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(first, "run", poisonous)
            with pytest.raises(StageError, match=r"stage 1 .* SIGKILL; .* 3 times in a row"):
                texts(llm)
        assert texts(llm) == expected


def test_a_step_that_meets_a_reconnection_does_not_wait_for_it(llama, ranks, monkeypatch):
    def lose_a_stage_for_good(self):
        monkeypatch.setattr(Scheduler, "plan", plan)
        freeze_at_launch(ranks, monkeypatch)
        ranks[0].kill()
        eventually(lambda: len(ranks) == 2)
        time.sleep(0.2)
        return plan(self)

    plan = Scheduler.plan
    with cpu_llm(llama, pipeline_parallel_size=2, recovery_timeout=0.5, **OPTIONS) as llm:
        monkeypatch.setattr(Scheduler, "plan", lose_a_stage_for_good)
        with pytest.raises(StageError, match="not back within"):
            texts(llm)
