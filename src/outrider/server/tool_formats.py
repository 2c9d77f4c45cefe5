"""How each family of models writes a tool call."""

import re
from dataclasses import dataclass

from outrider.server.settings import ToolFormatName

THINK, END_THINK = "<think>", "</think>"
MARKER = re.compile(r"(<[^<>]+>)")  # what a tokenizer may have as one token


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opener`, `header` with its name for NAME, JSON arguments, `tail`, `closer`.

    With no opener, calls can only be told from text by coming first.
    """

    opener: str
    header: str
    tail: str
    closer: str
    header_pattern: re.Pattern[str]  # `header`, with the variations that models write
    before_calls: str = ""
    between_calls: str = "\n"
    after_calls: str = ""
    optional_prefix: str = ""

    @property
    def is_json(self) -> bool:
        """Whether the name and the arguments are together one JSON object."""
        return self.header.lstrip().startswith("{")

    def start_of_call(self, name: str) -> str:
        return self.opener + self.header.replace("NAME", name)

    def write(self, calls: list[tuple[str, str]]) -> str:
        each = (self.start_of_call(name) + text + self.tail + self.closer for name, text in calls)
        return self.before_calls + self.between_calls.join(each) + self.after_calls


_JSON_HEADER = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


def _deepseek_marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_SEPARATOR = _deepseek_marker("tool sep")


def _deepseek(header: str, tail: str, between_calls: str) -> ToolFormat:
    either_header = (
        rf"\s*(?:function{_SEPARATOR}([^\s`{{]+)\s*```json|([^\s<]+){_SEPARATOR})\s*(?=\{{)"
    )
    return ToolFormat(
        _deepseek_marker("tool call begin"),
        header,
        tail,
        _deepseek_marker("tool call end"),
        re.compile(either_header),
        before_calls=_deepseek_marker("tool calls begin"),
        between_calls=between_calls,
        after_calls=_deepseek_marker("tool calls end"),
    )


TOOL_FORMATS: dict[ToolFormatName, ToolFormat] = {
    "hermes": ToolFormat(
        "<tool_call>", '\n{"name": "NAME", "arguments": ', "}\n", "</tool_call>", _JSON_HEADER
    ),
    "llama3_json": ToolFormat(
        "",
        '{"name": "NAME", "parameters": ',
        "}",
        "",
        _JSON_HEADER,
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
