"""A process that tries large grammars first, since llguidance can be killed but not interrupted.

`python -m outrider.sampling.vetting FD` is that process.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import psutil

from outrider import patience

Builder = Callable[[], str]  # of a grammar in Lark; it has to be picklable

MOST_BYTES = 300 << 20  # for one grammar
IDLE_SECONDS = 10  # after which the process gives its memory back
POLL_SECONDS = 0.02


class Vetting:
    def __init__(self, vocabulary: Callable[[], Any]) -> None:
        self._vocabulary = vocabulary
        self._turn = threading.Lock()
        self._running: tuple[psutil.Popen, Connection] | None = None

    def vet(self, build: Builder) -> str:
        while not self._turn.acquire(timeout=POLL_SECONDS):
            patience.check()
        try:
            try:
                outcome = self._ask(build)
            except (EOFError, OSError, psutil.Error):  # it may have left for being idle
                self._stop()
                outcome = self._ask(build)
        except BaseException as error:
            self._stop()
            if isinstance(error, EOFError | OSError | psutil.Error):
                raise ValueError(
                    "structured_outputs: the grammar's compiler has died of it"
                ) from None
            raise
        finally:
            self._turn.release()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _ask(self, build: Builder) -> Any:
        process, connection = self._running or self._start()
        seconds, memory = sum(process.cpu_times()[:2]), process.memory_info().rss
        connection.send(build)
        while not connection.poll(POLL_SECONDS):
            patience.check(sum(process.cpu_times()[:2]) - seconds)
            if process.memory_info().rss - memory > MOST_BYTES:
                raise patience.GaveUp(f"its grammar takes over {MOST_BYTES >> 20} MiB to compile")
        return connection.recv()

    def _start(self) -> tuple[psutil.Popen, Connection]:
        ours, theirs = Pipe()
        with theirs:
            process = psutil.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent to act on
            )
        self._running = process, ours
        ours.send(self._vocabulary())
        ours.recv()  # it has indexed that, which is not charged to any grammar
        return self._running

    def _stop(self) -> None:
        if running := self._running:
            self._running = None
            with contextlib.suppress(psutil.Error):
                running[0].kill()
                running[0].wait()
            running[1].close()


def _serve(parent: Connection) -> None:
    from outrider.sampling.grammar import Grammars

    os.nice(10)  # the stages come first
    vocabulary = parent.recv()
    grammars = Grammars(lambda: vocabulary)
    parent.send(grammars.tokenizer.vocab_size)
    while parent.poll(IDLE_SECONDS):
        try:
            parent.send(grammars.checked(parent.recv()))
        except (ValueError, RecursionError) as error:
            parent.send(error)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))
