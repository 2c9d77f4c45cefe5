"""How each family writes its thoughts and calls, under the names of vLLM's parsers."""

from dataclasses import replace

from outrider.engine.chat.formats.base import ToolFormat
from outrider.engine.chat.formats.gemma import GemmaCalls
from outrider.engine.chat.formats.json_calls import JsonCalls, JsonList, NamedJson
from outrider.engine.chat.formats.nested import NestedCalls
from outrider.engine.chat.formats.pythonic import PythonicCalls
from outrider.engine.chat.formats.tagged import TaggedCalls
from outrider.engine.chat.formats.thoughts import Thinking


def deepseek_marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _deepseek(head: str, tail: str, between: str) -> ToolFormat:
    calls, call = (
        [deepseek_marker(f"tool {what} {end}") for end in ("begin", "end")]
        for what in ("calls", "call")
    )
    heads = [
        call[0] + each.format(deepseek_marker("tool sep")) for each in (head, *_DEEPSEEK_HEADS)
    ]
    return NamedJson(
        before=calls[0],
        head=heads[0],
        other_heads=tuple(heads[1:]),
        tail=tail + call[1],
        between=between,
        after=calls[1],
    )


def _dsml(section: str) -> ToolFormat:
    mark = "\uff5cDSML\uff5c"
    return TaggedCalls(
        before=f"\n\n<{mark}{section}>\n",
        head=f'<{mark}invoke name="NAME">\n',
        argument=f'<{mark}parameter name="KEY" string="IS_STRING">VALUE</{mark}parameter>\n',
        tail=f"</{mark}invoke>\n",
        after=f"</{mark}{section}>",
    )


_DEEPSEEK_HEADS = ("function{}NAME\n```json\n", "NAME{}")
_LLAMA = JsonCalls(
    arguments_key="parameters", between="; ", aside="TEXT\n", ends=("<|eom_id|>", "<|eom|>")
)
_LLAMA = replace(_LLAMA, hidden=("<|python_tag|>", "<|python_start|>", "<|python_end|>"))
_MISTRAL_HEADS = ("[TOOL_CALLS]NAME[ARGS]", "[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]")
_QWEN = TaggedCalls(
    head="<tool_call>\n<function=NAME>\n",
    other_heads=("<function=NAME>",),  # Qwen3-Coder often leaves the outer tag out
    argument="<parameter=KEY>\nVALUE\n</parameter>\n",
    tail="</function>\n</tool_call>",
    between="\n",
)
_GLM = TaggedCalls(
    head="<tool_call>NAME\n",
    argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    tail="</tool_call>",
    between="\n",
    ends=("<|observation|>",),
)
_NEXT_MESSAGE = "<|start|>assistant"
_MUSE_CALL = '<atem:function_calls>\n<atem:invoke name="NAME">\n'

