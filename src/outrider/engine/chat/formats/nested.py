"""MiniMax-M3's calls: XML all the way down, with a special token before each tag."""

from dataclasses import dataclass
from typing import Any, Self

import regex

from outrider.engine.chat.formats.base import Call, Calls, Function, ObjectWriter, ToolFormat
from outrider.engine.chat.members import Member, bare_rule, members_of
from outrider.engine.chat.rules import Rules
from outrider.engine.chat.scanner import GAP, Match, Reading, Scanner, Sink
from outrider.engine.chat.values import Json, Schema, bare, to_json, typed

DEEPEST = 32  # of what is read
DEEPEST_RULE = 6  # a schema may refer to itself


@dataclass(frozen=True, kw_only=True)
class NestedCalls(ToolFormat):
    prefix: str

    @classmethod
    def with_prefix(cls, prefix: str) -> Self:
        return cls(
            prefix=prefix,
            before=f"{prefix}<tool_call>\n",
            head=f'{prefix}<invoke name="NAME">',
            tail=f"{prefix}</invoke>\n",
            after=f"{prefix}</tool_call>",
        )

    @property
    def arguments_start(self) -> str:
        return regex.escape(self.prefix)

    def read_call(self, head: Match, calls: Calls, text: Sink) -> Reading[bool]:
        if not (sink := calls.begin(head["name"])):
            text(head[0])
            return False
        scanner, schema, written = calls.scanner, calls.schema(head["name"]), ObjectWriter(sink)
        while tag := (
            yield from scanner.skip(f"{GAP}{self.arguments_start}<([^<>/][^<>]{{0,255}})>")
        ):
            written.key(tag[1])
            try:
                sink(to_json((yield from self._value(scanner, schema.member(tag[1]), 0))))
            except EOFError:
                return True
        if not scanner.was_cut or scanner.text.lstrip().startswith(self.tail.strip()):
            written.close()
        return True

    def _value(self, scanner: Scanner, schema: Schema, depth: int) -> Reading[Any]:
        pieces, members, types = list[str](), list[tuple[str, Any]](), schema.types()
        any_tag = f"{self.arguments_start}<(/{'?' * (depth < DEEPEST)})([^<>]{{1,256}})>"
        while (tag := (yield from scanner.until(any_tag, pieces.append))) and not tag[1]:
            is_item = tag[2] == "item" and types != {"object"}
            inner = schema.item() if is_item else schema.member(tag[2])
            members.append((tag[2], (yield from self._value(scanner, inner, depth + 1))))
        if not tag:
            raise EOFError
        if members:
            is_list = types != {"object"} and all(key == "item" for key, _ in members)
            return [value for _, value in members] if is_list else dict(members)
        if not (text := "".join(pieces)).strip() and "string" not in types:
            return [] if "array" in types else {} if "object" in types else None if types else text
        return typed(text, types)

    def write_arguments(self, call: Call) -> str:
        return self._written(call.arguments)

    def _written(self, value: Any) -> str:
        if not isinstance(value, dict | list):
            return bare(value)
        members = value.items() if isinstance(value, dict) else (("item", each) for each in value)
        return "".join(
            f"{self.prefix}<{key}>{self._written(x)}{self.prefix}</{key}>" for key, x in members
        )

    def arguments_rule(self, function: Function, rules: Rules) -> str:
        return self._members_rule(function.parameters, function.parameters, rules, 0)

    def _members_rule(self, schema: Json, root: Json, rules: Rules, depth: int) -> str:
        members = members_of(schema, root) or []
        wanted = [each for each in members if each.is_required or depth < DEEPEST_RULE]
        return " ".join(self._rule(x, rules, depth) + "?" * (not x.is_required) for x in wanted)

    def _rule(self, member: Member, rules: Rules, depth: int) -> str:
        options, root, end = [], member.schema.root, f"{self.prefix}</{member.key}>"
        for kind, schema in member.by_type():
            if depth > 2 * DEEPEST_RULE:
                raise ValueError("its schema has no end")
            if kind == "object":
                options.append(
                    f"{self._members_rule(schema, root, rules, depth + 1)} {rules.literal(end)}"
                )
            elif kind == "array":
                least, item = schema.get("minItems", 0), Member("item", Schema(schema, root).item())
                goes_on = least or depth < DEEPEST_RULE
                count = f"{{{least},{schema.get('maxItems', '')}}}"
                options.append(
                    (self._rule(item, rules, depth + 1) + count if goes_on else "")
                    + f" {rules.literal(end)}"
                )
            else:
                options.append(bare_rule(kind, schema, end, rules))
        return rules.rule(
            f"{rules.literal(f'{self.prefix}<{member.key}>')} ({' | '.join(options)})"
        )
