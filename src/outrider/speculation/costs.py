"""The time that a step takes for a number of rows, learnt from the steps that really ran."""

import bisect
import statistics
from collections import deque
from typing import NamedTuple

SAMPLES_KEPT = 5  # their median ignores two stalls
# Contexts grow and machines get busy, so a size not seen for this many steps is forgotten.
STEPS_REMEMBERED = 256
# Of a step's time, for each row added, until two sizes have been seen.
ASSUMED_ROW_SHARE = 0.1


class Workload(NamedTuple):
    """How a step's work grows with its rows: a little for each, and more for each expert woken."""

    routed_share: float = 0.0  # of the bytes that one row reads
    fraction_used: float = 1.0  # of the experts, by one row

    def __call__(self, rows: int) -> float:
        """In no particular unit. Rows are taken to choose their experts independently."""
        woken = (1 - (1 - self.fraction_used) ** rows) / self.fraction_used
        return 1 + ASSUMED_ROW_SHARE * rows + self.routed_share * (woken - 1)


DENSE = Workload()


class CostCurve:
    """It never falls. Between the sizes that it has seen and beyond them, it follows the work."""

    def __init__(self, workload: Workload = DENSE) -> None:
        self._work = workload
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
        sizes, times, work = self._rows, self._seconds, self._work
        if rows <= sizes[0]:
            return times[0] * work(rows) / work(sizes[0])
        if rows >= sizes[-1]:
            # The slope over the whole curve: between near neighbours it is mostly noise.
            slope = (times[-1] - times[0]) / (work(sizes[-1]) - work(sizes[0]) or 1)
            floor = times[-1] / work(sizes[-1])
            return times[-1] + max(slope, floor) * (work(rows) - work(sizes[-1]))
        above = bisect.bisect(sizes, rows)
        low, high = work(sizes[above - 1]), work(sizes[above])
        share = (work(rows) - low) / (high - low)
        return times[above - 1] + share * (times[above] - times[above - 1])

    def _fit(self) -> None:
        """Noise only adds time, so a size that seems slower than a larger one is cut down to it."""
        self._rows = sorted(self._medians)
        self._seconds = [self._medians[rows] for rows in self._rows]
        for index in reversed(range(len(self._rows) - 1)):
            self._seconds[index] = min(self._seconds[index : index + 2])
