"""An object's schema taken apart, for the grammars of formats that do not write JSON."""

from typing import Any, NamedTuple

from llguidance import regex_to_lark

from outrider.engine.chat.rules import ANYTHING, Rules
from outrider.engine.chat.values import Json, Schema, type_name
from outrider.sampling.grammar import lark_text

DEFINITIONS = ("$defs", "definitions")


class Member(NamedTuple):
    key: str
    schema: Schema
    is_required: bool = True

    def by_type(self) -> list[tuple[str, Json]]:
        """Its alternatives, each of one type, and complete with the definitions that it needs."""
        root, found = self.schema.root, list[tuple[str, Json]]()
        definitions = {key: root[key] for key in DEFINITIONS if key in root}
        for node in self.schema.branches():
            own = {k: v for k, v in node.items() if k not in ("anyOf", "oneOf", "allOf", "$ref")}
            if own.keys() == node.keys() or "properties" in own:
                for kind in sorted(Schema(own, root).types()):
                    narrowed = (
                        {}
                        if kind == "number" and not isinstance(own.get("type"), list)
                        else {"type": kind}
                    )
                    if kind == "number" and narrowed and "number" not in own["type"]:
                        narrowed = {"type": "integer"}
                    found.append((kind, own | narrowed | definitions))
        return found or [("string", {})]


def members_of(schema: Json, root: Json | None = None) -> list[Member] | None:
    """None if the object's keys are not listed."""
    root = root or schema
    nodes = [each for each in Schema(schema, root).branches() if "properties" in each]
    required = {key for each in nodes for key in each.get("required", ())}
    if "anyOf" in schema or "oneOf" in schema:
        required = set(schema.get("required", ()))
    listed = {
        key: own for each in nodes for key, own in each["properties"].items() if own is not False
    }
    return (
        [Member(key, Schema(own, root), key in required) for key, own in listed.items()]
        if nodes
        else None
    )


def bare_rule(kind: str, schema: Json, end: str, rules: Rules) -> str:
    """A value of one type, with no quotes if it is a string, and then `end`."""
    if kind != "string":
        return f"{rules.json(schema)} {rules.literal(end)}"
    listed: Any = [schema["const"]] if "const" in schema else schema.get("enum")
    if listed:
        texts = (lark_text(each) for each in listed if type_name(each) == "string")
        return f"({' | '.join(texts)}) {rules.literal(end)}"
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if pattern := schema.get("pattern"):
        start, stop = (
            "" if is_tied else ANYTHING for is_tied in (pattern[0] == "^", pattern[-1] == "$")
        )
        limits.append(
            f"({start} /{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}/ {stop})"
        )
    return rules.through(end, " & ".join(limits))
