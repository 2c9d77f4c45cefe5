"""The stages as one thing that takes steps and gives back their results, in order."""

import contextlib
import os
import threading
import time
from functools import partial

from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity
from outrider.core.spans import Step, StepResult
from outrider.errors import StageError
from outrider.executor.cluster.host import Reporter
from outrider.executor.cluster.supervisor import Supervisor
from outrider.executor.connections import ConnectionLost, Connections
from outrider.executor.messages import Loaded, RankSpec, Start, StoreKeys
from outrider.executor.stage import Stage
from outrider.progress import Advance
from outrider.sampling.grammar import Grammars

LOOK_UP_SECONDS = 0.1  # during an outage, so that the caller can still take and abort requests


class FirstRank:
    """Runs on the caller's thread. Between epochs, a thread of its own looks after the connections."""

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
            with self.busy:  # any pass that begins later finds its connections cut
                pass
            own.connect()
            own.wait_until_cut()


class Pipeline:
    """After a loss, `submit` and `result` raise `ConnectionLost` until `reconnect` has succeeded."""

    def __init__(self, options: EngineOptions) -> None:
        self.supervisor = Supervisor(options)
        self._patience = options.recovery_timeout
        self._owner = os.getpid()

    @property
    def is_ours(self) -> bool:
        return os.getpid() == self._owner

    def place(self, specs: list[RankSpec]) -> None:
        self._specs, self.first = specs, Stage(specs[0])
        self._rank = FirstRank(self.first, partial(self.supervisor.host.report, specs[0]))
        self.supervisor.host.adopt(specs[0], self._rank)
        self.supervisor.on_loss = self._rank.cut

    def load(self, advance: Advance) -> None:
        self.supervisor.assign(self._specs, advance)
        self.first.load(advance)

    def memory_reports(self) -> list[Loaded]:
        """One for each rank."""
        others = self.supervisor.memory_reports()  # their weights count against free memory
        return [self.first.memory_report(), *others]

    def start(
        self,
        capacity: Capacity,
        grammars: Grammars | None = None,
        store_keys: StoreKeys | None = None,
    ) -> None:
        self.first.allocate(capacity, grammars)
        self.first.open_store(store_keys)
        self.supervisor.start(capacity, grammars.vocabulary if grammars else None, store_keys)
        while not self.reconnect():
            pass

    def reconnect(self) -> bool:
        """Waits briefly for all stages to be there. Raises if they are overdue."""
        self.check_overdue()
        if not self.supervisor.wait_until_whole(LOOK_UP_SECONDS):
            return False
        assert self._rank.connections
        self._connections = self._rank.connections
        return self._connections.is_ready

    def submit(self, step: Step) -> None:
        self._check_owner()
        with self._rank.busy:
            try:
                self._connections.run(step, {})
            except BaseException as error:
                # Others may be left in the middle of a pass, or waiting for a bundle.
                is_lost = isinstance(error, StageError)
                if is_lost or self.first.group or any(self.first.spec.direct_links):
                    self._connections.break_off(f"a step of {self.first.spec} was broken off")
                if is_lost:
                    raise ConnectionLost from None
                raise

    def has_result(self) -> bool:
        return self._connections.has_message()

    def result(self) -> StepResult:
        result, self.arrived_at = self._connections.receive()
        return result

    def flush_stores(self) -> list[str]:
        """Returns every stage's errors, once its saves have arrived or run out of time. The
        results of any steps in flight are lost."""
        self.submit(step := Step(-1, []))
        while (result := self.result()).number != step.number:
            pass
        return result.store_errors

    def check(self) -> None:
        """Raises while a stage is missing. Any thread may ask."""
        self.check_overdue()
        if outage := self.supervisor.outage:
            raise StageError(f"{outage.reason}; waiting for it to come back")

    def check_overdue(self) -> None:
        self._check_owner()
        outage = self.supervisor.outage
        if outage and time.monotonic() - outage.since >= self._patience:
            raise StageError(
                f"{outage.reason}, and it was not back within {self._patience:g} s "
                "(recovery_timeout)"
            )

    def close(self, error: str | None = None) -> None:
        if self.is_ours:  # a fork's exit must not take its parent's stages along
            self.supervisor.close(error)

    def _check_owner(self) -> None:
        if not self.is_ours:
            raise StageError("an engine's threads do not survive a fork; create it in the child")
