"""Tools, reasoning and structured output, through chat and through /v1/responses."""

import json
import re
from typing import Literal

import pydantic
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from outrider.engine.chat.formats import TOOL_FORMATS
from outrider.engine.chat.formats.base import Call
from support import tiny_models


class Weather(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Lima"]
    metric: bool


FUNCTIONS = [{"name": "weather", "parameters": Weather.model_json_schema()}, {"name": "time"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
OSLO = '{"city": "Oslo", "metric": true}'
CALLS = [("weather", OSLO), ("time", "{}")]
OBJECTS = [Call(name, json.loads(text)) for name, text in CALLS]
SCRIPT = "Let me look.\n" + TOOL_FORMATS["hermes"][0].write(OBJECTS)
ASK = [{"role": "user", "content": SCRIPT}]
TOOL_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}"
    "[{{ m.role }}] {{ m.content }}{% if 'tool_calls' in m %}{% for c in m.tool_calls %}"
    "CALL{% endfor %}{% endif %}{% endfor %}"
)


def scripted(offline, text):
    """A grammar leaves the model a choice of this text or a call, and the bias decides it."""
    opening = offline.get_tokenizer().convert_tokens_to_ids("<")
    return {"structured_outputs": {"choice": [text]}, "logit_bias": {opening: -100}}


def both_ways(client, **request):
    """The reply, which has to be the same streamed."""
    request = {"model": "tiny", "messages": ASK, "seed": 3, "max_tokens": 400} | request
    [whole] = client.chat.completions.create(**request).choices
    content, reasoning, calls = "", "", []
    for chunk in client.chat.completions.create(**request, stream=True):
        [choice] = chunk.choices
        content += choice.delta.content or ""
        reasoning += getattr(choice.delta, "reasoning_content", "")
        for call in choice.delta.tool_calls or ():
            if call.id:
                calls.append((call.function.name, ""))
            calls[call.index] = calls[call.index][0], calls[call.index][1] + call.function.arguments
    message = whole.message
    assert (content, reasoning) == (message.content or "", getattr(message, "reasoning", ""))
    assert calls == [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
    assert choice.finish_reason == whole.finish_reason
    return whole, calls


def with_markers(folder, markers):
    """A model whose markers are single tokens, as in the real ones."""
    tiny_models.add_tokenizer(tiny_models.make("llama", folder, vocab_size=528))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(m, special="end" in m) for m in dict.fromkeys(markers)])
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_two_calls_with_text_before_them(client, offline, accepts_drafts):
    choice, calls = both_ways(client, tools=TOOLS, extra_body=scripted(offline, SCRIPT))
    assert (choice.message.content, calls) == ("Let me look.", CALLS)
    assert choice.finish_reason == "tool_calls"
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_tool_choice_none_leaves_text_alone(client, offline):
    extras = scripted(offline, SCRIPT)
    choice, calls = both_ways(client, tools=TOOLS, tool_choice="none", extra_body=extras)
    assert (choice.message.content, calls, choice.finish_reason) == (SCRIPT, [], "stop")


def test_a_named_tool_is_called_once(client, accepts_drafts):
    choice, [(name, arguments)] = both_ways(client, tools=TOOLS, tool_choice=TOOLS[0])
    assert (name, choice.message.content) == ("weather", None)
    assert Weather.model_validate_json(arguments)


@pytest.mark.parametrize("form", ["hermes", "llama3_json", "deepseek_v31", "glm47"])
def test_required_calls_follow_free_reasoning(start_server, tmp_path, form):
    markers = ["<think>", "</think>", *re.findall("<[^<>]+>", TOOL_FORMATS[form][0].write(OBJECTS))]
    tokenizer = with_markers(tmp_path, markers)
    template = tiny_models.CHAT_TEMPLATE + "<think>\n"
    server = start_server(tmp_path, chat_template=template, tool_call_parser=form)
    endings = ["</think>", TOOL_FORMATS[form][0].after or "</s>"]
    bias = dict.fromkeys(tokenizer.convert_tokens_to_ids(endings), 4)
    choice, calls = both_ways(server.client, tools=TOOLS, tool_choice="required", logit_bias=bias)
    assert choice.message.reasoning
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    for name, arguments in calls:
        assert Weather.model_validate_json(arguments) if name == "weather" else arguments == "{}"
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.parametrize("single_tokens", [False, True])
def test_a_schema_binds_only_the_answer(start_server, tmp_path, single_tokens):
    tokenizer = with_markers(tmp_path, ["<think>", "</think>"] if single_tokens else [])
    server = start_server(tmp_path, reasoning_parser="qwen3")
    bias = {tokenizer.encode("<think>")[1]: 100 if single_tokens else 9}
    bias |= {tokenizer.convert_tokens_to_ids("</think>"): 4} if single_tokens else {}
    choice, _ = both_ways(
        server.client,
        logit_bias=bias,
        max_tokens=300,
        extra_body={"guided_json": FUNCTIONS[0]["parameters"]},
    )
    assert choice.message.reasoning
    if single_tokens:
        assert Weather.model_validate_json(choice.message.content)
    else:  # a random model never spells out the end of its thought
        assert (choice.message.content, choice.finish_reason) == (None, "length")


