"""Ends a thought that has used up its tokens."""

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from outrider.core.text import Thought


class ThoughtBudget:
    """Like all state on a stage, it goes by position, so drafts cannot change what it does."""

    def __init__(self, thought: Thought, budget: int, tokenizer: LLTokenizer) -> None:
        self._thought, self._tokenizer = thought, tokenizer
        self._limit = budget + len(tokenizer.tokenize_str(thought.start, parse_special=True))

    def forced(self, generated: NDArray[np.int64]) -> int | None:
        """The token that has to come next, if any."""
        start, ends, closing = self._thought
        if not 0 <= (done := len(generated) - self._limit) < len(closing):
            return None
        text = self._tokenizer.decode_str(generated[: self._limit].tolist())
        is_open = text.lstrip().startswith(start) and not any(end in text for end in ends)
        return (
            closing[done]
            if is_open and generated[self._limit :].tolist() == closing[:done]
            else None
        )
