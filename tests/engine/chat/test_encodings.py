"""Models with no template, against their makers' own libraries."""

import deepseek_recipe as recipe
import pytest
from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
from mistral_common.tokens.tokenizers.base import TokenizerVersion

from outrider import SamplingParams
from outrider.config.chat import ChatSettings
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.dialect import Dialect
from outrider.engine.tokenizer import Tokenizer
from outrider.loading.repository import Repository
from support import tiny_models
from support.helpers import cpu_llm

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "rain", "description": "É.", "parameters": PARAMETERS},
    }
]
CALL = {
    "id": "abcde1234",
    "type": "function",
    "function": {"name": "rain", "arguments": '{"city": "Oslo", "days": [1]}'},
}
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "Hm."},
    {"role": "user", "content": "Rain?"},
]
WORK = [
    *TALK,
    {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "Some"},
]
CASES = [(TALK[1:2], []), (TALK, []), (TALK[1:], TOOLS), (WORK, TOOLS)]


@pytest.fixture
def tokenizer(llama):
    tokenizer = Tokenizer(Repository(str(llama)))
    tokenizer.library.chat_template = None
    return tokenizer


@pytest.mark.parametrize(("messages", "tools"), CASES)
@pytest.mark.parametrize("effort", ["none", "low", "high", "max"])
def test_deepseek_v4(tokenizer, messages, tools, effort):
    own = {"thinking": {"type": "disabled"}} if effort == "none" else {"reasoning_effort": effort}
    request = {"model": "DeepSeek-V4-Pro", "messages": messages, "tools": tools or None} | own
    converted = recipe.ChatCompletionRequest(request).convert(recipe.ConversionOptions())
    expected = recipe.DeepseekV4Encoding().render_conversation(converted.conversation).prompt
    assert (
        Dialect(tokenizer, "deepseek_v4").render(Conversation(messages, tools, effort=effort))
        == expected
    )


def test_deepseek_v32(tokenizer):
    dialect = Dialect(tokenizer, "deepseek_v32")
    prompt = dialect.render(Conversation(WORK, TOOLS, thinks=True))
    assert dialect.tool_format.name == "deepseek_v32"
    assert prompt.partition("</functions>\n")[2] == (
        "<｜User｜>Hi<｜Assistant｜></think>Hello<｜end▁of▁sentence｜><｜User｜>Rain?<｜Assistant｜>"
        '<think>Ask.</think>\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="rain">\n'
        '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">[1]</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n<function_results>\n"
        "<result>Some</result>\n</function_results>\n\n<think>"
    )


@pytest.mark.parametrize(
    "name", ["v1", "v3", "v3-tekken", "v7", "v7-tekken", "v11-tekken", "v13-tekken"]
)
def test_mistral(tokenizer, name):
    version, unused = TokenizerVersion(name.partition("-")[0]), (False, False, False, None, False)
    source = generate_chat_template("tekken" not in name, version, *unused, True, None, None, None)
    theirs = Dialect(tokenizer, "", ChatSettings(source))
    tokenizer.library.chat_template = f"mistral-{name}"
    for messages, tools in CASES[: 2 if name == "v1" else None]:
        chat = Conversation(
            [{k: v for k, v in x.items() if "reason" not in k} for x in messages], tools
        )
        assert Dialect(tokenizer).render(chat) == theirs.render(chat)


def test_the_model_type_chooses(tmp_path):
    with cpu_llm(tiny_models.add_tokenizer(tiny_models.make("deepseek_v4", tmp_path), None)) as llm:
        [result] = llm.chat(TALK[1:2], SamplingParams(max_tokens=1))
    assert result.prompt == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"
