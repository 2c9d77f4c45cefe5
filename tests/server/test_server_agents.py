"""What coding agents send, through the makers' own SDKs with strict validation."""

import json

import anthropic
import pytest

from outrider import LLM, SamplingParams
from outrider.engine.chat.formats import TOOL_FORMATS
from outrider.engine.chat.formats.base import Call
from support import tiny_models
from support.scripted import scripted
from support.threaded import threaded_server

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOL = {"name": "read", "description": "Reads.", "input_schema": SCHEMA}
CHAT_TOOLS = [
    {
        "type": "function",
        "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA},
    }
]
QWEN = TOOL_FORMATS["qwen3_coder"][0]
REPLY = "Question: which?\n</think>\n\nLooking.\n" + QWEN.write([Call("read", {"path": "12"})])
ASK = [{"role": "user", "content": "Hi"}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{{ '[assistant]<think>' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_models.make(
        "llama", tmp_path_factory.mktemp("agent"), max_position_embeddings=8192
    )
    return tiny_models.add_tokenizer(folder, TEMPLATE)


@pytest.fixture(scope="module")
def server(model):
    with threaded_server(model, api_keys=["unset"]) as running:
        options = {"max_retries": 0, "_strict_response_validation": True}
        with anthropic.Anthropic(
            base_url=running.url, api_key="unset", **options
        ) as running.claude:
            running.client._strict_response_validation = True
            running.says = lambda script: scripted(running.steps.engine, script)
            yield running


def create(server, messages=ASK, **fields):
    """The message, which has to be the same streamed."""
    request = {"model": "tiny", "max_tokens": 300, "messages": messages} | fields
    whole = server.claude.messages.create(**request)
    with server.claude.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    plain = [
        [x.model_dump(include={"type", "text", "thinking", "name", "input"}) for x in m.content]
        for m in (whole, streamed)
    ]
    assert plain[0] == plain[1] and whole.stop_reason == streamed.stop_reason
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    return whole


def test_a_message_with_a_thought_and_a_call_and_its_next_turn(server):
    with server.says(REPLY) as prompts:
        first = create(server, tools=[TOOL], system=[{"type": "text", "text": "Be brief."}])
        thought, text, call = first.content
        assert (thought.thinking, text.text, call.input) == (
            "Question: which?",
            "Looking.",
            {"path": "12"},
        )
        assert first.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": call.id, "is_error": True}
        result["content"] = [{"type": "text", "text": "No file"}, IMAGE]
        turns = [*ASK, {"role": "assistant", "content": first.content}]
        turns += [{"role": "user", "content": [result, {"type": "text", "text": "Go on"}]}]
        request = {"tools": [TOOL], "system": "Be brief."}
        usage = create(server, turns, **request).usage
    assert prompts[-1].startswith(prompts[0] + "Question: which?</think>Looking.<tool_call>")
    assert (
        "[tool]Error: No file\n[The tool also returned" in prompts[-1]
        and "[user]Go on" in prompts[-1]
    )
    count = server.claude.messages.count_tokens(
        model="tiny", messages=turns, **request
    ).input_tokens
    assert (
        usage.cache_read_input_tokens > 100
        and usage.cache_read_input_tokens + usage.input_tokens == count
    )


def test_stop_strings_wait_for_the_thought_to_end(server):
    with server.says("Question: a</think>\n\nAnswer.\n\nQuestion: b"):
        message = create(server, stop_sequences=["Question:", "\n\n"])
    assert (message.content[1].text, message.stop_reason, message.stop_sequence) == (
        "Answer.",
        "stop_sequence",
        "\n\n",
    )


def test_a_thought_ends_with_its_budget_or_never_begins(server):
    with server.says("x" * 60) as prompts:
        thought, text = create(server, thinking={"type": "enabled", "budget_tokens": 9}).content
        assert thought.thinking == "x" * 9 and set(text.text) == {"x"}
        assert create(server, thinking={"type": "disabled"}).content[0].text == "x" * 60
        reply = server.client.chat.completions.create(
            model="tiny",
            messages=ASK,
            extra_body={"thinking_token_budget": 9, "include_reasoning": False},
        )
    assert prompts[2].endswith("<think></think>")
    assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": text.text}


def test_a_prefilled_reply_and_one_that_is_cut_short(server):
    with server.says(REPLY) as prompts:
        assert (
            create(
                server, [*ASK, {"role": "assistant", "content": "It is"}], max_tokens=3
            ).stop_reason
            == "max_tokens"
        )
        length = len(server.steps.engine.tokenizer.encode(REPLY[: REPLY.index("12") + 1], False))
        cut = server.claude.messages.create(
            model="tiny", messages=ASK, tools=[TOOL], max_tokens=length
        )
    assert prompts[0].endswith("[assistant]It is")
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})


def test_anthropics_errors(server):
    for fields, error, words in [
        ({"model": "other"}, anthropic.NotFoundError, "ask for 'tiny'"),
        (
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            anthropic.BadRequestError,
            "only text",
        ),
        ({"system": "é" * 9000}, anthropic.BadRequestError, "prompt is too long"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "a"}]},
            anthropic.BadRequestError,
            "tools.0..type",
        ),
    ]:
        with pytest.raises(error, match=words) as caught:
            server.claude.messages.create(
                **{"model": "tiny", "max_tokens": 1, "messages": ASK} | fields
            )
        assert caught.value.body["type"] == "error" and caught.value.body["error"]["type"].endswith(
            "_error"
        )


def test_a_wrong_key(server):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.claude.with_options(api_key="wrong").messages.count_tokens(
            model="tiny", messages=ASK
        )


