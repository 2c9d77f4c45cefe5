"""The parent's handle on a stage's process."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from typing import TypeVar

from msgspec.msgpack import decode

from outrider.errors import StageError
from outrider.pipeline.messages import (
    HEARTBEAT_SECONDS,
    Alive,
    Failed,
    Progress,
    Report,
    StageSpec,
    Start,
    encode,
)
from outrider.progress import Advance

MISSED_HEARTBEATS = 5

Expected = TypeVar("Expected")


class StageProcess:
    def __init__(
        self, spec: StageSpec, advance: Advance, on_death: Callable[[Exception], None]
    ) -> None:
        self.spec = spec
        self._connection, theirs = Pipe()
        self._reports: queue.SimpleQueue[Report | Exception] = queue.SimpleQueue()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "outrider.pipeline.worker", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent to act on
            )
        self._watcher = threading.Thread(target=self._watch, args=(advance, on_death), daemon=True)
        self._watcher.start()
        self.tell(spec)

    def tell(self, message: StageSpec | Start) -> None:
        with contextlib.suppress(OSError):  # it has died, and `expect` will say how
            self._connection.send_bytes(encode(message))

    def expect(self, kind: type[Expected]) -> Expected:
        report = self._reports.get()
        if isinstance(report, Exception):
            raise report
        assert isinstance(report, kind)
        return report

    def close(self) -> None:
        self._process.kill()  # it holds nothing that outlives a request
        self._watcher.join()
        self._connection.close()

    def _watch(self, advance: Advance, on_death: Callable[[Exception], None]) -> None:
        failure, is_beating = None, False
        with contextlib.suppress(EOFError, OSError):
            while True:
                if is_beating and self._is_silent():
                    failure = Failed("it has stopped responding", bad_input=False)
                    self._process.kill()
                    break
                match decode(self._connection.recv_bytes(), type=Report):
                    case Alive():
                        is_beating = True
                    case Progress(size):
                        advance(size)
                    case Failed() as last_words:
                        failure = last_words
                    case report:
                        self._reports.put(report)
        error = self._explain(self._process.wait(), failure)
        self._reports.put(error)
        on_death(error)

    def _is_silent(self) -> bool:
        """Counts waits and not seconds, so that time spent suspended is not held against it."""
        return not any(self._connection.poll(HEARTBEAT_SECONDS) for _ in range(MISSED_HEARTBEATS))

    def _explain(self, status: int, failure: Failed | None) -> Exception:
        if failure:
            kind = ValueError if failure.bad_input else StageError
            return kind(f"{self.spec} failed: {failure.reason}")
        if status < 0:
            return StageError(f"{self.spec} was killed by {signal.Signals(-status).name}")
        return StageError(f"{self.spec} exited with status {status}")
