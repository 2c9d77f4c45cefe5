"""How each family of models writes a tool call."""

import re
from dataclasses import dataclass

from outrider.server.settings import ToolFormatName

THINK, END_THINK = "<think>", "</think>"
MARKER = re.compile(r"(<[^<>]+>)")  # what a tokenizer may have as one token


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opener`, `head` with the name for NAME, the arguments in JSON, `tail`, `closer`.

    With no opener, calls can only be told from text by coming first.
    """

    opener: str
    head: str
    tail: str
    closer: str
    head_pattern: re.Pattern[str]  # the head with the liberties that models take
    before_calls: str = ""
    between_calls: str = "\n"
    after_calls: str = ""
    optional_prefix: str = ""

    @property
    def is_json(self) -> bool:
        """Whether the name and the arguments are together one JSON object."""
        return self.head.lstrip().startswith("{")

    def start_of_call(self, name: str) -> str:
        return self.opener + self.head.replace("NAME", name)

    def write(self, calls: list[tuple[str, str]]) -> str:
        each = (self.start_of_call(name) + text + self.tail + self.closer for name, text in calls)
        return self.before_calls + self.between_calls.join(each) + self.after_calls


_JSON_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


def _deepseek_marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_SEPARATOR = _deepseek_marker("tool sep")


def _deepseek(head: str, tail: str, between_calls: str) -> ToolFormat:
    either_head = (
        rf"\s*(?:function{_SEPARATOR}([^\s`{{]+)\s*```json|([^\s<]+){_SEPARATOR})\s*(?=\{{)"
    )
    return ToolFormat(
        _deepseek_marker("tool call begin"),
        head,
        tail,
        _deepseek_marker("tool call end"),
        re.compile(either_head),
        before_calls=_deepseek_marker("tool calls begin"),
        between_calls=between_calls,
        after_calls=_deepseek_marker("tool calls end"),
    )


TOOL_FORMATS: dict[ToolFormatName, ToolFormat] = {
    "hermes": ToolFormat(
        "<tool_call>", '\n{"name": "NAME", "arguments": ', "}\n", "</tool_call>", _JSON_HEAD
    ),
    "llama3_json": ToolFormat(
        "",
        '{"name": "NAME", "parameters": ',
        "}",
        "",
        _JSON_HEAD,
        between_calls="; ",
        optional_prefix="<|python_tag|>",
    ),
    "deepseek_v3": _deepseek(f"function{_SEPARATOR}NAME\n```json\n", "\n```", "\n"),
    "deepseek_v31": _deepseek(f"NAME{_SEPARATOR}", "", ""),
}


def format_of_template(template: str) -> ToolFormatName:
    if _SEPARATOR in template:
        return "deepseek_v3" if "```json" in template else "deepseek_v31"
    if "<|start_header_id|>" in template and "<tool_call>" not in template:
        return "llama3_json"
    return "hermes"
