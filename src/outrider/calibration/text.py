"""The text to calibrate on, as passages of one length."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from random import Random

from outrider.config.options import EngineOptions
from outrider.core.request import Request
from outrider.engine.engine import Engine
from outrider.engine.user_turn import QUESTION, UserTurn
from outrider.progress import milestones
from outrider.sampling_params import SamplingParams

TOKENS, FEWEST_TOKENS, PASSAGE_TOKENS = 16384, 2048, 512
# Many short and freely sampled texts reach more of the model than a few long or likely ones.
CONTINUATION = SamplingParams(temperature=1.0, top_p=0.98, max_tokens=160, min_tokens=32)
# Of a round of writing. Documents vary more than chats, which all have the template in common.
CHATS, DOCUMENTS = 8, 16


def given(prompts: list[list[int]], length: int, vocab_size: int) -> list[list[int]]:
    """A fair sample, if there is more than is needed."""
    distinct = [list(each) for each in dict.fromkeys(map(tuple, prompts))]
    if (count := sum(map(len, distinct))) < FEWEST_TOKENS:
        raise ValueError(
            f"--prompts: calibration needs at least {FEWEST_TOKENS:,} tokens, and the distinct "
            f"prompts have {count:,}; add more, or leave it out and the model writes its own"
        )
    if (highest := max(itertools.chain(*distinct))) >= vocab_size:
        raise ValueError(f"--prompts: token id {highest} is outside the vocabulary of {vocab_size}")
    pieces = [each[at : at + length] for each in distinct for at in range(0, len(each), length)]
    Random(0).shuffle(pieces)
    return list(_passages(pieces, length))


def written(options: EngineOptions, length: int) -> list[list[int]]:
    """By the plainly quantised model, which needs no more memory than the result will."""
    if options.skip_tokenizer_init:
        raise ValueError(
            "the model needs a tokenizer to write its own text, but skip_tokenizer_init is set; "
            "unset it, or give --prompts as token ids"
        )
    options = options.replace(max_model_len=length, enable_prefix_caching=False)
    passages, count = [], 0
    with closing(Engine(options)) as engine, milestones("Writing text") as report:
        for passage in _passages(Author(engine).texts(), length):
            passages.append(passage)
            count += len(passage)
            report(count / TOKENS, f"{count:,} tokens")
    return passages


def _passages(texts: Iterable[list[int]], length: int) -> Iterator[list[int]]:
    """Joins texts until there are enough tokens. Models treat their first token apart, so each
    passage starts where a text does."""
    passage: list[int] = []
    count = 0
    for tokens in texts:
        if len(passage) + len(tokens) > length:
            yield passage
            passage = []
        passage += tokens
        if (count := count + len(tokens)) >= TOKENS:
            break
    yield passage


class Author:
    """Writes chats, in which the model has both parts, and documents from a random first token."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._random, self._seeds = engine, Random(0), itertools.count()
        tokenizer = engine.require_tokenizer("calibration")
        self._turn, self._start = UserTurn(tokenizer), tokenizer.encode("")
        self._words = min(len(tokenizer.library), engine.source.config["vocab_size"])

    def texts(self) -> Iterator[list[int]]:
        context = self._engine.capacity.context
        for first in itertools.count(0, CHATS):
            openings = [self._turn.opening(first + number) for number in range(CHATS)]
            questions = self._continue(openings, QUESTION)
            prompts = [self._turn.as_prompt(question, context) for question in questions]
            prompts += [
                [*self._start, self._random.randrange(self._words)] for _ in range(DOCUMENTS)
            ]
            self._random.shuffle(prompts)
            yield from (request.tokens for request in self._continue(prompts, CONTINUATION))

    def _continue(self, prompts: list[list[int]], params: SamplingParams) -> list[Request]:
        requests = [
            self._engine.make_requests(prompt, params.replace(seed=next(self._seeds)))[0]
            for prompt in prompts
        ]
        for _ in self._engine.run(requests):
            pass
        return requests
