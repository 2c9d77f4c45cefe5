"""`outrider route` in front of a producer and a consumer."""

import asyncio
import time
from contextlib import ExitStack, closing

import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from typer.testing import CliRunner

from outrider.cli import app
from outrider.server import router, upstream
from outrider.server.listening import HttpServer, bind
from outrider.server.settings import ServerSettings
from server_client import events
from support.threaded import listening, paused, threaded_server

TEXT, KEY = "/v1/completions", {"Authorization": "Bearer inner"}
QUIET = ServerSettings(access_log=False)


def body(first, **fields):
    return {"prompt": [first, *range(3, 72)], "max_tokens": 8, "seed": 1} | fields


@pytest.fixture(scope="module")
def pair(llama, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("store"))

    def start(role):
        store = {"kv_connector": "disk", "kv_role": role}
        options = {"kv_transfer_config": store | {"kv_connector_extra_config": {"path": path}}}
        return threaded_server(llama, options, api_keys=["inner"])

    with start("kv_producer") as producer, start("kv_consumer") as consumer:
        yield producer, consumer


@pytest.fixture
def route(pair):
    def start(prefill=(pair[0].url,), decode=(pair[1].url,), key="inner", **settings):
        settings = ServerSettings(access_log=False, **settings)
        front = router.Router(prefill, decode, settings, key)
        return routers.enter_context(listening(HttpServer(front.app(), settings)))

    with ExitStack() as routers:
        yield start


@pytest.fixture
def silent():
    """A port of ours that refuses connections, or, once it listens, ignores them."""
    with bind("127.0.0.1", 0) as port:
        yield port, f"http://127.0.0.1:{port.getsockname()[1]}"


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def prefills(front, outcome):
    return front.metric("outrider:router_prefills_total", outcome=outcome)


def test_the_consumer_answers_from_what_the_producer_computed(route, pair, server):
    front, (producer, consumer) = route(), pair
    asked = body(1, n=2, min_tokens=4, logprobs=2)
    status, answer = front.call(TEXT, asked)
    assert (status, cached(answer)) == (200, 64)
    assert answer["choices"] == server.call(TEXT, asked)[1]["choices"]
    assert producer.metric("vllm:generation_tokens_total") == 1
    assert producer.metric("outrider:kv_store_saved_tokens_total") == 64
    assert consumer.metric("vllm:external_prefix_cache_hits_total") == 64
    assert consumer.metric("outrider:kv_store_errors_total") == 0

    salted = front.call(TEXT, asked | {"cache_salt": "mine"})[1]
    assert (salted["choices"], cached(salted)) == (answer["choices"], 64)
    assert producer.metric("outrider:kv_store_saved_tokens_total") == 128
    assert cached(consumer.call(TEXT, asked | {"cache_salt": "yours"}, **KEY)[1]) == 0


