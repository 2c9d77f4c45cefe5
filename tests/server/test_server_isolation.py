"""What a request may cost. benchmarks/isolation.py has the timings."""

import threading
from contextlib import closing

import pytest

from outrider import patience
from outrider.sampling import grammar, vetting
from outrider.server import preparing
from outrider.server.model import ServedModel
from support.helpers import eventually

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
LARGE = {"type": "object", "properties": {f"key{n}": {"type": "boolean"} for n in range(300)}}


@pytest.fixture
def stuck(monkeypatch):
    """The prompt "stuck" is prepared until its client leaves."""
    bounded, states = ServedModel.bounded, []

    def wait(self, field, text, body):
        if text == "stuck":
            states.append("began")
            try:
                while not threading.Event().wait(0.01):
                    patience.check()
            finally:
                states.append("ended")
        return bounded(self, field, text, body)

    monkeypatch.setattr(ServedModel, "bounded", wait)
    return states


def test_preparing_counts_towards_the_queue_and_ends_with_its_client(start_server, llama, stuck):
    server = start_server(llama, {"max_num_seqs": 1}, max_waiting_requests=0)
    with closing(server.send(TEXT, {"prompt": "stuck"})):
        eventually(lambda: stuck)
        assert server.call("/health")[0] == 200 and server.call(TEXT, {"prompt": "a"})[0] == 429
    eventually(lambda: "ended" in stuck)
    assert server.call(TEXT, {"prompt": "a"})[0] == 200


def test_preparing_has_a_limit(server, stuck, monkeypatch):
    monkeypatch.setattr(preparing, "MAX_PREPARING_SECONDS", 0.002)
    status, reply = server.call(TEXT, {"prompt": "stuck"})
    assert (status, reply["error"]["code"]) == (400, "too_costly")


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": [7] * 900, "prompt_logprobs": 20, "n": 256}, "prompt_logprobs"),
        ({"prompt": "a b " * 600_000}, "prompt"),
    ],
)
def test_a_costly_whole_is_refused(server, body, field):
    status, reply = server.call(TEXT, body)
    assert (status, reply["error"]["param"]) == (400, field)


def test_a_large_grammar_is_tried_in_a_process_of_its_own(server, monkeypatch):
    body = {"prompt": "a", "guided_json": LARGE, "max_tokens": 9}
    assert server.call(TEXT, body)[1]["choices"][0]["text"].startswith("{")
    status, reply = server.call(TEXT, body | {"guided_json": LARGE | {"not": {"type": "null"}}})
    assert status == 400 and "'not' cannot be enforced" in reply["error"]["message"]
    monkeypatch.setattr(vetting, "MOST_BYTES", -(1 << 40))
    monkeypatch.setattr(vetting, "POLL_SECONDS", 0)
    status, reply = server.call(TEXT, body | {"guided_json": LARGE | {"required": ["key1"]}})
    assert (status, reply["error"]["code"]) == (400, "too_costly")


def test_a_slow_grammar_ends_only_its_own_request(start_server, llama, monkeypatch):
    server = start_server(llama)
    monkeypatch.setattr(grammar, "MASK_SECONDS", -0.05)
    with server.open(TEXT, {"prompt": "a", "max_tokens": 99, "ignore_eos": True}) as other:
        status, reply = server.call(TEXT, {"prompt": "a", "guided_regex": "[a-z]{999}"})
        assert other.status == 200
    assert status == 400 and "too slow to follow" in reply["error"]["message"]


def test_more_grammars_at_once_than_are_kept(server):
    bodies = [{"prompt": "a", "guided_choice": [f"word{n}"]} for n in range(40)]
    for number, line in enumerate([server.send(TEXT, each) for each in bodies]):
        with closing(line):
            assert f'"text":"word{number}"'.encode() in line.getresponse().read()
