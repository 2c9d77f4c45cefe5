"""Clients that leave or dawdle, a full queue, signals, a dead stage, and a mixed load."""

import re
import time
from contextlib import closing

import openai
import psutil
import pytest

from outrider.engine import step_loop
from outrider.server import transport
from server_client import events, serving
from server_load import FLAGS, run_load
from support.threaded import paused

TEXT = "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}


def aborted(server):
    return server.metric("vllm:request_success_total", finished_reason="abort")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [[1], [7, 8, 9] * 300], ids=["decode", "prefill"])
def test_hanging_up_frees_the_cache(server, stream, prompt):
    with paused(server), closing(server.send(TEXT, LONG | {"prompt": prompt, "stream": stream})):
        before = aborted(server)
        server.wait_for("vllm:num_requests_waiting", 1)
    server.wait_for("vllm:num_requests_waiting", 0)
    server.wait_for("vllm:num_requests_running", 0)
    server.wait_for("vllm:kv_cache_usage_perc", 0)
    assert aborted(server) == before + 1


def test_a_reader_that_stalls_holds_nobody_up(server):
    # About 8 MB of events, which is more than the sockets between the two can hold.
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
    body |= {"n": 32, "max_tokens": 200, "ignore_eos": True, "stream": True}
    generated = server.metric("vllm:generation_tokens_total")
    with server.open("/v1/chat/completions", body) as stalled:
        server.wait_for("vllm:generation_tokens_total", generated + 32 * 200)
        assert server.call(TEXT, {"prompt": "b"})[0] == 200
        entries = [len(event["choices"][0]["logprobs"]["content"]) for event in events(stalled)]
    assert sum(entries) == 32 * 200


def test_a_full_queue_gives_429(start_server, llama):
    server = start_server(llama, {"max_num_seqs": 1}, max_waiting_requests=1)
    body = {"prompt": "a", "stream": True}
    with paused(server), server.open(TEXT, body), server.open(TEXT, body):
        with pytest.raises(openai.RateLimitError) as refusal:
            server.client.completions.create(model="tiny", prompt="a")
        assert refusal.value.response.headers["Retry-After"]
    server.wait_for("vllm:num_requests_waiting", 0)
    server.wait_for("vllm:num_requests_running", 0)
    assert server.call(TEXT, {"prompt": "a"})[0] == 200


def test_each_choice_needs_a_place_in_the_queue_unless_it_is_empty(start_server, llama):
    server = start_server(llama, {"max_num_seqs": 1}, max_waiting_requests=1)
    assert server.call(TEXT, {"prompt": "a", "n": 3})[0] == 200
    with paused(server), server.open(TEXT, {"prompt": "a", "stream": True}):
        for two in ({"prompt": "a", "n": 2}, {"prompt": ["a", "b"]}):
            with server.open(TEXT, two | {"stream": True}) as response:
                assert response.status == 429


def test_silence_is_broken_by_comments_and_then_an_empty_delta(server, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_SECONDS", 0.01)
    body = {"messages": [{"role": "user", "content": "a"}], "stream": True}
    with paused(server), server.open("/v1/chat/completions", body) as response:
        *comments, heartbeat = [response.readline() for _ in range(7)][::2]
    assert comments == [b": keep-alive\n"] * 3
    assert next(events([heartbeat]))["choices"][0]["delta"] == {}


def test_metrics_count_a_request(start_server, llama):
    server = start_server(llama)
    body = {"prompt": [4] * 40, "max_tokens": 7, "ignore_eos": True}
    assert [server.call(TEXT, body)[0] for _ in range(2)] == [200, 200]
    totals = {
        "prompt_tokens_total": 80,
        "prefix_cache_hits_total": 32,
        "generation_tokens_total": 14,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_generation_tokens_sum": 14,
    }
    assert {name: server.metric(f"vllm:{name}", model_name="tiny") for name in totals} == totals
    assert server.metric("vllm:request_success_total", finished_reason="length") == 2
    assert server.metric("outrider:stage_busy_seconds_total", stage="0") > 0


@pytest.mark.parametrize("busy", [False, True])
def test_a_dead_stage_is_named_to_streams_and_probes(start_server, llama, busy, real_processes):
    others = set(psutil.Process().children())
    server = start_server(llama, {"pipeline_parallel_size": 2, "recovery_timeout": 0})
    [stage] = set(psutil.Process().children()) - others
    assert server.call("/health")[0] == 200
    if busy:
        with paused(server):
            stream = server.client.completions.create(model="tiny", prompt="a", stream=True)
            stage.kill()
        with pytest.raises(openai.APIError, match="stage 1"):
            list(stream)
    else:
        stage.kill()
    status, reply = next(r for r in (server.call("/health") for _ in range(9999)) if r[0] != 200)
    assert status == 503 and "stage 1" in reply["error"]["message"]
    assert server.call(TEXT, {"prompt": "a"})[0] == 503
    while server.call("/health")[0] != 200:  # it has been restarted meanwhile
        time.sleep(0.05)
    assert server.call(TEXT, {"prompt": "a"})[0] == 200


def test_a_hung_stage_does_not_hold_up_closing(start_server, llama, monkeypatch, real_processes):
    monkeypatch.setattr(step_loop, "LAST_STEP_SECONDS", 0.01)
    others = set(psutil.Process().children())
    server = start_server(llama, {"pipeline_parallel_size": 2})
    [stage] = set(psutil.Process().children()) - others
    stage.suspend()
    with server.open(TEXT, LONG | {"stream": True}) as response:
        server.wait_for("vllm:num_requests_running", 1)
        server.steps.close()
        assert "error" in list(events(response))[-1]
    assert not stage.is_running()


def test_a_stream_that_outlasts_the_shutdown_ends_with_an_error(start_server, llama):
    server = start_server(llama, shutdown_timeout=0)
    with server.open(TEXT, LONG | {"n": 16, "stream": True}) as response:
        server.http.should_exit = True
        assert "closed" in list(events(response))[-1]["error"]["message"]


def test_the_command_bears_a_mixed_load_and_drains_on_sigterm(start_server, llama):
    with serving(llama, *FLAGS) as server:
        report = run_load(server, start_server(llama, {"speculative_config": None}), 120, 24)
        assert report["wrong statuses"] == report["wrong answers"] == []
        assert report["accepted drafts"] and report["preemptions"] and report["aborted"]

        [stage] = psutil.Process(server.process.pid).children()
        with server.open(TEXT, LONG | {"max_tokens": 400, "stream": True}) as response:
            server.process.terminate()
            assert list(events(response))[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0
        assert not stage.is_running()


def test_each_request_gets_a_line(start_server, llama, caplog):
    caplog.set_level("INFO", "outrider")
    server = start_server(llama, access_log=True)
    body = {"prompt": [4] * 40, "max_tokens": 9, "logit_bias": {4: 100}}
    assert [server.call(TEXT, body)[0] for _ in range(2)] == [200, 200]
    line = r"40 prompt tokens, 32 cached; 9 new, the first in .* tok/s; accepted 7 of 7 drafts"
    assert re.search(line, caplog.text) and re.search("Stage 0 +layers 0 to 5", caplog.text)
