"""Formats that put each argument between tags, with a string as it is and any other as JSON."""

from dataclasses import dataclass
from functools import cached_property, partial

from outrider.engine.chat.formats.base import (
    BLANK,
    Call,
    Calls,
    Function,
    ObjectWriter,
    ToolFormat,
    filled,
    pattern_of,
    stream_string,
)
from outrider.engine.chat.members import Member, bare_rule, members_of
from outrider.engine.chat.rules import Rules
from outrider.engine.chat.scanner import GAP, Match, Reading, Sink
from outrider.engine.chat.values import bare, to_json, type_name, typed


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(ToolFormat):
    argument: str  # with KEY and VALUE, and perhaps TYPE or IS_STRING

    @cached_property
    def arguments_start(self) -> str:
        next_argument = BLANK.split(self.argument)[0]
        return f"{pattern_of(next_argument)}|{pattern_of(self.tail.split()[0])}"

    def read_call(self, head: Match, calls: Calls, text: Sink) -> Reading[bool]:
        if not (sink := calls.begin(head["name"])):
            text(head[0])
            return False
        scanner, schema, written = calls.scanner, calls.schema(head["name"]), ObjectWriter(sink)
        before, after = self.argument.split("VALUE")
        closing = r"\n?" * after.startswith("\n") + pattern_of(after)
        # A value may hold its own closing tag, as a file about this format would.
        read = partial(
            scanner.until, f"{closing}(?={GAP}(?:{self.arguments_start}))", at_end=closing
        )
        while tag := (yield from scanner.skip(GAP + pattern_of(before))):
            if before.endswith("\n"):
                yield from scanner.skip("\n")
            written.key(key := tag["key"].strip())
            types, pieces = schema.member(key).types(), list[str]()
            if stated := tag.groupdict().get("type"):
                types = {"string"} if stated in ("true", "string") else set()
            if types == {"string"}:
                end = yield from stream_string(sink, read)
            elif end := (yield from read(pieces.append)):
                sink(to_json(typed("".join(pieces), types)))
            if not end:
                return True
        if not scanner.was_cut or (
            yield from scanner.skip(f"(?={GAP}{pattern_of(self.tail.split()[0])})")
        ):
            written.close()
        return True

    def write_arguments(self, call: Call) -> str:
        return "".join(
            self._around(key, type_name(value), bare(value))
            for key, value in call.arguments.items()
        )

    def arguments_rule(self, function: Function, rules: Rules) -> str:
        if (members := members_of(function.parameters)) is None:
            start, middle, end = self._around("\0", "string", "\0").split("\0")
            key = rules.terminal("/[a-zA-Z0-9_-]{1,64}/")
            return f"({rules.literal(start)} {key} {rules.literal(middle)} {rules.through(end)})*"
        return " ".join(
            f"({self._rule(each, rules)}){'' if each.is_required else '?'}" for each in members
        )

    def _rule(self, member: Member, rules: Rules) -> str:
        options = []
        for kind, schema in member.by_type():
            start, end = self._around(member.key, kind, "\0").split("\0")
            options.append(f"{rules.literal(start)} {bare_rule(kind, schema, end, rules)}")
        return " | ".join(options)

    def _around(self, key: str, kind: str, value: str) -> str:
        words = {"KEY": key, "TYPE": kind, "IS_STRING": to_json(kind == "string")}
        return value.join(filled(each, **words) for each in self.argument.split("VALUE"))
