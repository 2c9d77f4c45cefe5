"""Schemas as libraries write them: each works to its end, or is refused before it starts."""

import json
import random

import jsonschema
import numpy as np
import pytest

from outrider import StructuredOutputsParams
from outrider.engine.tokenizer import Tokenizer
from outrider.loading.repository import Repository
from outrider.sampling.grammar import MOST_DIGITS, Matcher, to_lark
from outrider.sampling.schemas import tidied

INTEGER, FLAG = {"type": "integer"}, {"type": "boolean"}
CLOSED = {"type": "object", "additionalProperties": False}
BASE = {"type": "object", "properties": {"a": FLAG}, "required": ["a"]}
MORE = {"properties": {"b": FLAG}, "required": ["b"]}


@pytest.fixture(scope="module")
def walk(llama):
    tokenizer = Tokenizer(Repository(str(llama)))
    grammars = tokenizer.grammars(512, {511})

    def walk(seed, liked='"}', **form):
        matcher, rng, tokens = (
            Matcher(grammars, grammars.compiled(to_lark(StructuredOutputsParams(**form)))),
            random.Random(seed),
            [],
        )
        liked = [tokenizer.encode(each, False)[0] for each in liked]
        while tokens[-1:] != [511]:
            assert len(tokens) < 9000, tokenizer.decoder(True)(tokens[:200])
            allowed = matcher.allowed(np.array(tokens, np.int64))
            own = [each for each in liked if allowed[each] and (seed == 0 or rng.random() < 0.3)]
            tokens.append(own[0] if own else int(rng.choice(np.flatnonzero(allowed))))
        return tokenizer.decoder(True)(tokens)

    return walk


@pytest.mark.parametrize(
    "schema",
    [
        CLOSED | {"patternProperties": {"^x[ab]$": FLAG}},
        CLOSED | {"properties": {"xa": FLAG}, "patternProperties": {"^xa$": FLAG}},
        CLOSED | {"properties": {"a": FLAG}, "patternProperties": {"^x": FLAG, "^y": FLAG}},
        CLOSED | {"properties": {"a": FLAG}, "patternProperties": {"^(a|b)$": FLAG}},
        CLOSED | {"properties": {f"p{n}": FLAG for n in range(520)}},
        BASE | {"$id": "a b", "propertyNames": {"type": "string"}, "contentMediaType": "a"},
        {"allOf": [{"$ref": "#/$defs/Base"}, MORE], "$defs": {"Base": BASE}, "maxProperties": 2},
        {"$ref": "#/$defs/Base", **MORE, "$defs": {"Base": BASE}, "maxProperties": 2},
        {"type": "string", "format": "cuid", "maxLength": 3},
    ],
)
def test_a_schema_works_to_its_end(walk, schema):
    for seed in range(12):
        jsonschema.validate(
            json.loads(walk(seed, json=schema)), {k: x for k, x in schema.items() if k != "$id"}
        )


def test_many_choices(walk):
    assert walk(1, choice=(choices := [f"w{n}" for n in range(2100)])) in choices


def test_only_listed_keys_unless_it_says_otherwise():
    assert tidied(BASE)["additionalProperties"] is False
    assert tidied(BASE | {"additionalProperties": True})["additionalProperties"] is True
    named = {"properties": {"title": FLAG, "format": FLAG}, "additionalProperties": False}
    assert tidied(named) == named


def test_numbers_end_but_digits_in_a_string_need_not(walk):
    assert walk(0, "1", json=INTEGER) == "1" * MOST_DIGITS
    assert (
        len(walk(0, ".1}", json=BASE | {"properties": {"a": {"type": "number"}}})) < 4 * MOST_DIGITS
    )
    assert walk(0, "1", json={"type": "string", "pattern": "^[0-9]{1,40}$"}) == f'"{"1" * 40}"'


def test_a_refusal_names_the_place_and_the_keyword(walk):
    with pytest.raises(ValueError, match=r"at #/properties/a: 'multipleOf' cannot be enforced"):
        walk(0, json={"properties": {"a": {"type": "number", "multipleOf": 0.07}}})
