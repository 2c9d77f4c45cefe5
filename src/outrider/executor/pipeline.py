"""Several ranks, of which the first runs in this process."""

import contextlib
import threading
import time
from functools import partial

from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity
from outrider.core.spans import Step, StepResult
from outrider.errors import StageError
from outrider.executor.cluster.host import Reporter
from outrider.executor.cluster.machine import Placement
from outrider.executor.cluster.supervisor import Supervisor
from outrider.executor.connections import ConnectionLost, Connections
from outrider.executor.local import Executor
from outrider.executor.messages import Loaded, RankSpec, Start
from outrider.executor.plan import Plan
from outrider.executor.stage import Stage
from outrider.kv_transfer.worker import StoreKeys
from outrider.progress import Advance
from outrider.sampling.grammar import Grammars

LOOK_UP_SECONDS = 0.1  # during an outage, so that the caller can still take and abort requests


class FirstRank:
    """Runs steps on the caller's thread. A thread of its own makes and closes its connections."""

    is_alive = True

    def __init__(self, stage: Stage, report: Reporter) -> None:
        self.connections: Connections | None = None
        self.busy = threading.Lock()  # a pass must end before its group is connected anew
        self._stage, self._report = stage, report
        self._thread: threading.Thread | None = None

    def start(self, order: Start) -> None:
        earlier, self.connections = self.connections, Connections(self._stage, order, self._report)
        arguments = (earlier, self._thread, self.connections)
        self._thread = threading.Thread(target=self._keep, args=arguments, daemon=True)
        self._thread.start()

    def cut(self) -> None:
        if self.connections:
            self.connections.cut()

    def close(self) -> None:
        if self.connections and self._thread:
            self.connections.retire()
            self._thread.join()

    def _keep(
        self, earlier: Connections | None, keeper: threading.Thread | None, own: Connections
    ) -> None:
        if earlier and keeper:
            earlier.retire()
            keeper.join()
        with contextlib.closing(own), contextlib.suppress(ConnectionLost):
            with self.busy:  # waits out a pass; any later one finds its connections cut
                pass
            own.connect()
            own.wait_until_cut()


class Pipeline(Executor):
    """After a loss, `submit` and `result` raise `ConnectionLost` until `reconnect` succeeds."""

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self.supervisor = Supervisor(options)

    def placements(self) -> list[Placement]:
        return self.supervisor.gather()

    def load(self, plan: Plan, specs: list[RankSpec], advance: Advance) -> list[Loaded]:
        self.first = Stage(plan, specs[0])
        self._rank = FirstRank(self.first, partial(self.supervisor.host.report, specs[0]))
        self.supervisor.host.adopt(specs[0], self._rank)
        self.supervisor.on_loss = self._rank.cut
        self.supervisor.assign(plan, specs, advance)
        self.first.load(advance)
        others = self.supervisor.memory_reports()  # their weights count against free memory
        return [self.first.memory_report(), *others]

    def start(self, capacity: Capacity, grammars: Grammars | None, keys: StoreKeys | None) -> None:
        super().start(capacity, grammars, keys)
        self.supervisor.start(capacity, grammars.vocabulary if grammars else None, keys)
        while not self.reconnect():
            pass

    def reconnect(self) -> bool:
        self.check_overdue()
        if not self.supervisor.wait_until_whole(LOOK_UP_SECONDS):
            return False
        assert self._rank.connections
        self._connections, self.last_loss = self._rank.connections, self.supervisor.last_loss
        return self._connections.is_ready

    def submit(self, step: Step) -> None:
        super().check_overdue()
        with self._rank.busy:
            try:
                self._connections.run(step, {})
            except BaseException as error:
                # Others may be left in the middle of a pass, or waiting for this stage's tensors.
                is_lost = isinstance(error, StageError)
                if is_lost or self.first.group or any(self.first.spec.direct_links):
                    self._connections.break_off(f"a step of {self.first.spec} was broken off")
                if is_lost:
                    raise ConnectionLost from None
                raise

    def has_result(self) -> bool:
        return self._connections.has_message()

    def result(self) -> tuple[StepResult, float]:
        return self._connections.receive()

    def check(self) -> None:
        self.check_overdue()
        if outage := self.supervisor.outage:
            raise StageError(f"{outage.reason}; waiting for it to come back")

    def check_overdue(self) -> None:
        super().check_overdue()
        outage, patience = self.supervisor.outage, self._options.recovery_timeout
        if outage and time.monotonic() - outage.since >= patience:
            raise StageError(
                f"{outage.reason}, and it was not back within {patience:g} s (recovery_timeout)"
            )

    def close(self, error: str | None = None) -> None:
        if self.is_ours:  # a fork's exit must not take its parent's stages along
            self.supervisor.close(error)
