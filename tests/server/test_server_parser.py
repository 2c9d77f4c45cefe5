import pytest

from outrider.server.reply_parser import Expectation, ReplyParser
from outrider.server.tool_formats import TOOL_FORMATS, format_of_template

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


def parse(text, form=None, thinking="no", parallel=True):
    """The parts of a reply, which have to be the same however it is cut up."""
    expected = Expectation(thinking, TOOL_FORMATS.get(form), {"weather", "time"}, parallel)
    results = []
    for pieces in [[*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        parser, merged = ReplyParser(expected), []
        for number, piece in enumerate(pieces, start=1):
            for kind, part in parser.feed(piece, is_last=number == len(pieces)):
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
    assert TOOL_FORMATS[form].write([("weather", TRICKY), ("time", "{}")]) == WRITTEN[form]
    assert format_of_template("<|start_header_id|>" + WRITTEN[form]) == form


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
    ],
)
def test_liberties_that_models_take(form, text):
    assert parse(text, form) == TWO_CALLS[2:]


@pytest.mark.parametrize(
    ("form", "text"),
    [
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
    parser = ReplyParser(Expectation("maybe", TOOL_FORMATS["hermes"]))
    assert parser.feed("<think>So", False) == [("reasoning", "So")]
    assert parser.feed("</think>Well <tool", False) == [("content", "Well")]
    begun = parser.feed('_call>{"name": "time", "arguments": {"zo', False)
    assert begun == [("call", "time"), ("arguments", '{"zo')]
