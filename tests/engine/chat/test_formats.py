"""For each format: what it writes it reads, and what its grammar allows is a valid call."""

import json
import random
import re
from typing import get_args

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

from outrider.config.chat import TOOL_ALIASES, ToolFormatName
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.formats import THINKING, TOOL_FORMATS
from outrider.engine.chat.formats.base import Call
from outrider.engine.chat.parser import Expectation, ReplyParser, as_message
from outrider.engine.chat.reply_grammar import reply_grammar
from outrider.sampling.grammar import Grammars, Matcher, Vocabulary

FORMATS = {f"{name}-{n}": x for name, forms in TOOL_FORMATS.items() for n, x in enumerate(forms)}
every_format = pytest.mark.parametrize("name", FORMATS)
STEP = {"type": "object", "properties": {"done": {"type": "boolean"}}, "required": ["done"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "count": {"type": "integer", "minimum": 0, "maximum": 9},
        "from": {"anyOf": [{"enum": ["x", "y z"]}, {"type": "null"}]},
        "steps": {"type": "array", "items": {"$ref": "#/$defs/Step"}, "maxItems": 2},
        "text": {"type": "string"},
    },
    "required": ["count", "text"],
    "$defs": {"Step": STEP},
}
FUNCTIONS = [{"name": "run.it", "parameters": SCHEMA, "strict": True}, {"name": "run"}]
PIECES = ["a", " ", "\n", '"', "'", "\\", "{", "}", ")", "<b>", "é", "12", "true", ",", "k=1", "]"]
MARKERS = re.compile(
    r"<\|[^<>]+>|<[a-z_]+\|>|</?tool_call>|</?arg_\w+>|</?think>|｜DSML｜|<｜tool[^>]+>|\[[A-Z_]+\]|\]<\]minimax\[>\["
)


def thinking_of(name):
    own = name.partition("-")[0].replace("openai", "openai_gptoss")
    return THINKING.get(own, THINKING["deepseek_r1"])


def expectation(name):
    tools = {each["name"]: each.get("parameters", {}) for each in FUNCTIONS}
    return Expectation(thinking_of(name), "may begin", FORMATS[name], tools)


def read(name, pieces):
    parser = ReplyParser(expectation(name))
    message = as_message(
        [x for each in pieces for x in parser.feed(each)] + parser.feed("", "stop")
    )
    functions = [each["function"] for each in message.get("tool_calls", ())]
    return message.get("content"), [(x["name"], json.loads(x["arguments"])) for x in functions]


def random_calls(form, rng):
    arguments = {"count": rng.randrange(10), "from": rng.choice(["y z", None])}
    arguments["steps"] = [{"done": True}] * rng.randrange(3)
    arguments["text"] = "".join(rng.choices(PIECES, k=rng.randrange(9)))
    calls = [Call("run.it", arguments, "call00001"), Call("run", {}, "call00002")]
    return calls[: 1 if form.between is None else 2]


def test_every_name_has_a_format():
    assert {TOOL_ALIASES.get(x, x) for x in get_args(ToolFormatName)} == TOOL_FORMATS.keys()


@every_format
def test_calls_are_read_back_in_any_pieces(name):
    rng, form = random.Random(0), FORMATS[name]
    for _ in range(12):
        text = form.write(calls := random_calls(form, rng))
        cuts = sorted(rng.sample(range(len(text)), 5))
        for pieces in ([text], text, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None])]):
            assert read(name, pieces) == (None, [(x.name, x.arguments) for x in calls])


