"""Structured output: llguidance says which tokens may come next."""

import functools
import json
import threading
from collections.abc import Callable

import llguidance
import msgspec
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from outrider.sampling.schemas import enforced, lark_json
from outrider.sampling.stack import with_room
from outrider.sampling_params import StructuredOutputsParams

COMPILED_GRAMMARS_KEPT = 32
MOST_DIGITS = 24  # in a row, in a JSON number. A model that is unsure would never end it.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)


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
        return "start: CHOICE\nCHOICE: " + " | ".join(map(lark_text, wanted.choice))
    schema = wanted.json if isinstance(wanted.json, dict) else {"type": "object"}
    try:
        return "start: " + lark_json(enforced(schema))
    except ValueError as error:
        raise GrammarError(f"structured_outputs: {error}") from None


def lark_text(text: str) -> str:
    return json.dumps(text)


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

    @functools.cached_property
    def starts_with_digit(self) -> NDArray[np.bool_]:
        spell = self.tokenizer.decode_bytes
        return np.array([spell([each])[:1].isdigit() for each in range(self.vocabulary.size)])

    def check(self, grammar: str) -> None:
        Matcher(self, grammar).allowed(np.empty(0, np.int64))

    def start(self, grammar: str) -> LLMatcher:
        compiled = self._compiled(grammar)
        with self._copying:
            return compiled.deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        tokenizer = self.tokenizer
        return with_room(
            len(grammar), lambda: LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        )


class Matcher:
    """One request's place in its grammar. Like all state on a stage, it goes by position."""

    def __init__(self, grammars: Grammars, grammar: str) -> None:
        self._grammars, self._has_numbers = grammars, "%json" in grammar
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
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        if self._has_numbers and self._ends_in_long_number(generated):
            digits = self._grammars.starts_with_digit
            allowed[: len(digits)] &= ~digits
        return allowed

    def _ends_in_long_number(self, generated: NDArray[np.int64]) -> bool:
        """One that may end here. Digits in a string are no number: a quote could follow those."""
        tokenizer, parser = self._grammars.tokenizer, self._parser
        ending = tokenizer.decode_bytes(generated[-MOST_DIGITS:].tolist())[-MOST_DIGITS:]
        if len(ending) < MOST_DIGITS or not ending.isdigit():
            return False
        quote, *ends = (parser.validate_tokens(tokenizer.greedy_tokenize(x)) for x in '",}]<)\n')
        return not quote and (any(ends) or parser.is_accepting())

    def _failure(self, otherwise: str) -> GrammarError:
        reason = " ".join(self._parser.get_error().split()) or otherwise
        return GrammarError(f"structured_outputs: {reason:.400}")
