"""Calls as Python writes them, with keyword arguments."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property

from outrider.engine.chat.formats.base import Call, Calls, Function, ToolFormat, pattern_of
from outrider.engine.chat.members import members_of
from outrider.engine.chat.rules import Rules
from outrider.engine.chat.scanner import GAP, Match, Reading, Sink
from outrider.engine.chat.values import python_expression, python_value, to_json

_STRING_OR_KEY = re.compile(
    r""""(?:[^"\\]|\\.)*+"|\'(?:[^\'\\]|\\.)*+\'|(?<![\w-])(?P<key>[\w-]++)\s*=""", re.DOTALL
)


@dataclass(frozen=True, kw_only=True)
class PythonicCalls(ToolFormat):
    head: str = "NAME"

    @property
    def arguments_start(self) -> str:
        return r"\("

    @cached_property
    def opening(self) -> str:
        return pattern_of(self.before) + GAP + self._any_head

    def read_call(self, head: Match, calls: Calls, text: Sink) -> Reading[bool]:
        pieces: list[str] = []
        yield from calls.scanner.bracketed(pieces.append, "()", "'\"")
        try:
            arguments = _keywords("".join(pieces))
        except ValueError:
            arguments = None
        if arguments and (sink := calls.begin(head["name"])):
            sink(arguments)
            return True
        text(head[0] + "".join(pieces))
        return False

    def write_arguments(self, call: Call) -> str:
        return f"({', '.join(f'{key}={to_json(value)}' for key, value in call.arguments.items())})"

    def arguments_rule(self, function: Function, rules: Rules) -> str:
        first = later = '")"'  # what may follow if no argument has come yet, and if one has
        for member in reversed(members_of(function.parameters) or []):
            values = " | ".join(rules.json(schema) for _, schema in member.by_type())
            pair = f"{rules.literal(member.key + '=')} ({values}) {later}"
            first = rules.rule(pair + ("" if member.is_required else f" | {first}"))
            later = rules.rule(f'", " {pair}' + ("" if member.is_required else f" | {later}"))
        return f'"(" {first}'


def _keywords(text: str) -> str | None:
    # A parameter may be called `from`, or `-n`, so keys are made Python's own first.
    keys: list[str] = []

    def rename(found: re.Match[str]) -> str:
        keys.extend(filter(None, [found["key"]]))
        return f"_{len(keys)}=" if found["key"] else found[0]

    call = python_expression("f" + _STRING_OR_KEY.sub(rename, text))
    if not isinstance(call, ast.Call) or call.args or len(call.keywords) != len(keys):
        return None
    return to_json({key: python_value(each.value) for key, each in zip(keys, call.keywords)})
