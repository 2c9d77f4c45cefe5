"""Structured output: llguidance says which tokens may come next."""

import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import msgspec
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from outrider.sampling_params import StructuredOutputsParams

# One line, as in json.dumps. Given free whitespace, a model that is unsure writes nothing else.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
COMPILED_GRAMMARS_KEPT = 32
_LIMITS = LLParserLimits(verbose_errors=False)
_SIZING_STACK = threading.Lock()  # the size of new stacks is one setting for the whole process


class GrammarError(ValueError):
    """A grammar does not compile, or has no way on from the tokens so far."""


def to_lark(wanted: StructuredOutputsParams) -> str:
    if wanted.grammar is not None:
        try:
            return any_to_lark(wanted.grammar)
        except Exception as error:  # its GBNF reader raises the base class
            raise GrammarError(
                f"structured_outputs: with no `start:` rule the grammar is read as GBNF: {error}"
            ) from None
    if wanted.regex is not None:
        return f"start: /{llguidance.regex_to_lark(wanted.regex, '')}/"
    if wanted.choice is not None:
        return "start: " + " | ".join(map(lark_text, wanted.choice))
    schema = wanted.json if isinstance(wanted.json, dict) else {"type": "object"}
    return "start: " + lark_json(schema)


def lark_text(text: str) -> str:
    return json.dumps(text)


def lark_json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({"x-guidance": JSON_LAYOUT} | schema)


class Vocabulary(msgspec.Struct):
    """What a stage needs to know of the tokenizer."""

    tokenizer_json: str
    size: int
    eos_ids: list[int]


class Grammars:
    """Compiles grammars for one vocabulary. Describing and indexing the vocabulary take up to a
    second, so they are put off until the first grammar."""

    def __init__(self, describe: Callable[[], Vocabulary]) -> None:
        self._describe = describe
        self._compiled = functools.lru_cache(COMPILED_GRAMMARS_KEPT)(self._compile)
        self._copying = threading.Lock()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return self._describe()

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        known = self.vocabulary
        return LLTokenizer(known.tokenizer_json, n_vocab=known.size, eos_token=known.eos_ids)

    def check(self, grammar: str) -> None:
        Matcher(self, grammar).allowed(np.empty(0, np.int64))

    def start(self, grammar: str) -> LLMatcher:
        compiled = self._compiled(grammar)
        with self._copying:
            return compiled.deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        """llguidance recurses along a chain of rules or `$ref`s, at up to 2 KiB a character, and
        an overflow kills the process. So it gets a thread whose stack grows with the grammar."""
        mebibytes = min(8 + len(grammar) // 256, 1024)
        with ThreadPoolExecutor(1) as thread:
            build = functools.partial(LLMatcher, self.tokenizer, log_level=0, limits=_LIMITS)
            with _SIZING_STACK:
                usual = threading.stack_size(mebibytes * 2**20)
                try:
                    compiled = thread.submit(build, grammar)
                finally:
                    threading.stack_size(usual)
            return compiled.result()


class Matcher:
    """One request's place in its grammar. Like all state on a stage, it goes by position."""

    def __init__(self, grammars: Grammars, grammar: str) -> None:
        self._start = functools.partial(grammars.start, grammar)
        self._eos_ids = set(grammars.vocabulary.eos_ids)
        self._parser = self._start()
        self._consumed = 0

    def rewind(self, length: int) -> None:
        """Forgets the generated tokens after the first `length`, which may have been drafts."""
        if length >= self._consumed:
            return
        if self._parser.rollback(self._consumed - length):
            self._consumed = length
        else:  # a parser never recovers from an error, and some Lark features cannot be undone
            self._parser, self._consumed = self._start(), 0

    def allowed(self, generated: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which tokens may follow these. Each is checked first, since it may be a draft."""
        parser = self._parser
        for token in generated[self._consumed :].tolist():
            if token in self._eos_ids or not parser.try_consume_tokens([token]):
                self._consumed += parser.is_error()  # so that a rewind past it starts afresh
                raise self._failure(f"the grammar has no place for token {token}")
            self._consumed += 1
        bits = np.frombuffer(parser.compute_bitmask(), np.uint8)
        if parser.is_error():
            raise self._failure("the grammar allows no token")
        return np.unpackbits(bits, bitorder="little").view(np.bool_)

    def _failure(self, otherwise: str) -> GrammarError:
        reason = " ".join(self._parser.get_error().split()) or otherwise
        return GrammarError(f"structured_outputs: {reason:.400}")
