"""JSON schemas as libraries write them, made into what a grammar can enforce."""

import copy
import json
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from outrider.sampling.stack import with_room

Json = dict[str, Any]

# One line, as in json.dumps. Given free whitespace, a model that is unsure writes nothing else.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
MOST_PROPERTIES = 2048  # of one object: each is an item in every row of the parser
ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly"),
    *("writeOnly", "$comment", "$schema", "contentMediaType", "contentEncoding", "contentSchema"),
}
FORMATS = {
    *("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
}
DEFINITIONS = ("$defs", "definitions")
COMBINERS = ("allOf", "anyOf", "oneOf")
BY_NAME = ("properties", "patternProperties", *DEFINITIONS)
NESTED = ("items", "prefixItems", "additionalProperties", "additionalItems", *COMBINERS)


def lark_json(schema: Json) -> str:
    return "%json " + json.dumps({"x-guidance": LAYOUT} | schema)


def tidied(schema: Json) -> Json:
    """Without what constrains nothing. An object that lists its keys gets no others, unless it
    says so: JSON Schema would allow them, and a model then invents them without end."""
    schema = copy.deepcopy(schema)
    nodes = list(_walk(schema))
    refers_by_id = any(not str(node.get("$ref", "#")).startswith("#") for _, node, _ in nodes)
    extends = any(is_part and "$ref" in node for _, node, is_part in nodes)
    for place, node, is_part in nodes:
        for key in [key for key in node if _says_nothing(key, node[key], refers_by_id)]:
            del node[key]
        listed, required = node.get("properties"), node.get("required")
        if not isinstance(listed, dict):
            continue
        _drop_spent_patterns(node)
        if len(listed) > MOST_PROPERTIES:
            raise ValueError(
                f"at {place}: {len(listed)} properties are over the limit of {MOST_PROPERTIES}"
            )
        is_definition = extends and place.split("/")[-2:-1] in (["$defs"], ["definitions"])
        is_whole = not (
            is_part or is_definition or node.keys() & {*COMBINERS, "$ref", "minProperties"}
        )
        if listed and is_whole and all(x in listed for x in required or () if isinstance(x, str)):
            node.setdefault("additionalProperties", False)
    return schema


def enforced(schema: Json) -> Json:
    """Raises a ValueError that names what cannot be enforced."""
    schema = tidied(schema)
    if error := _error(schema):
        found = next(_unenforceable(schema), None)
        where = f"at {found[0]}: {found[2]!r} cannot be enforced: " if found else ""
        raise ValueError(where + error)
    return schema


def relaxed(schema: Json) -> Json:
    """As much of it as can be enforced."""
    try:
        schema = tidied(schema)
    except ValueError:
        return {"type": "object"}
    if not _error(schema):
        return schema
    for _, node, keyword in list(_unenforceable(schema)):
        if keyword == "oneOf":
            node.setdefault("anyOf", node[keyword])
        if keyword == "patternProperties":
            node["additionalProperties"] = True
        del node[keyword]
    return {"type": "object"} if _error(schema) else schema


def _drop_spent_patterns(node: Json) -> None:
    """Where a pattern matches only listed keys, llguidance would allow a comma and then no key."""
    patterns, listed = node.get("patternProperties"), node["properties"]
    for pattern in list(patterns) if isinstance(patterns, dict) and listed else ():
        if not (pattern.startswith("^") and pattern.endswith("$")):
            continue
        keys = f"/{regex_to_lark(pattern[1:-1], 'dw')}/"
        if _is_empty(f"{keys} & ~({' | '.join(map(json.dumps, listed))})"):
            own = node["patternProperties"].pop(pattern)
            matching = [key for key in listed if not _is_empty(f"{keys} & {json.dumps(key)}")]
            listed |= {key: {"allOf": [listed[key], own]} for key in matching}


def _is_empty(terminal: str) -> bool:
    grammar = f'start: KEY "."\nKEY: {terminal}'
    matcher = with_room(len(grammar), lambda: LLMatcher(LLTokenizer("byte"), grammar, log_level=0))
    if matcher.is_error():
        return False  # which the whole schema's check will name
    matcher.compute_bitmask()
    return matcher.is_error()


def _says_nothing(key: str, value: Any, refers_by_id: bool) -> bool:
    match key:
        case "format":
            return not (isinstance(value, str) and value in FORMATS)
        case "propertyNames":
            return value in (True, {}, {"type": "string"})
        case "uniqueItems":
            return value is False
        case "$id" | "id":
            return not refers_by_id
    return key in ANNOTATIONS


def _walk(node: Any, place: str = "#", is_part: bool = False) -> Iterator[tuple[str, Json, bool]]:
    """Each schema, its place, and whether another one adds to the keys of its object."""
    if not isinstance(node, dict):
        return
    shares = "properties" in node or len(node.keys() & {*COMBINERS, "$ref"}) > 1
    yield place, node, is_part or (shares and "$ref" in node)
    for key, value in node.items():
        if key in BY_NAME and isinstance(value, dict):
            children = value.items()
        elif key in NESTED:
            children = dict(enumerate(value) if isinstance(value, list) else [("", value)]).items()
        else:
            continue
        joins = key in COMBINERS and (is_part or shares or (key == "allOf" and len(children) > 1))
        for name, child in children:
            yield from _walk(child, f"{place}/{key}/{name}".rstrip("/"), joins)


def _unenforceable(schema: Json) -> Iterator[tuple[str, Json, str]]:
    """Tries each keyword alone, with the schemas inside it left out."""
    verdicts: dict[str, str | None] = {}
    for place, node, _ in list(_walk(schema)):
        for key, value in node.items():
            if key == "patternProperties" and isinstance(value, dict):
                value = dict.fromkeys(value, True)
            elif key == "$ref":
                if not _resolves(schema, value):
                    yield place, node, key
                continue
            elif key == "oneOf" and isinstance(value, list):
                value = [_outline(each) for each in value]
            elif key in (*BY_NAME, *NESTED):
                continue
            if (spelt := json.dumps({key: value})) not in verdicts:
                verdicts[spelt] = _error({key: value})
            if verdicts[spelt]:
                yield place, node, key


def _outline(node: Any) -> Any:
    """Enough to tell whether alternatives exclude each other."""
    if not isinstance(node, dict):
        return node
    kept = {key: node[key] for key in ("type", "const", "enum", "required") if key in node}
    if isinstance(listed := node.get("properties"), dict):
        kept["properties"] = {key: _outline(each) for key, each in listed.items()}
    return kept


def _resolves(node: Any, reference: Any) -> bool:
    first, *keys = str(reference).split("/")
    for key in keys:
        node = dict(enumerate(node)) if isinstance(node, list) else node
        by_name = {str(k): v for k, v in node.items()} if isinstance(node, dict) else {}
        node = by_name.get(key.replace("~1", "/").replace("~0", "~"))
    return first == "#" and node is not None


def _error(schema: Json) -> str | None:
    grammar = "start: " + lark_json(schema)
    error = with_room(len(grammar), lambda: LLMatcher.validate_grammar(grammar))
    reason = error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    return reason[:200] or None
