"""One-way connections between two processes, over gloo."""

import datetime
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

dist: Any = distributed  # its stubs leave out most of gloo

# gloo closes a connection for good when a wait times out, and an idle engine waits for ever.
# A peer that exits is noticed at once, by its closed socket.
FOREVER = datetime.timedelta(days=3650)
MEETING_TIMEOUT = datetime.timedelta(seconds=120)
SENDER, RECEIVER = 0, 1


def meeting_point(path: str) -> dist.Store:
    """A file, where a TCP store would be one more open port."""
    store = dist.FileStore(path, -1)
    store.set_timeout(MEETING_TIMEOUT)
    return store


def _connect(store: dist.Store, name: str, role: int) -> dist.ProcessGroupGloo:
    """A private group of two, so that several engines can share a process."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = MEETING_TIMEOUT
    options._threads = 1
    return dist.ProcessGroupGloo(dist.PrefixStore(name, store), role, 2, options)


class Sender:
    """gloo's `send` blocks until the peer receives, so a thread of its own makes the call."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self._group = _connect(store, name, SENDER)
        self._outbox: queue.SimpleQueue[bytearray | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"send {name}", daemon=True)
        self._thread.start()

    def send(self, message: bytearray) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        """Returns once the peer has taken all messages, or has gone."""
        self._outbox.put(None)
        self._thread.join()
        del self._group

    def _run(self) -> None:
        while (message := self._outbox.get()) is not None:
            # A message longer than its receiver expects would abort that process.
            header = torch.tensor([len(message)], dtype=torch.int64)
            try:
                for part in (header, torch.frombuffer(message, dtype=torch.uint8)):
                    self._group.send([part], RECEIVER, 0).wait(FOREVER)
            except RuntimeError:
                return  # the peer has gone, which whoever started it reports


class Receiver:
    """Hands each message to `deliver`, on a thread of its own, until the peer has gone."""

    def __init__(self, store: dist.Store, name: str, deliver: Callable[[bytearray], None]) -> None:
        self._group = _connect(store, name, RECEIVER)
        self._deliver = deliver
        self._thread = threading.Thread(target=self._run, name=f"receive {name}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Nothing frees a blocked `recv`, so the peer has to have gone first."""
        self._thread.join()
        del self._group

    def _run(self) -> None:
        header = torch.zeros(1, dtype=torch.int64)
        while True:
            try:
                self._group.recv([header], SENDER, 0).wait(FOREVER)
                message = bytearray(int(header))
                payload = torch.frombuffer(message, dtype=torch.uint8)
                self._group.recv([payload], SENDER, 0).wait(FOREVER)
            except RuntimeError:
                return
            self._deliver(message)
