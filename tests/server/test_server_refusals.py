import json
import shutil
import socket

import openai
import pytest

from outrider.engine.tokenizer import Tokenizer
from outrider.loading.repository import Repository
from outrider.server.listening import bind, exposure_warning
from outrider.server.settings import MAX_BODY_BYTES, MAX_GRAMMAR_LENGTH, ServerSettings
from server_client import events
from support import tiny_models

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
VALID = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "a"}, RESPONSES: {"input": "a"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def tool(**function):
    return {"type": "function", "function": function}


BAD = [
    (TEXT, {"prompt": None}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [[]]}, "prompt"),
    (TEXT, {"prompt": [1, "a"]}, "prompt"),
    (TEXT, {"prompt": [-1]}, "prompt[0]"),
    (TEXT, {"prompt": [512]}, "prompt"),
    (TEXT, {"prompt": [1] * 2048}, "prompt"),
    (TEXT, {"prompt": "a" * 2_000_000}, "prompt"),
    (TEXT, {"prompt": ["a"] * 200, "n": 2}, "prompt"),
    (TEXT, {"n": 257}, "n"),
    (TEXT, {"max_tokens": 0}, "max_tokens"),
    (TEXT, {"max_tokens": -2}, "max_tokens"),
    (TEXT, {"max_tokens": "9"}, "max_tokens"),
    (TEXT, {"min_tokens": 17}, "min_tokens"),
    (TEXT, {"temperature": -1}, "temperature"),
    (TEXT, {"top_k": 2**70}, "top_k"),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"logit_bias": {"x": 1}}, "logit_bias"),
    (TEXT, {"stop": [""]}, "stop"),
    (TEXT, {"stop": ["a"] * 65}, "stop"),
    (TEXT, {"stop": "a" * 257}, "stop"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"guided_regex": "("}, "guided_regex"),
    (TEXT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
    (TEXT, {"structured_outputs": {"xml": "a"}}, "structured_outputs"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "user", "content": "é" * 1500}]}, "messages"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, schema({"type": "pet"}), "response_format"),
    (CHAT, schema({"title": "a" * MAX_GRAMMAR_LENGTH}), "response_format"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, schema(None), "response_format.json_schema.schema"),
    (CHAT, schema(json.loads('{"items":' * 600 + "{}" + "}" * 600)), "response_format"),
    (CHAT, {"guided_grammar": "?"}, "guided_grammar"),
    (CHAT, {"chat_template_kwargs": {"self": 1}}, "chat_template_kwargs"),
    (RESPONSES, {"input": "é" * 1500}, "input"),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
    (
        RESPONSES,
        {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
        "text.format",
    ),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [tool(name="a")], "tool_choice": tool(name="b")}, "tool_choice"),
    (CHAT, {"tools": [tool(name='a"b')]}, "tools[0].function.name"),
    (
        CHAT,
        {
            "tools": [tool(name="a", parameters={"$ref": "#/x"}, strict=True)],
            "tool_choice": "required",
        },
        "tools",
    ),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type"),
    (RESPONSES, {"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
    (CHAT, {"mirostat": 2}, "mirostat"),
    (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
    (CHAT, {"n_predict": 3, "max_tokens": 4}, "n_predict"),
    (CHAT, {"echo": True}, "echo"),
    (TEXT, {"thinking_token_budget": 3}, "thinking_token_budget"),
    (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    (RESPONSES, {"top_logprobs": 2}, "top_logprobs"),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {"tokens": [2**40]}, "tokens"),
]


@pytest.mark.parametrize(("path", "fault", "field"), BAD, ids=[field for *_, field in BAD])
def test_a_bad_field_is_named(server, path, fault, field):
    status, reply = server.call(path, VALID.get(path, {}) | fault | {"stream": True})
    error = reply["error"]
    assert (status, error["param"], error["type"]) == (400, field, "invalid_request_error")
    assert len(error["message"]) < 500


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"a":' * 100_000],
    ids=["empty", "cut short", "a list", "not UTF-8", "too deep"],
)
def test_a_body_that_is_not_json(server, body):
    status, reply = server.call(TEXT, body)
    assert status == 400
    assert "not a JSON object" in reply["error"]["message"]


def test_a_large_body_is_refused_unread(server):
    assert server.call(TEXT, b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    chunked = b"%x\r\n%s\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1))
    assert server.call(TEXT, chunked, **{"Transfer-Encoding": "chunked"})[0] == 413


def test_unknown_models_and_paths(server, client):
    with pytest.raises(openai.NotFoundError, match="ask for 'tiny'"):
        client.completions.create(model="other", prompt="a")
    assert server.call("/v1/embeddings", {})[1]["error"]["type"] == "not_found_error"


def test_a_grammar_that_fails_midway_is_an_error(server):
    body = {"prompt": "a", "guided_grammar": 'start: "ab" loop\nloop: loop "c"'}
    assert server.call(TEXT, body)[0] == 400
    with server.open(TEXT, body | {"stream": True}) as response:
        assert list(events(response))[-1]["error"]["param"] == "structured_outputs"


def test_without_a_template_only_chat_is_refused(start_server, tmp_path):
    server = start_server(tiny_models.add_tokenizer(tiny_models.make("llama", tmp_path), None))
    status, reply = server.call(CHAT, VALID[CHAT])
    assert status == 400 and "--chat-template" in reply["error"]["message"]
    assert server.call(TEXT, VALID[TEXT])[0] == 200


def test_a_broken_template_stops_the_start(start_server, llama):
    with pytest.raises(ValueError, match="--chat-template"):
        start_server(llama, chat_template="{% for m in messages %}")


def test_without_a_tokenizer_token_ids_work(start_server, llama):
    server = start_server(llama, {"skip_tokenizer_init": True})
    assert [server.call(path, body)[0] for path, body in VALID.items()] == [400] * 3
    _, reply = server.call(TEXT, {"prompt": [1], "logprobs": 0, "echo": True})
    assert reply["choices"][0]["logprobs"]["tokens"][0] == "token_id:1"


def test_a_key_guards_all_but_probes(start_server, llama):
    server = start_server(llama, api_keys=["one", "two"])
    for path, body in [*VALID.items(), ("/tokenize", {}), ("/v1/models", None)]:
        for headers in ({}, {"Authorization": "Bearer on"}, {"Authorization": "Bearer é"}):
            assert server.call(path, body, **headers)[0] == 401
    assert server.client.with_options(api_key="two").models.retrieve("tiny")
    assert server.call("/health")[0] == 200
    assert server.metric("vllm:num_requests_running") == 0


def test_cors_is_off_unless_asked_for(server, start_server, llama):
    def allowed(server, origin):
        with server.open("/v1/models", Origin=origin) as response:
            return response.getheader("Access-Control-Allow-Origin")

    page, other = "http://localhost:3000", "http://localhost:4000"
    shared = start_server(llama, allowed_origins=[page])
    assert (allowed(server, page), allowed(shared, page), allowed(shared, other)) == (
        None,
        page,
        None,
    )


def test_listening_beyond_loopback_without_a_key_is_warned_of():
    assert "--api-key" in exposure_warning("0.0.0.0", ServerSettings())
    assert not exposure_warning("0.0.0.0", ServerSettings(api_keys=["key"]))
    assert not exposure_warning("::1", ServerSettings())


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="--port"):
        bind(*taken.getsockname())


def test_a_tokenizers_own_code_runs_only_when_trusted(llama, tmp_path, monkeypatch):
    folder, trace = shutil.copytree(llama, tmp_path / "model"), tmp_path / "ran"
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        f"open({str(trace)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": [None, "own.Own"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for trusted in (False, True):
        Tokenizer(Repository(str(folder)), trusted)
        assert trace.exists() == trusted
