"""The parent's handle on a rank's process."""

import contextlib
import math
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import psutil
from msgspec.msgpack import decode

from outrider.distributed.link import HEARTBEAT_SECONDS, MISSED_HEARTBEATS
from outrider.executor.messages import Alive, Assign, Connected, Failed, Report, Start, encode

# For a process that gets no processor time, but is loading, or waits for a core or a disk
MISSED_WHILE_LOADING = 60
WAITING_STATES = {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}


def launch(connection: Connection) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "outrider.executor.child", str(connection.fileno())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.DEVNULL,
        pass_fds=[connection.fileno()],
        process_group=0,  # Ctrl-C is for the parent to act on
    )


class RankProcess:
    """Its last report is always `Failed`, unless it is closed first."""

    def __init__(self, order: Assign, report: Callable[[Report], None]) -> None:
        self.is_alive = True
        [self._spec], self._report = order.specs, report
        self._connection, theirs = Pipe()
        with theirs:
            try:
                self._process = launch(theirs)
            except OSError as error:
                raise OSError(f"{self._spec} got no process: {error}") from error
        self._orders: queue.SimpleQueue[Assign | Start | None] = queue.SimpleQueue()
        self._orders.put(order)
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._tell, self._watch)]
        for thread in self._threads:
            thread.start()

    def start(self, order: Start) -> None:
        self._orders.put(order)

    def close(self) -> None:
        self.is_alive = False
        self._process.kill()  # it holds nothing that outlives a request
        self._orders.put(None)
        for thread in self._threads:
            thread.join()
        self._connection.close()

    def _tell(self) -> None:
        """On a thread of its own, since a frozen process would hold up whoever writes to it."""
        with contextlib.suppress(OSError):  # it has died, and the watcher will say how
            while order := self._orders.get():
                self._connection.send_bytes(encode(order))

    def _watch(self) -> None:
        failure, patience = None, MISSED_WHILE_LOADING
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._is_silent(patience):
                    failure = Failed("it has stopped responding")
                    self._process.kill()
                    break
                match decode(self._connection.recv_bytes(), type=Report):
                    case Alive():
                        pass
                    case Failed() as reported:
                        failure = reported
                    case report:
                        patience = MISSED_HEARTBEATS if isinstance(report, Connected) else patience
                        self._report(report)
        explained = self._explain(self._process.wait(), failure)
        if self.is_alive:
            self.is_alive = False
            self._report(explained)

    def _is_silent(self, heartbeats: int) -> bool:
        """Counts waits and not seconds, so that time spent suspended is not held against it."""
        missed = dead = 0
        spent = math.inf  # not looked up until a heartbeat is late
        while missed < max(heartbeats, MISSED_WHILE_LOADING) and dead < MISSED_HEARTBEATS:
            if self._connection.poll(HEARTBEAT_SECONDS):
                return False
            before, (spent, states) = spent, self._activity()
            if spent > before:  # it is only slow, and its heartbeat waits for the GIL
                missed = dead = 0
                continue
            is_excused = heartbeats > MISSED_HEARTBEATS or states & WAITING_STATES
            missed, dead = missed + 1, dead + (psutil.STATUS_STOPPED in states or not is_excused)
        return True

    def _activity(self) -> tuple[float, set[str]]:
        """Its processor time, and what its threads are doing."""
        try:
            process = psutil.Process(self._process.pid)
            states: set[str] = {psutil.Process(each.id).status() for each in process.threads()}
            return sum(process.cpu_times()[:2]), states
        except psutil.Error:
            return 0.0, set()

    def _explain(self, status: int, failure: Failed | None) -> Failed:
        if failure:
            return Failed(f"{self._spec} failed: {failure.reason}", failure.bad_input)
        if status < 0:
            names = {each.value: each.name for each in signal.Signals}
            return Failed(f"{self._spec} was killed by {names.get(-status, f'signal {-status}')}")
        return Failed(f"{self._spec} exited with status {status}")