def test_a_forced_call_invents_no_arguments(client):
    open_ended = {"name": "lamp", "parameters": {"properties": {"on": {"type": "boolean"}}}}
    tool = {"type": "function", "function": open_ended}
    for seed in range(4):
        _, [(_, arguments)] = both_ways(client, tools=[tool], tool_choice=tool, seed=seed)
        assert json.loads(arguments).keys() <= {"on"}


def test_gbnf_works_in_chat(client):
    choice, _ = both_ways(client, extra_body={"guided_grammar": 'root ::= "{" [a-c]{2} "}"'})
    assert re.fullmatch(r"\{[a-c]{2}\}", choice.message.content)


def test_the_sdk_parses_structured_output(client, accepts_drafts):
    reply = client.chat.completions.parse(model="tiny", messages=ASK, response_format=Weather)
    assert isinstance(reply.choices[0].message.parsed, Weather)
    response = client.responses.parse(model="tiny", input=SCRIPT, text_format=Weather)
    assert isinstance(response.output_parsed, Weather)


@pytest.mark.parametrize(
    "writes_call",
    [
        pytest.param(None, id="template without tools"),
        pytest.param("{{ c.function.arguments | tojson }}", id="arguments as an object"),
        pytest.param("{{ '' + c.function.arguments }}", id="arguments as text"),
        pytest.param("{{ c.function.arguments }}", id="arguments as they come"),
        pytest.param("{{ c.function.arguments if m.content is none }}", id="only with no content"),
        pytest.param(
            "{{ c.function.arguments | tojson if loop.first else raise_exception('one only') }}",
            id="one call a turn",
        ),
    ],
)
def test_history_reaches_the_prompt_encoded_once(start_server, llama, writes_call):
    template = writes_call and TOOL_TEMPLATE.replace("CALL", "{{ c.function.name }}" + writes_call)
    server = start_server(llama, chat_template=template)
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
    for content in ({}, {"content": None}, {"content": ""}, {"content": "Looking."}):
        messages = [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "tool_calls": [call, call], **content},
            {"role": "tool", "tool_call_id": "c1", "content": "Rain."},
        ]
        body = {"messages": messages, "tools": TOOLS, "max_tokens": 1, "return_token_ids": True}
        ids = server.call("/v1/chat/completions", body)[1]["prompt_token_ids"]
        prompt = server.call("/detokenize", {"tokens": ids})[1]["prompt"]
        assert prompt.count(OSLO) == 2 and "Rain." in prompt and "time" in prompt


def test_a_response_is_the_chat_reply(client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    shared = {"model": "tiny", "temperature": 0}
    chat = client.chat.completions.create(messages=messages, max_tokens=9, **shared)
    response = client.responses.create(
        instructions="Be brief.", input="Hi", max_output_tokens=9, store=False, **shared
    )
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_streamed_response_and_its_next_turn(start_server, llama, offline):
    server = start_server(llama, reasoning_parser="qwen3")
    request = {"model": "tiny", "tools": [*FLAT_TOOLS, {"type": "web_search"}]}
    extras = scripted(offline, SCRIPT)
    with server.client.responses.stream(input=ASK, extra_body=extras, **request) as stream:
        seen = list(stream)
        response = stream.get_final_response()
    message, *calls = response.output
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert message.content[0].text == "Let me look."
    assert [(call.name, call.arguments) for call in calls] == CALLS
    deltas = [e.delta for e in seen if e.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == OSLO + "{}"
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls
    ]
    items = [*ASK, *(item.to_dict() for item in response.output), *results]
    second = server.client.responses.create(input=items, max_output_tokens=1, **request)
    turn = [{"role": "assistant", "content": SCRIPT.replace("\n", "", 1)}]
    same = {"messages": ASK + turn + [{"role": "tool", "content": "ok"}] * 2, "tools": TOOLS}
    assert second.usage.input_tokens == server.call("/tokenize", same)[1]["count"]


def test_a_response_reports_its_reasoning(start_server, tmp_path):
    tokenizer = with_markers(tmp_path, ["<think>", "</think>"])
    server = start_server(tmp_path, chat_template=tiny_models.CHAT_TEMPLATE + "<think>")
    bias = {tokenizer.convert_tokens_to_ids("</think>"): 4}
    extras = {"seed": 3, "logit_bias": bias, "guided_choice": ["y"]}
    with server.client.responses.stream(model="tiny", input="Hi", extra_body=extras) as stream:
        deltas = [e.delta for e in stream if e.type == "response.reasoning_text.delta"]
        response = stream.get_final_response()
    assert (response.output[0].content[0].text, response.output_text) == ("".join(deltas), "y")
    usage = response.usage  # after the thought come at most two newlines, "y" and the end
    assert 2 <= usage.output_tokens - usage.output_tokens_details.reasoning_tokens <= 4
