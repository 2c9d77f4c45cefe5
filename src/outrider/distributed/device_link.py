"""Carries intermediate tensors one way between two accelerators, with no stop in host memory.

A step's header goes ahead over the ordinary link, and tells the receiver how many rows to expect.
Transfers run in order, on a thread and a stream of their own. So a sender goes on computing while
its peer is busy, and whoever waits for a transfer can always be released.
"""

import queue
import threading
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from outrider.core.batch import Intermediates
from outrider.distributed.collectives import LIBRARIES, abort_group, open_group
from outrider.errors import StageError

SENDER, RECEIVER = 0, 1


def can_link(source: str, target: str) -> bool:
    """On one machine. The libraries join only cards of one kind, and no card to itself."""
    kind = torch.device(source).type
    return kind == torch.device(target).type and kind in LIBRARIES and source != target


class _End:
    _role: int

    def __init__(self, store: Any, device: torch.device, widths: dict[str, int]) -> None:
        """`store` is private to the link. This does not wait for the other end."""
        self._device, self._widths = device, widths
        self._runtime = torch.get_device_module(device)
        self._transfers: queue.SimpleQueue[tuple[Tensor, Any, Future[None]] | None]
        self._transfers = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._unfinished: set[Future[None]] = set()
        self._failure: str | None = None
        self._group: Any = None
        # The libraries connect at their first use, which should not fall in the first step.
        self._greeting = self._latest = self._start(torch.zeros(1, device=device))
        threading.Thread(target=self._run, args=(store,), name="device link", daemon=True).start()

    def wait_until_connected(self) -> None:
        self._greeting.result()

    def close(self, reason: str = "it was closed") -> None:
        """From any thread. Every unfinished and later call raises a StageError."""
        with self._lock:
            if self._failure:
                return
            self._failure = f"The link between two devices is lost: {reason}"
            unfinished, group = list(self._unfinished), self._group
        # Fail them before the abort, because an aborted transfer looks finished and leaves junk.
        for transfer in unfinished:
            transfer.set_exception(StageError(self._failure))
        self._transfers.put(None)
        if group:
            abort_group(group)

    def _start(self, data: Tensor) -> Future[None]:
        ready, transfer = self._runtime.Event(), Future[None]()
        ready.record(self._runtime.current_stream(self._device))
        with self._lock:
            if self._failure:
                raise StageError(self._failure)
            self._unfinished.add(transfer)
            self._transfers.put((data, ready, transfer))
        return transfer

    def _run(self, store: Any) -> None:
        try:
            self._runtime.set_device(self._device)
            self._group = open_group(LIBRARIES[self._device.type], store, self._role, 2)
            move = self._group.send if self._role == SENDER else self._group.recv
            stream = self._runtime.Stream()
            while not self._failure and (job := self._transfers.get()):
                data, ready, transfer = job
                with self._runtime.stream(stream):
                    ready.wait(stream)
                    move([data], 1 - self._role, 0).wait()  # which only makes the stream wait
                arrived = self._runtime.Event()
                arrived.record(stream)
                arrived.synchronize()
                with self._lock:
                    if not self._failure:
                        self._unfinished.remove(transfer)
                        transfer.set_result(None)
        except Exception as error:
            self.close(str(error))


class DeviceSender(_End):
    _role = SENDER

    def send(self, tensors: Intermediates) -> None:
        """Takes a copy, so that the stage can go on to its next step."""
        data = torch.cat([tensors[name].flatten().float() for name in self._widths])
        self._latest = self._start(data)

    def flush(self) -> None:
        """Waits until all that was sent has left the card."""
        self._latest.result()


class DeviceReceiver(_End):
    _role = RECEIVER

    def receive(self, rows: int) -> Intermediates:
        """Waits for the next step's tensors."""
        sizes = [rows * width for width in self._widths.values()]
        data = torch.empty(sum(sizes), dtype=torch.float32, device=self._device)
        self._start(data).result()
        return {name: part.view(rows, -1) for name, part in zip(self._widths, data.split(sizes))}
