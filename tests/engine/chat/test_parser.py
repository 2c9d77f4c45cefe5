import json

import pytest

from outrider.engine.chat.formats import THINKING, TOOL_FORMATS
from outrider.engine.chat.formats.base import Call
from outrider.engine.chat.parser import Expectation, ReplyParser

THINK = THINKING["deepseek_r1"]
STATES = {"no": "is over", "maybe": "may begin", "already": "is open"}
TYPES = {"city": "string", "days": "integer", "note": ["string", "null"], "on": "boolean"}
TOOLS = {"weather": {"properties": {k: {"type": x} for k, x in TYPES.items()}}, "time": {}}
TRICKY = '{"city": "}</tool_call> \\" \\\\", "days": {"from": 1}}'
TWO_CALLS = [("call", "weather"), ("arguments", TRICKY), ("call", "time"), ("arguments", "{}")]
WRITTEN = {
    "hermes": (
        f'<tool_call>\n{{"name": "weather", "arguments": {TRICKY}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    ),
    "llama3_json": (
        f'{{"name": "weather", "parameters": {TRICKY}}}; {{"name": "time", "parameters": {{}}}}'
    ),
    "deepseek_v3": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{TRICKY}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>time\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek_v31": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{TRICKY}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>time<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
}


def parse(text, form=None, thinking="no", parallel=True, marks=THINK, end="stop"):
    """The parts of a reply, which have to be the same however it is cut up."""
    expected = Expectation(marks, STATES[thinking], form and TOOL_FORMATS[form][0], TOOLS, parallel)
    results = []
    for pieces in [[*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        parser, merged = ReplyParser(expected), []
        for number, piece in enumerate(pieces, start=1):
            for kind, part in parser.feed(piece, end if number == len(pieces) else None):
                if merged and merged[-1][0] == kind != "call":
                    part = merged.pop()[1] + part
                merged.append((kind, part))
        results.append(merged)
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize("form", WRITTEN)
def test_each_format_is_read_and_written(form):
    assert parse(WRITTEN[form], form) == TWO_CALLS
    assert parse(WRITTEN[form], form, parallel=False) == TWO_CALLS[:2]
    calls = [Call("weather", json.loads(TRICKY)), Call("time", {})]
    assert TOOL_FORMATS[form][0].write(calls) == WRITTEN[form]


@pytest.mark.parametrize("form", ["hermes", "deepseek_v3"])
def test_reasoning_then_content_then_calls(form):
    text = f"<think>\nA <tool_call>?\n</think>\n\nLet me look.\n\n{WRITTEN[form]}"
    before = [("reasoning", "A <tool_call>?"), ("content", "Let me look.")]
    assert parse(text, form, "maybe") == before + TWO_CALLS
    assert parse(text.removeprefix("<think>"), form, "already") == before + TWO_CALLS


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {}, "name": "time"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "time"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "time", "arguments": "{}"}'),
        ("hermes", '<tool_call>{"name":"time","arguments":{},"id":"}"}</tool_call>'),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "time", "parameters": {}}'),
        ("hermes", ' {"name": "time", "arguments": {}}'),
        ("hermes", '```json\n{\n  "name": "time",\n  "arguments": {}\n}\n```\n'),
        ("granite", '<tool_call>[{"arguments": {}, "name": "time"}]'),
        ("qwen3_coder", "<function=time>\n</function>\n</tool_call>"),
        ("mistral", "[TOOL_CALLS]time[CALL_ID]abc123XYZ[ARGS]{}"),
        (
            "kimi_k2",
            "<|tool_call_begin|> time:12 <|tool_call_argument_begin|> {} <|tool_call_end|>",
        ),
        ("pythonic", "<|python_start|>[time()]<|python_end|>"),
    ],
)
def test_liberties_that_models_take(form, text):
    assert parse(text, form) == TWO_CALLS[2:]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", 'As in:\n```json\n{"name": "Ada", "arguments": {}}\n```\n{"type": 1} and {'),
        ("hermes", 'It is:\n{"name": "time", "description": "A tool."}'),
        ("glm47", "Write <tool_call> and a name"),
        ("pythonic", "[print(1)] and [time(x)]"),
        (None, " " + WRITTEN["hermes"]),
        ("hermes", "  a < b, <tool_c and <think> \n"),
        ("hermes", "<tool_call> is a tag"),
        ("hermes", '<tool_call>\n{"name": 3}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "wea'),
        ("llama3_json", '{"name": "Ada", "parameters": {"age": 36}} is a record'),
        ("deepseek_v3", "<｜tool▁call▁begin｜>no call"),
    ],
)
def test_what_is_not_a_call_stays_content(form, text):
    assert parse(text, form, "maybe") == [("content", text)]


def test_text_and_arguments_are_passed_on_before_they_end():
    parser = ReplyParser(Expectation(THINK, "may begin", TOOL_FORMATS["hermes"][0]))
    assert parser.feed("<think>So") == [("reasoning", "So")]
    assert parser.feed("</think>Well <tool") == [("content", "Well")]
    begun = parser.feed('_call>{"name": "time", "arguments": {"zo')
    assert begun == [("call", "time"), ("arguments", '{"zo')]
    parser = ReplyParser(Expectation(None, "is over", TOOL_FORMATS["qwen3_coder"][0], TOOLS))
    parts = parser.feed("<tool_call>\n<function=weather>\n<parameter=city>\nOs")
    assert "".join(text for _, text in parts) == 'weather{"city": "Os'


def test_a_call_may_begin_before_the_thought_has_ended():
    text = f"Hm.\n{WRITTEN['hermes']}\n</think>"
    assert parse(text, "hermes", "already") == [("reasoning", "Hm."), *TWO_CALLS]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("city", " 007\n", " 007\n"),
        ("city", "a</parameter>b", "a</parameter>b"),
        ("days", " 3 ", 3),
        ("days", "many", "many"),
        ("days", "NaN", "NaN"),
        ("note", "None", None),
        ("note", "12", "12"),
        ("on", "True", True),
        ("other", "{'a': [true, None]}", {"a": [True, None]}),
    ],
)
def test_bare_values_get_their_types_from_the_schema(key, text, value):
    written = (
        f"<tool_call>\n<function=weather>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
    )
    assert json.loads(parse(written, "qwen3_coder")[1][1]) == {key: value}


def test_a_call_that_is_cut_short_is_not_made_to_look_whole():
    begun = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
    assert parse(begun, "glm47")[1][1] == '{"city": "Oslo"}'
    assert parse(begun, "glm47", end="length")[1][1] == '{"city": "Oslo"'


@pytest.mark.parametrize(
    ("form", "marks", "text"),
    [
        (
            "openai",
            "openai_gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
            "Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.time "
            "<|constrain|>json"
            "<|message|>{}",
        ),
        (
            "muse_glimmer",
            "muse_glimmer",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Wait.<|eom|>"
            "<|start|>"
            'assistant to=time<|message|><atem:function_calls>\n<atem:invoke name="time">\n'
            "</atem:invoke>\n</atem:function_calls>",
        ),
        (
            "kimi_k3",
            "kimi_k3",
            "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|>Wait.<|close|>response"
            '<|sep|><|open|>tools<|sep|><|open|>call tool="time" index="1"<|sep|>'
            "<|close|>call<|sep|>"
            "<|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        (
            "gemma4",
            "gemma4",
            "<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:time{}<tool_call|>",
        ),
    ],
)
def test_channels(form, marks, text):
    expected = [("reasoning", "Hm."), ("content", "Wait."), *TWO_CALLS[2:]]
    assert parse(text, form, "maybe", marks=THINKING[marks]) == expected
