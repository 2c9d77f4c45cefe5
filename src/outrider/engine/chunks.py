"""Cutting prompts into chunks that take equally long, so that no stage waits for another."""

import math

import numpy as np

from outrider.core.spans import Span

TILE = 8  # chunks are whole tiles of the kernels
MIN_WORK = 32  # in tokens at position 0
# Until steps have been timed: what a step costs besides its tokens, counted in tokens, and the
# position at which attention costs as much as the rest.
ASSUMED_OVERHEAD, ASSUMED_PARITY = 8, 4096
PRIOR_WEIGHT, MEMORY = 0.02, 64  # both in steps


class ChunkSizer:
    """A step takes a + b * tokens + c * (the sum of their positions), fitted as prompts run."""

    def __init__(self, stages: int, max_tokens: int) -> None:
        self._stages, self._max_tokens = stages, max_tokens
        self._overhead, self._parity = float(ASSUMED_OVERHEAD), float(ASSUMED_PARITY)
        self._moments, self._targets = np.zeros((3, 3)), np.zeros(3)
        self._pace = 0.0  # tokens a second
        self._wave = 0.0  # the most work that has been waiting since there was last none

    def next_size(self, left: list[range]) -> int:
        """The prompt tokens for the next step, given the positions that each prompt has to run."""
        if self._stages == 1 or not left:
            self._wave = 0.0
            return self._max_tokens
        work = sum(len(each) + _position_sum(each) / self._parity for each in left)
        self._wave = max(self._wave, work)
        # Chunks of work w finish in (wave / w + stages - 1) * (w + overhead), which is least here:
        wanted = math.sqrt(self._wave * self._overhead / (self._stages - 1))
        wanted = min(max(wanted, MIN_WORK), self._max_tokens)
        # The n at which n + n * (start + n / 2) / parity comes to that
        slope = self._parity + left[0].start
        size = math.sqrt(slope**2 + 2 * wanted * self._parity) - slope
        size = max(1, round(size / TILE)) * TILE
        if sum(map(len, left)) < 1.25 * size:  # a last sliver is not worth a step
            self._wave = 0.0
            return self._max_tokens
        return size

    def most_within(self, seconds: float) -> int:
        """At the pace of the latest chunks. Smaller ones would only waste time."""
        return max(MIN_WORK, int(seconds * self._pace) // TILE * TILE)

    def note_pace(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_WORK and seconds > 0:
            self._pace = tokens / seconds

    def observe(self, spans: list[Span], seconds: float) -> None:
        """Least squares on the relative error, with old steps fading."""
        if self._stages == 1:
            return
        positions = sum(_position_sum(range(span.start, span.end)) for span in spans)
        tokens = sum(len(span.tokens) for span in spans)
        terms = np.array([ASSUMED_OVERHEAD, tokens, positions / ASSUMED_PARITY]) / seconds
        self._moments += np.outer(terms, terms) - self._moments / MEMORY
        self._targets += terms - self._targets / MEMORY
        # The assumptions hold when the three weights are equal, so they are drawn that way.
        common = self._targets.sum() / self._moments.sum()
        pull = PRIOR_WEIGHT / common**2 / MEMORY
        weights = np.linalg.solve(self._moments + pull * np.eye(3), self._targets + pull * common)
        fixed, each, attending = np.maximum(weights, common / 100).tolist()
        self._overhead = ASSUMED_OVERHEAD * fixed / each
        self._parity = ASSUMED_PARITY * each / attending


def _position_sum(positions: range) -> float:
    return len(positions) * (positions.start + positions.stop) / 2
