"""Whatever clients send reaches the prompt, on templates as particular as published ones."""

import json
import os
import re
from pathlib import Path

import pytest

from outrider.config.chat import ChatSettings
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.dialect import Dialect
from outrider.engine.chat.parser import ReplyParser, as_message
from outrider.engine.tokenizer import Tokenizer
from outrider.loading.repository import Repository

ARGUMENTS = [{"on": True, "text": ' a\n"b" <c>'}, {}]
PARAMETERS = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "text": {"type": "string"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "first", "description": "A.", "parameters": PARAMETERS},
    },
    {"type": "function", "function": {"name": "second"}},
]
CALLS = [
    {
        "id": f"call_{n:024}",
        "function": {"name": x["function"]["name"], "arguments": json.dumps(own)},
    }
    for n, (x, own) in enumerate(zip(TOOLS, ARGUMENTS))
]
ROLES = "system developer user user assistant tool tool user assistant assistant developer user"
TURNS = [{"role": role, "content": f"words{n:02}"} for n, role in enumerate(ROLES.split())]
TURNS[4] |= {"tool_calls": CALLS, "reasoning_content": "Hm."}
TURNS[5]["tool_call_id"], TURNS[6]["tool_call_id"] = (each["id"] for each in CALLS)

CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"


def template(check="", shown="true", text="m.content", calls="m.tool_calls", call=CALL):
    return (
        "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}"
        f"{{% if {check or 'false'} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
        f"{{% if {shown} %}}"
        f"[{{{{ m.role }}}}]{{{{ {text} }}}}{{% for c in {calls} %}}{call}{{% endfor %}}</s>"
        "{% endif %}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )


PARTICULAR = {
    "easy": template(),
    "one system": template("m.role == 'system' and not loop.first"),
    "drops later systems": template(shown="m.role != 'system' or loop.first"),
    "no system": template("m.role == 'system'"),
    "alternates": template(
        "(m.role == 'user') != loop.index is odd or m.role not in ('user', 'assistant')"
    ),
    "drops results": template(shown="m.role != 'tool'"),
    "no user after a result": template(
        "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"
    ),
    "drops text beside calls": template(text="'' if m.tool_calls else m.content"),
    "drops further calls": template(calls="(m.tool_calls or [])[:1]"),
    "needs descriptions": "{% for t in tools or [] %}{{ t.function.description + '.' }}{% endfor %}"
    + template(),
    "short ids": template(
        "m.role == 'tool' and m.tool_call_id | length != 9",
        call="[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
    ),
}
# Published templates are others' work. llama.cpp's source has them, in models/templates.
FAMILIES = "GLM|SmolLM|Kimi|MiMo|MiniMax-M[23]|[Mm]istral|Nemo|Hermes|Qwen(-Q|3-C|3.5)|Step"
FAMILIES += "|^deepseek|google-gemma|granite|meta-llama|Phi|muse-g|gpt-oss"
FOLDER = Path(os.environ.get("OUTRIDER_TEMPLATES", "/nowhere"))
PUBLISHED = {x.stem: x.read_text() for x in FOLDER.glob("*.jinja") if re.search(FAMILIES, x.name)}
# These open a thought that they leave out of an earlier turn, or move the system message.
UNSTEADY = "QwQ|R1-Distill|Nano-v2|Mistral-Nemo"


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Tokenizer(Repository(str(llama)))


def dialect_of(tokenizer, source, **settings):
    return Dialect(tokenizer, "", ChatSettings(source, **settings))


@pytest.mark.parametrize("name", PARTICULAR | PUBLISHED)
def test_nothing_is_lost_and_calls_parse_back(tokenizer, name):
    dialect = dialect_of(tokenizer, (PARTICULAR | PUBLISHED)[name])
    chats = [Conversation(TURNS[:count], TOOLS, thinks=True) for count in (4, 7, None)]
    first, second, whole = map(dialect.render, chats)
    assert all(whole.count(each["content"]) == 1 for each in TURNS)
    assert second.startswith(first) or re.search(UNSTEADY, name)
    reply, expected = second[second.index("words03") :], dialect.expectation(chats[0], "")
    for pieces in ([reply], reply):
        parser = ReplyParser(expected)
        message = as_message([x for y in pieces for x in parser.feed(y)] + parser.feed("", "stop"))
        calls = [each["function"] for each in message["tool_calls"]]
        assert [(x["name"], json.loads(x["arguments"])) for x in calls] == [
            *zip(("first", "second"), ARGUMENTS)
        ]


@pytest.mark.parametrize("name", PARTICULAR | PUBLISHED)
def test_a_cut_off_call_and_half_an_emoji_can_be_sent_back(tokenizer, name):
    call = {"id": "a", "function": {"name": "first", "arguments": '{"text": "unfini'}}
    turns = [
        TURNS[2],
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "user", "content": "On \ud83d"},
    ]
    prompt = dialect_of(tokenizer, (PARTICULAR | PUBLISHED)[name]).render(
        Conversation(turns, TOOLS)
    )
    assert "unfini" in prompt and "On \ufffd" in prompt


def test_results_are_put_in_the_order_of_their_calls(tokenizer):
    dialect = dialect_of(tokenizer, template())
    swapped = [*TURNS[:5], TURNS[6], TURNS[5]]
    assert dialect.render(Conversation(swapped, TOOLS)) == dialect.render(
        Conversation(TURNS[:7], TOOLS)
    )


def test_an_unknown_format_gets_a_warning(tokenizer, caplog):
    assert dialect_of(tokenizer, template()).tool_format.name == "hermes" and not caplog.text
    odd = template(call="CALL {{ c.function.name }} WITH {{ c.function.arguments | tojson }}")
    assert dialect_of(tokenizer, odd, tool_format="mimo").tool_format.name == "qwen3_coder"
    assert not caplog.text
    assert dialect_of(tokenizer, odd).tool_format.name == "hermes" and "is not known" in caplog.text


@pytest.mark.parametrize(
    ("ending", "asked", "state"),
    [
        ("", "Hi", "may begin"),
        ("", "What is <think>?", "may begin"),
        ("<think>\n", "What is </think>?", "is open"),
        ("<think>\nOkay, so", "Hi", "is open"),
        ("<think>\n\n</think>\n\n", "Hi", "is over"),
    ],
)
def test_a_thoughts_state_follows_the_prompt(tokenizer, ending, asked, state):
    dialect = dialect_of(
        tokenizer, "{# <think> #}{{ messages[0].content }}A:" + f"{{{{ {ending!r} }}}}"
    )
    chat = Conversation([{"role": "user", "content": asked}])
    assert dialect.expectation(chat, dialect.render(chat)).thought == state


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("{{ '<think></think>' if enable_thinking is false }}", "<think></think>"),
        ("<think>", "<think></think>"),
        ("{# <think> #}", "<think></think>"),
        ("{{ '<think>' if thinking }}", ""),
    ],
)
def test_no_effort_means_no_thought(tokenizer, ending, expected):
    dialect = dialect_of(tokenizer, "{{ messages[0].content }}" + ending)
    assert dialect.render(Conversation([TURNS[2]], effort="none")) == "words02" + expected


def test_an_effort_that_the_template_refuses_becomes_the_nearest(tokenizer):
    source = (
        "{{ reasoning_effort if reasoning_effort in ('low', 'high') else raise_exception('no') }}"
    )
    dialect = dialect_of(tokenizer, source)
    found = [
        dialect.render(Conversation([TURNS[2]], effort=x)) for x in ("minimal", "medium", "max")
    ]
    assert found == ["low", "high", "high"]