def test_chat_streams_and_the_other_routes(route, client):
    front = route()
    question = {"model": "tiny", "seed": 2, "max_completion_tokens": 9}
    question["messages"] = [{"role": "user", "content": "alpha beta gamma " * 20}]
    *chunks, last = front.client.chat.completions.create(
        **question, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == client.chat.completions.create(**question).choices[0].message.content
    assert last.usage.prompt_tokens - last.usage.prompt_tokens_details.cached_tokens <= 16

    reply = front.client.responses.create(
        model="tiny", input="delta " * 30, max_output_tokens=3, extra_body={"ignore_eos": True}
    )
    assert reply.usage.output_tokens == 3 and reply.usage.input_tokens_details.cached_tokens
    assert [model.id for model in front.client.models.list()] == ["tiny"]
    assert front.client.models.retrieve("tiny").id == "tiny"
    tokens = front.call("/tokenize", {"prompt": "beta", "add_special_tokens": False})[1]["tokens"]
    assert front.call("/detokenize", {"tokens": tokens})[1]["prompt"] == "beta"
    assert [front.call(path)[0] for path in ("/health", "/tokenizer_info")] == [200, 200]
    assert front.call(TEXT, body(2, echo=True, logprobs=0))[0] == 200
    assert prefills(front, "done") == 2


def test_refusals_are_the_decode_servers_own(route, pair):
    front = route()
    for bad in (body(3, temperature=-1, stream=True), body(3, model="other"), b"{", {}):
        assert front.call(TEXT, bad) == pair[1].call(TEXT, bad, **KEY)
    assert front.call("/v1/models/../../metrics")[0] == 404


def test_a_prefill_server_that_refuses_is_named_once(route, pair, server, caplog):
    front = route(prefill=[pair[0].url], decode=[server.url], key="wrong")
    assert [front.call(TEXT, body(11))[0] for _ in range(2)] == [200, 200]
    assert prefills(front, "refused") == 2
    assert caplog.text.count(f"{pair[0].url} answered 401") == 1


def test_keys(route):
    guarded, forwarding = route(api_keys=["outer"]), route(key=None)
    outer = {"Authorization": "Bearer outer"}
    assert [guarded.call(TEXT, body(4), **key)[0] for key in ({}, KEY, outer)] == [401, 401, 200]
    assert [forwarding.call(TEXT, body(4), **key)[0] for key in ({}, KEY)] == [401, 200]
    assert guarded.call("/health")[0] == 200


@pytest.mark.parametrize("frozen", [False, True])
def test_a_lost_prefill_server_costs_a_recompute(route, silent, frozen, monkeypatch, caplog):
    def patiently(*arguments, decode=router.Router.decode):
        monkeypatch.setattr(upstream, "PROBE_SECONDS", 60)
        return decode(*arguments)

    monkeypatch.setattr(upstream, "PROBE_SECONDS", 0.1 if frozen else 60)
    monkeypatch.setattr(router.Router, "decode", patiently)
    port, url = silent
    if frozen:
        port.listen()
    front = route(prefill=[url])
    for first in (5 + frozen, 7 + frozen):
        status, answer = front.call(TEXT, body(first))
        assert (status, cached(answer)) == (200, 0)
    assert prefills(front, "failed") == 2 and caplog.text.count(f"{url} is not answering") == 1


def test_other_servers_stand_in(route, pair, silent):
    _, down = silent
    front = route(prefill=[down, pair[0].url], decode=[down, pair[1].url])
    assert cached(front.call(TEXT, body(9))[1]) == 64
    alone = route(decode=[down])
    assert [alone.call(*call)[0] for call in (["/health"], [TEXT, body(9)])] == [503, 503]


@pytest.mark.parametrize(("stage", "stream"), [(0, True), (1, True), (1, False)])
def test_hanging_up_aborts_the_request_where_it_is(route, pair, stage, stream):
    front, busy = route(), pair[stage]
    asked = body(10, stream=stream, max_tokens=900, ignore_eos=True)
    with paused(busy):
        with closing(front.send(TEXT, asked)):
            busy.wait_for("vllm:num_requests_waiting", 1)
        while busy.http.server_state.tasks or front.http.server_state.tasks:
            time.sleep(0.01)
    busy.wait_for("vllm:num_requests_waiting", 0)
    busy.wait_for("vllm:num_requests_running", 0)


def test_a_stream_is_kept_alive_through_a_long_prefill(route, pair, monkeypatch):
    monkeypatch.setattr(router, "SILENCE_SECONDS", 0.01)
    monkeypatch.setattr(router, "MISSED_KEEP_ALIVES", 6000)
    with ExitStack() as held:
        with paused(pair[0]):
            response = held.enter_context(route().open(TEXT, body(11, stream=True)))
            assert response.readline() == b": keep-alive\n"
        assert list(events(response))[-1]["choices"][0]["finish_reason"]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_decode_server_that_breaks_off_ends_the_stream_with_an_error(route, frozen, monkeypatch):
    monkeypatch.setattr(router, "SILENCE_SECONDS", 1 if frozen else 15)

    async def half():
        yield b'data: {"choices": []}\n\ndata: {"cho'
        await asyncio.sleep(600 * frozen)
        raise RuntimeError("it has died")

    dying = FastAPI()
    dying.post(TEXT)(lambda: StreamingResponse(half(), media_type="text/event-stream"))
    with (
        listening(HttpServer(dying, QUIET)) as decoder,
        route(decode=[decoder.url]).open(TEXT, body(12, stream=True)) as response,
    ):
        first, error = events(response)
    assert (first, error["error"]["code"]) == ({"choices": []}, "broken_off")


def test_the_command(monkeypatch):
    made = []
    monkeypatch.setattr(router, "Router", lambda *arguments: made.extend(arguments))
    monkeypatch.setattr(router, "run", lambda *arguments: None)
    flags = ["route", "--prefill=a:1", "--decode=http://b:2/v1/", "--decode=https://c"]
    CliRunner().invoke(app, flags, env={"OUTRIDER_SERVER_API_KEY": "k"}, catch_exceptions=False)
    assert (made[0], made[1], made[3]) == (["http://a:1"], ["http://b:2", "https://c"], "k")
    for bad in ("ftp://a", "a:port", "http://"):
        with pytest.raises(ValueError, match="--prefill: expected a URL"):
            CliRunner().invoke(app, [*flags, f"--prefill={bad}"], catch_exceptions=False)
