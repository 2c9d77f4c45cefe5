"""What the engine does only for accelerators, driven here with CPU stages."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from outrider import SamplingParams
from outrider.core.batch import Capacity
from outrider.core.spans import PENDING, NewRequest, Span, Step
from outrider.distributed import collectives
from outrider.engine.scheduler import Scheduler
from outrider.executor.connections import Connections
from outrider.executor.messages import Start
from outrider.executor.stage import Stage
from support import tiny_models
from support.helpers import as_prompts, complete, cpu_llm
from support.planning import place
from support.ranks import gloo


@pytest.mark.parametrize("cache_bytes", [64 << 20, 400_000])
def test_steps_prepared_early_give_the_same_text(llama, monkeypatch, cache_bytes):
    prompts = as_prompts(*(tiny_models.prompt(length) for length in (70, 3, 33, 20)))
    common = SamplingParams(seed=1, max_tokens=40, logprobs=1)
    params = [
        common.replace(prompt_logprobs=0, n=2),
        common.replace(frequency_penalty=1, stop_token_ids=[7], logit_bias={7: 5}),
        common.replace(structured_outputs={"regex": "(a[bc]){9}"}),
        common.replace(max_tokens=2),
    ]
    options = {"max_num_batched_tokens": 32, "num_threads": 1, "max_model_len": 128}
    with cpu_llm(llama, **options) as llm:
        expected = [result.outputs for result in llm.generate(prompts, params)]
    early, plan_step = [], Scheduler.plan

    def watch(self):
        step = plan_step(self)
        early.extend(span.tokens == [PENDING] for span in (step.spans if step else ()))
        return step

    monkeypatch.setattr(Scheduler, "plan", watch)
    monkeypatch.setattr(Stage, "is_asynchronous", True)
    with cpu_llm(llama, kv_cache_memory_bytes=cache_bytes, **options) as llm:
        assert [result.outputs for result in llm.generate(prompts, params)] == expected
        assert bool(llm.stats().preemptions) == (cache_bytes < 1 << 20)
    assert sum(early) > 0.7 * len(early)


def three_cards(llama, folder):
    """The connections of a pipeline whose stages are linked directly."""
    plan, specs = place(llama, pipeline_parallel_size=3, block_size=16, num_threads=1)
    start = Start(Capacity(16, 1, 16, 1, 16, 16), None, None, set(), key=b"key", folder=str(folder))
    all_connections, reports = [], queue.SimpleQueue()
    for spec in specs:
        spec.direct_links = (spec.stage > 0, spec.stage < 2)
        (stage := Stage(plan, spec)).load(lambda size: None)
        stage.allocate(start.capacity)
        all_connections.append(Connections(stage, start, reports.put))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(Connections.connect, all_connections))
    return all_connections


def test_a_middle_stage_uses_one_communicator_at_a_time(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(collectives.LIBRARIES, "cpu", gloo)
    first, middle, last = three_cards(llama, tmp_path)
    request = NewRequest(SamplingParams(), 0, [1, 2], 2, [])
    first.run(Step(0, [Span(0, 0, [1], 0, 0, [0], request)]), {})
    first.run(Step(1, [Span(0, 1, [2], 1, 1, [])]), {})
    middle.run(*middle.next_step())
    with ThreadPoolExecutor(1) as thread:
        try:
            second = thread.submit(middle.next_step)
            with pytest.raises(TimeoutError):  # as the last stage has yet to take the first
                second.result(0.3)
            assert last.next_step()[0].number == 0
            assert second.result(10)[0].number == 1
        finally:
            for connections in (first, middle, last):
                connections.close()


def test_tensors_go_from_card_to_card(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(collectives.LIBRARIES, "cpu", gloo)
    all_connections = three_cards(llama, tmp_path)
    prompt, params = tiny_models.prompt(9), SamplingParams(temperature=0, max_tokens=1, logprobs=2)
    all_connections[0].run(
        Step(0, [Span(0, 0, prompt, 1, 0, [0], NewRequest(params, 0, prompt, 9, []))]), {}
    )
    for connections in all_connections[1:]:
        connections.run(*connections.next_step())
    [result] = all_connections[0].receive()[0].spans
    for connections in all_connections:
        connections.close()
    monkeypatch.undo()
    with cpu_llm(llama, skip_tokenizer_init=True) as llm:
        assert result.logprobs == complete(llm, prompt, params).logprobs
