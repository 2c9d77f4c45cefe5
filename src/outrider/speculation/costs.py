"""The time that a step takes for a number of rows, learnt from the steps that really ran."""

import bisect
import statistics
from collections import deque

SAMPLES_KEPT = 5  # their median ignores two stalls
# Contexts grow and machines get busy, so a size not seen for this many steps is forgotten.
STEPS_REMEMBERED = 256
# Of a step's time, for each row added, until two sizes have been seen.
ASSUMED_ROW_SHARE = 0.1


class CostCurve:
    """Piecewise linear, and never falling. It assumes no shape: on a dense model extra rows are
    nearly free up to a point, and on a mixture of experts they are not."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._medians: dict[int, float] = {}
        self._last_seen: dict[int, int] = {}  # oldest first
        self._steps = 0
        self._rows: list[int] = []
        self._seconds: list[float] = []

    def observe(self, rows: int, seconds: float) -> None:
        self._steps += 1
        samples = self._samples.setdefault(rows, deque(maxlen=SAMPLES_KEPT))
        samples.append(seconds)
        self._medians[rows] = statistics.median_low(samples)
        self._last_seen.pop(rows, None)
        self._last_seen[rows] = self._steps
        oldest, seen = next(iter(self._last_seen.items()))
        if self._steps - seen > STEPS_REMEMBERED:
            del self._samples[oldest], self._medians[oldest], self._last_seen[oldest]
        self._rows = []

    def knows(self, rows: int) -> bool:
        """Whether a step of about this size, or a smaller one, has run lately."""
        return bool(self._medians) and min(self._medians) <= rows * 1.25

    def seconds(self, rows: int) -> float:
        if not self._medians or rows == 0:
            return 0.0
        if not self._rows:
            self._fit()
        sizes, times = self._rows, self._seconds
        if rows <= sizes[0]:
            return times[0] * (1 + ASSUMED_ROW_SHARE * rows) / (1 + ASSUMED_ROW_SHARE * sizes[0])
        if rows >= sizes[-1]:
            # The slope over the whole curve: between near neighbours it is mostly noise.
            slope = (times[-1] - times[0]) / max(1, sizes[-1] - sizes[0])
            floor = times[-1] * ASSUMED_ROW_SHARE / (1 + ASSUMED_ROW_SHARE * sizes[-1])
            return times[-1] + max(slope, floor) * (rows - sizes[-1])
        above = bisect.bisect(sizes, rows)
        share = (rows - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return times[above - 1] + share * (times[above] - times[above - 1])

    def _fit(self) -> None:
        """Noise only adds time, so a size that seems slower than a larger one is cut down to it."""
        self._rows = sorted(self._medians)
        self._seconds = [self._medians[rows] for rows in self._rows]
        for index in reversed(range(len(self._rows) - 1)):
            self._seconds[index] = min(self._seconds[index : index + 2])
