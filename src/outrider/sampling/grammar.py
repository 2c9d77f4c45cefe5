"""Structured output: llguidance says which tokens may come next."""

import functools
import json
import pickle
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import llguidance
import msgspec
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from outrider import patience
from outrider.sampling.schemas import enforced, lark_json
from outrider.sampling.stack import with_room
from outrider.sampling.vetting import Builder, Vetting
from outrider.sampling_params import StructuredOutputsParams

COMPILED_GRAMMARS_KEPT = 32
SMALL_GRAMMAR = 4096  # bytes, for which llguidance's own limits bound the time
# A mask usually takes under a millisecond, and the whole step waits for it.
MASK_SECONDS, MOST_OVERTIME = 0.015, 0.2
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
        self._checked = functools.lru_cache(COMPILED_GRAMMARS_KEPT)(self._check)
        self._vetting = Vetting(describe)
        self._compiler = ThreadPoolExecutor(1, "grammars")
        self._tickets: deque[tuple[int, Future[Compiled]]] = deque()
        self._last_compiled = 0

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

    def checked(self, build: Builder) -> str:
        """The grammar that it makes, once that has compiled, so that no stage meets a bad one."""
        return self._checked(pickle.dumps(build))

    def prepare(self, ticket: int, grammar: str) -> None:
        """Compiles it beside the steps, ahead of the first span that needs it."""
        self._tickets.append((ticket, self._compiler.submit(self._compiled, grammar)))

    def last_prepared(self, seconds: float) -> int:
        """The latest ticket that is done, after waiting up to so long for the next."""
        if self._tickets and seconds:
            wait([self._tickets[0][1]], seconds)
        while self._tickets and self._tickets[0][1].done():
            self._last_compiled = self._tickets.popleft()[0]
        return self._last_compiled

    def compiled(self, grammar: str) -> "Compiled":
        return self._compiled(grammar)

    def _check(self, pickled: bytes) -> str:
        build = pickle.loads(pickled)
        if len(pickled) > SMALL_GRAMMAR and patience.is_limited():
            return self._vetting.vet(build)
        Matcher(self, self._compile(grammar := build())).allowed(np.empty(0, np.int64))
        return grammar

    def _compile(self, grammar: str) -> "Compiled":
        tokenizer = self.tokenizer

        def build() -> LLMatcher:
            parser = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
            parser.compute_bitmask()  # the first is the slowest, and copies inherit its work
            return parser

        return Compiled(with_room(len(grammar), build), "%json" in grammar)


@dataclass
class Compiled:
    """What the requests with one grammar share."""

    parser: LLMatcher  # at the start
    has_numbers: bool
    overtime: float = 0.0  # what its masks have lately taken beyond their allowance

    def is_too_slow(self, seconds: float) -> bool:
        """Takes the time of one more mask."""
        self.overtime = max(0.0, self.overtime + seconds - MASK_SECONDS)
        is_over = self.overtime > MOST_OVERTIME
        self.overtime = min(self.overtime, MOST_OVERTIME)
        return is_over


class Matcher:
    """One request's place in its grammar. Like all state on a stage, it goes by position."""

    def __init__(self, grammars: Grammars, compiled: Compiled) -> None:
        self._grammars, self._compiled = grammars, compiled
        self._start = compiled.parser.deep_copy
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
        parser, started = self._parser, time.thread_time()
        for token in generated[self._consumed :].tolist():
            if token in self._eos_ids or not parser.try_consume_tokens([token]):
                self._consumed += parser.is_error()  # so that a rewind past it starts afresh
                raise self._failure(f"the grammar has no place for token {token}")
            self._consumed += 1
        bits = np.frombuffer(parser.compute_bitmask(), np.uint8)
        if parser.is_error():
            raise self._failure("the grammar allows no token")
        if self._compiled.is_too_slow(time.thread_time() - started) and len(generated):
            raise self._failure("the grammar is too slow to follow; is it ambiguous?")
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        if self._compiled.has_numbers and self._ends_in_long_number(generated):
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