def test_ten_turns_hit_the_cache_though_a_billing_line_changes(server):
    turns, seen, hits = [*ASK], [], []
    with server.says(REPLY):
        for number in range(10):
            system = [
                f"x-anthropic-billing-header: cc_version=2; cch={number};",
                "Work well. " * 30,
            ]
            system = [{"type": "text", "text": each} for each in system]
            reply = server.claude.messages.create(
                model="tiny", max_tokens=300, system=system, messages=turns, tools=[TOOL]
            )
            hits.append(reply.usage.cache_read_input_tokens)
            seen.append(hits[-1] + reply.usage.input_tokens)
            result = {
                "type": "tool_result",
                "tool_use_id": reply.content[-1].id,
                "content": str(number) * 99,
            }
            turns += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": [result]},
            ]
    assert sum(hits[1:]) >= 0.98 * sum(seen[:-1])


def test_namespaces_and_custom_tools(server):
    inner = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: LINES"},
    }
    tools = [
        {"type": "namespace", "name": "mcp__files__", "description": "Files.", "tools": [inner]},
        patch,
    ]
    calls = [Call("mcp__files__read", {"path": "a"}), Call("patch", {"input": '+ "b"\n- c'})]
    with server.says("</think>" + QWEN.write(calls)) as prompts:
        events = list(
            server.client.responses.create(model="tiny", input=ASK, tools=tools, stream=True)
        )
        read, patched = events[-1].response.output
        image = {"type": "input_image", "image_url": "data:,"}
        results = [
            {"type": "function_call_output", "call_id": read.call_id, "output": [image]},
            {"type": "custom_tool_call_output", "call_id": patched.call_id, "output": "Done"},
        ]
        items = [*ASK, read.to_dict(), patched.to_dict(), *results]
        server.client.responses.create(model="tiny", input=items, tools=tools)
    assert (read.namespace, read.name, read.arguments) == ("mcp__files__", "read", '{"path": "a"}')
    assert (patched.type, patched.input) == ("custom_tool_call", '+ "b"\n- c')
    assert (
        "start: LINES" in prompts[0]
        and QWEN.write(calls[1:]) in prompts[1]
        and "input_image]" in prompts[1]
    )


def test_python_and_the_server_share_prompt_and_reply(server, model):
    with server.says(REPLY) as prompts, LLM(model, num_threads=1) as llm:
        [result] = llm.chat(ASK, SamplingParams(max_tokens=300), tools=CHAT_TOOLS)
        message = result.outputs[0].message
        turns = [*ASK, message, {"role": "tool", "content": "a"}]
        llm.chat(turns, tools=CHAT_TOOLS)
        reply = server.client.chat.completions.create(
            model="tiny", messages=turns, tools=CHAT_TOOLS
        )
    assert prompts[1] == prompts[2] and result.outputs[0].text == REPLY
    [theirs], [ours] = reply.choices[0].message.tool_calls, message["tool_calls"]
    assert (
        theirs.function.to_dict()
        == ours["function"]
        == {"name": "read", "arguments": '{"path": "12"}'}
    )


def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(server):
    odd = {"type": "string", "pattern": "^(?!x).*$", "format": "cuid", "title": "A"}
    function = {
        "name": "read",
        "parameters": SCHEMA | {"properties": {"path": odd}, "propertyNames": {"maxLength": 9}},
    }
    request = {"messages": ASK, "tools": [{"function": function}], "tool_choice": "required"}
    call = lambda: server.call("/v1/chat/completions", request, Authorization="Bearer unset")  # noqa: E731
    with server.says("</think>" + QWEN.write([Call("read", {"path": "a"})])):
        assert call()[1]["choices"][0]["finish_reason"] == "tool_calls"
        function["strict"] = True
        assert "at #: 'propertyNames' cannot be enforced" in call()[1]["error"]["message"]
        del function["parameters"]["propertyNames"]
        assert "at #/properties/path: 'pattern'" in call()[1]["error"]["message"]
        del odd["pattern"]
        assert call()[0] == 200


def test_other_servers_fields(server):
    def text(**fields):
        body = json.dumps({"prompt": "a \ud83d", "seed": 1} | fields).encode()
        return server.call("/v1/completions", body, Authorization="Bearer unset")[1]["choices"][0][
            "text"
        ]

    greedy = text(temperature=0, max_tokens=40)
    assert text(top_p=0, n_predict=40.0, prediction={"type": "content", "content": "b"}) == greedy
    assert (
        text(repeat_penalty=9, temperature=0, max_tokens=40)
        == text(repetition_penalty=9, temperature=0, max_tokens=40)
        != greedy
    )
    assert text(logit_bias=[[7, 100]]) == text(logit_bias={"7": 100})


def test_a_call_that_a_stop_string_cuts_is_not_reported_whole(server):
    with server.says(REPLY):
        request = {"model": "tiny", "messages": ASK, "tools": CHAT_TOOLS, "stop": "2"}
        assert server.client.chat.completions.create(**request).choices[0].finish_reason == "stop"


def test_anthropics_rarer_fields(server):
    assert [each.display_name for each in server.claude.models.list()] == ["tiny"]
    tool, thinking = TOOL | {"input_examples": [{"path": "a.py"}]}, {"type": "adaptive"}
    with server.says(REPLY) as prompts:
        message = create(server, tools=[tool], thinking=thinking | {"display": "omitted"})
    assert message.content[0].thinking == "" and "a.py" in prompts[0]
    with pytest.raises(anthropic.BadRequestError, match="cannot continue"):
        config = {"format": {"type": "json_schema", "schema": SCHEMA}}
        create(server, [*ASK, {"role": "assistant", "content": "{"}], output_config=config)
