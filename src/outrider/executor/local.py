"""One rank, on the caller's thread: no other process, thread, socket or folder."""

import os
import time
from collections import deque
from collections.abc import Callable

from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity
from outrider.core.spans import Step, StepResult
from outrider.errors import StageError
from outrider.executor.cluster.machine import Placement, find_placements
from outrider.executor.messages import Loaded, RankSpec
from outrider.executor.plan import Plan
from outrider.executor.stage import Stage
from outrider.kv_transfer.worker import StoreKeys
from outrider.progress import Advance
from outrider.sampling.grammar import Grammars


class Executor:
    """Takes steps, and gives back their results in order. `Pipeline` extends it to many ranks."""

    last_loss = ""  # what happened to the stage that was last lost

    def __init__(self, options: EngineOptions) -> None:
        self._options, self._owner = options, os.getpid()
        self._running: Callable[[], StepResult] | None = None  # an accelerator may be at it still
        self._results: deque[tuple[StepResult, float]] = deque()

    @property
    def is_ours(self) -> bool:
        return os.getpid() == self._owner

    # Start-up, in this order

    def placements(self) -> list[Placement]:
        return find_placements(self._options)

    def load(self, plan: Plan, specs: list[RankSpec], advance: Advance) -> list[Loaded]:
        """Returns a report for each rank."""
        self.first = Stage(plan, specs[0])
        self.first.load(advance)
        return [self.first.memory_report()]

    def start(self, capacity: Capacity, grammars: Grammars | None, keys: StoreKeys | None) -> None:
        self.first.allocate(capacity, grammars)
        self.first.open_store(keys)

    # Running

    def submit(self, step: Step) -> None:
        self.check_overdue()
        self._finish()
        self._running = self.first.begin(step, {})

    def has_result(self) -> bool:
        return bool(self._results)

    def result(self) -> tuple[StepResult, float]:
        """The oldest, and when it arrived."""
        if not self._results:
            self._finish()
        return self._results.popleft()

    def flush_stores(self) -> list[str]:
        """Returns every stage's errors, once its saves have arrived or run out of time. The
        results of any steps in flight are lost."""
        self.submit(step := Step(-1, []))
        while (result := self.result()[0]).number != step.number:
            pass
        return result.store_errors

    def reconnect(self) -> bool:
        """After a `ConnectionLost`: waits briefly for all stages. Raises if they are overdue."""
        return True

    def check(self) -> None:
        """Raises while a stage is missing. Any thread may ask."""
        self.check_overdue()

    def check_overdue(self) -> None:
        if not self.is_ours:
            raise StageError("an engine's threads do not survive a fork; create it in the child")

    def close(self, error: str | None = None) -> None:
        """`error` is why start-up failed, for the other nodes."""

    def _finish(self) -> None:
        running, self._running = self._running, None
        if running:
            self._results.append((running(), time.perf_counter()))
