"""Arguments' values in formats that write them as bare text, so that only a schema has the type."""

import ast
import json
import warnings
from typing import Any, NamedTuple

import msgspec

Json = dict[str, Any]

TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
TYPE_NAMES |= {dict: "object", type(None): "null"}
MOST_BRANCHES = 256  # of one value's schema, which may refer to itself
LONGEST_LITERAL = 1 << 16  # Python's parser takes about a kilobyte for each character
NOT_A_VALUE: Any = object()


class Schema(NamedTuple):
    """A place in a function's parameters. It takes any nonsense for a schema that says nothing."""

    node: Any
    root: Any

    def branches(self) -> list[Json]:
        found, pending = list[Json](), [self.node]
        while pending and len(found) < MOST_BRANCHES:
            if isinstance(node := pending.pop(0), dict):
                found.append(node)
                for key in ("anyOf", "oneOf", "allOf"):
                    pending += node[key] if isinstance(node.get(key), list) else []
                pending.append(self._referred(node.get("$ref")))
        return found

    def types(self) -> set[str]:
        names: set[str] = set()
        for node in self.branches():
            given = node.get("type")
            names |= {
                x for x in (given if isinstance(given, list) else [given]) if isinstance(x, str)
            }
            listed = [node["const"]] if "const" in node else node.get("enum")
            names |= {type_name(each) for each in listed} if isinstance(listed, list) else set()
            names |= {"null"} if node.get("nullable") else set()
        return {"number" if each == "integer" else each for each in names}

    def member(self, key: str) -> "Schema":
        listed = [(node.get("properties"), node) for node in self.branches()]
        options = [
            own[key] if isinstance(own, dict) and key in own else node.get("additionalProperties")
            for own, node in listed
        ]
        return Schema({"anyOf": options}, self.root)

    def item(self) -> "Schema":
        return Schema({"anyOf": [node.get("items") for node in self.branches()]}, self.root)

    def _referred(self, reference: Any) -> Any:
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        node = self.root
        for key in reference.split("/")[1:]:
            node = node.get(key) if isinstance(node, dict) else None
        return node


def type_name(value: Any) -> str:
    return TYPE_NAMES.get(type(value), "array")


def to_json(value: Any) -> str:
    """An escape may have made half a surrogate pair, which UTF-8 cannot carry."""
    return whole_characters(json.dumps(value, ensure_ascii=False))


def whole_characters(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def bare(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def typed(text: str, types: set[str]) -> Any:
    """What does not read as one of `types` stays text, for the tool to complain of."""
    value = NOT_A_VALUE if types == {"string"} else _literal(text.strip())
    if value is NOT_A_VALUE or isinstance(value, str):
        return text
    return text if "string" in types and type_name(value) not in types else value


def python_value(node: ast.expr) -> Any:
    """Raises ValueError for what is not JSON's. Models also write JSON's constants in Python."""
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and each.id in ("true", "false", "null"):
            each.__class__, each.value = ast.Constant, json.loads(each.id)  # type: ignore[assignment,attr-defined]
    try:
        return json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


def python_expression(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return ast.parse(text, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(error) from None


def _literal(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        pass
    try:  # templates write True and None, and so do their models
        is_python = text in ("True", "False", "None") or text.startswith(("[", "{"))
        if is_python and len(text) <= LONGEST_LITERAL:
            return python_value(python_expression(text))
    except ValueError:
        pass
    return NOT_A_VALUE