# A name may stand for several variants. The template chooses, or else the first holds.
TOOL_FORMATS: dict[str, list[ToolFormat]] = {
    "hermes": [JsonCalls(head="<tool_call>\n", tail="\n</tool_call>", between="\n")],
    "llama3_json": [_LLAMA],
    "granite": [
        JsonList(before="<|tool_call|>[", other_heads=("<tool_call>[",), hidden=("<|/tool_call|>",))
    ],
    "nemotron_json": [JsonList(before="<TOOLCALL>[", after="]</TOOLCALL>")],
    "mistral": [
        *(NamedJson(head=each, other_heads=_MISTRAL_HEADS, ids="short") for each in _MISTRAL_HEADS),
        *(JsonList(before=each, ids="short") for each in ("[TOOL_CALLS][", "[TOOL_CALLS] [")),
    ],
    "deepseek_v3": [_deepseek(_DEEPSEEK_HEADS[0], "\n```", "\n")],
    "deepseek_v31": [_deepseek(_DEEPSEEK_HEADS[1], "", "")],
    "deepseek_v32": [_dsml("function_calls")],
    "deepseek_v4": [_dsml("tool_calls")],
    "kimi_k2": [
        NamedJson(
            before="<|tool_calls_section_begin|>",
            head="<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
            other_heads=("<|tool_call_begin|>NAME:INDEX<|tool_call_argument_begin|>",),
            tail="<|tool_call_end|>",
            after="<|tool_calls_section_end|>",
            ids="named",
        )
    ],
    "openai": [
        NamedJson(
            head="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
            other_heads=(
                " to=functions.NAME<|channel|>WORDS<|message|>",
                "<|channel|>commentary to=functions.NAME WORDS<|message|>",
                "<|channel|>analysis to=functions.NAME WORDS<|message|>",
            ),
            between=None,
            aside=f"<|channel|>commentary<|message|>TEXT<|end|>{_NEXT_MESSAGE}",
            ends=("<|call|>", "<|return|>"),
        )
    ],
    "qwen3_coder": [
        _QWEN,
        replace(_QWEN, between=""),
        replace(_QWEN, argument="<parameter=KEY>VALUE</parameter>\n", between=""),
    ],
    "glm45": [_GLM],
    "glm47": [
        replace(_GLM, head="<tool_call>NAME", argument=_GLM.argument.replace("\n", ""), between="")
    ],
    "minimax_m2": [
        TaggedCalls(
            before="<minimax:tool_call>\n",
            head='<invoke name="NAME">\n',
            argument='<parameter name="KEY">VALUE</parameter>\n',
            tail="</invoke>\n",
            after="</minimax:tool_call>",
        )
    ],
    "minimax_m3": [NestedCalls.with_prefix("]<]minimax[>[")],
    "kimi_k3": [
        TaggedCalls(
            before="<|close|>response<|sep|><|open|>tools<|sep|>",
            head='<|open|>call tool="NAME" index="INDEX"<|sep|>',
            argument='<|open|>argument key="KEY" type="TYPE"<|sep|>VALUE<|close|>argument<|sep|>',
            tail="<|close|>call<|sep|>",
            after="<|close|>tools<|sep|><|close|>message<|sep|>",
            first_index=1,
        )
    ],
    "muse_glimmer": [
        TaggedCalls(
            head=f" to=NAME<|message|>{_MUSE_CALL}",
            other_heads=(_MUSE_CALL, '<atem:invoke name="NAME">'),
            argument='<atem:parameter name="KEY">VALUE</atem:parameter>\n',
            tail="</atem:invoke>\n</atem:function_calls>",
            between=f"<|eom|>{_NEXT_MESSAGE}",
            aside=f" to=user<|message|>TEXT<|eom|>{_NEXT_MESSAGE}",
        )
    ],
    "gemma4": [
        GemmaCalls(head="<|tool_call>call:NAME", tail="<tool_call|>", ends=("<|tool_response>",))
    ],
    "olmo3": [PythonicCalls(before="<function_calls>", between="\n", after="</function_calls>")],
    "pythonic": [
        PythonicCalls(before="[", between=", ", after="]", hidden=_LLAMA.hidden, is_marked=False)
    ],
}

THINKING: dict[str, Thinking] = {
    "openai_gptoss": Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        after=_NEXT_MESSAGE,
        before_answer="<|channel|>final<|message|>",
        hidden=("<|channel|>commentary<|message|>", "<|channel|>final WORDS<|message|>"),
        recurs=True,
    ),
    "muse_glimmer": Thinking(
        " to=self<|message|>",
        "<|eom|>",
        after=_NEXT_MESSAGE,
        before_answer=" to=user<|message|>",
        hidden=("<|message|>",),
        recurs=True,
    ),
    "kimi_k3": Thinking(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        after="<|open|>response<|sep|>",
        after_answer="<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    "gemma4": Thinking("<|channel>thought\n", "<channel|>"),
    "minimax_m3": Thinking("<mm:think>", "</mm:think>"),
    "mistral": Thinking("[THINK]", "[/THINK]", is_inline=True),
    "deepseek_r1": Thinking("<think>", "</think>"),
}
