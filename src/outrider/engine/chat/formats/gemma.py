"""Gemma 4's calls: like JSON, but with bare keys, and strings between special tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import regex

from outrider.engine.chat.formats.base import Call, Calls, Function, ToolFormat, stream_string
from outrider.engine.chat.members import Member, bare_rule, members_of
from outrider.engine.chat.rules import Rules
from outrider.engine.chat.scanner import GAP, Match, Reading, Sink
from outrider.engine.chat.values import Json, Schema, to_json, typed

QUOTE = '<|"|>'
_TOKEN = (
    rf"{GAP}(?:(?P<quote>{regex.escape(QUOTE)})|(?P<sign>[][{{}},:])"
    r"|(?P<word>[^][{},:<\s][^][{},:<]{0,255})(?=(?P<next>[]},:])))"
)
DEEPEST_RULE = 6  # a schema may refer to itself, so any value will do below this


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(ToolFormat):
    @property
    def arguments_start(self) -> str:
        return r"\{"

    def read_call(self, head: Match, calls: Calls, text: Sink) -> Reading[bool]:
        if not (sink := calls.begin(head["name"])):
            text(head[0])
            return False
        scanner, depth = calls.scanner, 0
        while token := (yield from scanner.skip(_TOKEN)):
            if token["quote"]:
                yield from stream_string(sink, partial(scanner.until, regex.escape(QUOTE)))
            elif word := (token["word"] or "").strip():
                sink(to_json(word.strip('"') if token["next"] == ":" else typed(word, set())))
            else:
                sink(token["sign"] + " " * (token["sign"] in ",:"))
                depth += (token["sign"] in "{[") - (token["sign"] in "]}")
                if depth == 0:
                    break
        return True

    def write_arguments(self, call: Call) -> str:
        return _written(call.arguments)

    def arguments_rule(self, function: Function, rules: Rules) -> str:
        return _object_rule(function.parameters, function.parameters, rules, 0)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else to_json(value)


def _object_rule(schema: Json, root: Json, rules: Rules, depth: int) -> str:
    """In the order of the keys, as the template shows them to the model."""
    if (members := members_of(schema, root)) is None:
        pair = f'/[a-zA-Z0-9_-]{{1,64}}/ ":" {_any_rule(rules)}'
        return rules.rule(f'"{{" ({rules.repeated(pair, ",")})? "}}"')
    first = later = '"}"'  # what may follow if no member has come yet, and if one has
    for member in sorted(members, key=lambda each: each.key, reverse=True):
        pair = f"{rules.literal(member.key + ':')} {_value_rule(member, rules, depth)} {later}"
        first = rules.rule(pair + ("" if member.is_required else f" | {first}"))
        later = rules.rule(f'"," {pair}' + ("" if member.is_required else f" | {later}"))
    return f'"{{" {first}'


def _value_rule(member: Member, rules: Rules, depth: int) -> str:
    if depth > DEEPEST_RULE or not member.schema.types():
        return _any_rule(rules)
    options, root = [], member.schema.root
    for kind, schema in member.by_type():
        if kind == "object":
            options.append(_object_rule(schema, root, rules, depth + 1))
        elif kind == "array":
            item = _value_rule(Member("", Schema(schema, root).item()), rules, depth + 1)
            least, most = schema.get("minItems", 0), schema.get("maxItems")
            more = (
                f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
                if most != 1
                else ""
            )
            options.append(
                '"[]"' if most == 0 else f'"[" ({item} {more}){"" if least else "?"} "]"'
            )
        else:
            quote = QUOTE * (kind == "string")
            options.append(f"{rules.literal(quote)} {bare_rule(kind, schema, quote, rules)}")
    return rules.rule(" | ".join(options))


def _any_rule(rules: Rules) -> str:
    scalar = rules.json({"type": ["number", "boolean", "null"]})
    pair = '/[a-zA-Z0-9_-]{1,64}/ ":" any_value'
    nested = (
        f'"[" ({rules.repeated("any_value", ",")})? "]" | "{{" ({rules.repeated(pair, ",")})? "}}"'
    )
    return rules.rule(
        f"{scalar} | {rules.literal(QUOTE)} {rules.through(QUOTE)} | {nested}", name="any_value"
    )