@every_format
def test_damaged_replies_are_read_alike_in_any_pieces(name):
    rng, form, thinking = random.Random(1), FORMATS[name], thinking_of(name)
    for _ in range(25):
        text = f"{thinking.start}a{thinking.end}{thinking.after}b" + form.write(
            random_calls(form, rng)
        )
        for _ in range(3):
            at, other = rng.randrange(len(text)), rng.randrange(len(text))
            text = (
                text[:at] + text[other : other + rng.randrange(20)] + text[at + rng.randrange(9) :]
            )
        results = []
        for pieces in ([text], text):
            parser = ReplyParser(expectation(name))
            message = as_message(
                [x for y in pieces for x in parser.feed(y)] + parser.feed("", "stop")
            )
            results.append(
                message | {"tool_calls": [x["function"] for x in message.get("tool_calls", ())]}
            )
        assert results[0] == results[1], text


def grammar_for(llama, name, single_tokens, **settings):
    form, thinking = FORMATS[name], thinking_of(name)
    tokenizer = Tokenizer.from_file(str(llama / "tokenizer.json"))
    markup = " ".join([form.markup, thinking.start, thinking.end, *thinking.markup])
    tokenizer.add_special_tokens(
        markers := sorted({*MARKERS.findall(markup)} if single_tokens else ())
    )
    grammars = Grammars(lambda: Vocabulary(tokenizer.to_str(), tokenizer.get_vocab_size(), [511]))
    ids = {each: tokenizer.token_to_id(each) for each in markers}
    rules = {k: x for k, x in ids.items() if grammars.tokenizer.is_special_token(x)}
    chat = Conversation([], [{"function": each} for each in FUNCTIONS], **settings)
    return tokenizer, grammars, reply_grammar(chat, expectation(name), rules)


def accepts(tokenizer, grammars, grammar, text):
    matcher = grammars.compiled(grammar).parser.deep_copy()
    return (
        matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False).ids)
        and matcher.is_accepting()
    )


@every_format
@pytest.mark.parametrize("single_tokens", [False, True])
def test_the_grammar_allows_valid_calls_and_no_others(llama, name, single_tokens):
    form, thinking, rng = FORMATS[name], thinking_of(name), random.Random(2)
    forced = grammar_for(llama, name, single_tokens, must_call=True)
    free = grammar_for(llama, name, single_tokens)
    thought = f"{thinking.start}Hm <{thinking.end}{thinking.after}"
    for _ in range(6):
        calls = [x._replace(id=x.id * ("ID" in form.head)) for x in random_calls(form, rng)]
        wrong = [calls[0]._replace(arguments=calls[0].arguments | {"count": 10})]
        for grammar in (forced, free):
            assert accepts(*grammar, form.write(calls)), form.write(calls)
            assert accepts(*grammar, thought + form.write(calls))
            assert not accepts(*grammar, form.write(wrong))
    answer = f"{thinking.before_answer}No.{thinking.after_answer}"
    assert accepts(*free, answer) and not accepts(*forced, answer)


@every_format
def test_a_walk_through_the_grammar_is_a_valid_call(llama, name):
    """It makes for the format's own closing marks, which chance would never spell."""
    form, rng, found = FORMATS[name], random.Random(3), 0
    tokenizer, grammars, grammar = grammar_for(
        llama, name, True, must_call=True, parallel_calls=False
    )
    guide = tokenizer.encode(form.markup + '")', add_special_tokens=False).ids
    opening = tokenizer.encode(form.lead, add_special_tokens=False).ids
    for _ in range(8):
        matcher, tokens, at = Matcher(grammars, grammars.compiled(grammar)), list(opening), 0
        while len(tokens) < 900 and tokens[-1:] != [511]:
            allowed = matcher.allowed(np.array(tokens, np.int64))
            at = (at + 1) % len(guide)
            is_guided = allowed[guide[at]] and allowed.sum() > 200
            tokens.append(guide[at] if is_guided else int(rng.choice(np.flatnonzero(allowed))))
        if tokens[-1] == 511:
            content, [(called, arguments)] = read(name, [tokenizer.decode(tokens[:-1], False)])
            jsonschema.validate(arguments, SCHEMA if called == "run.it" else {"const": {}})
            found += content is None
    assert found >= 2
