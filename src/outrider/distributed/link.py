"""A two-way connection between two processes, over gloo."""

import contextlib
import datetime
import hmac
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from outrider.distributed.rendezvous import Rendezvous, dist
from outrider.errors import StageError

HEARTBEAT_SECONDS, MISSED_HEARTBEATS = 2.0, 5
# gloo closes a connection for good when a wait times out, and an idle engine waits for ever.
FOREVER = datetime.timedelta(days=3650)
CONNECT_TIMEOUT = datetime.timedelta(seconds=10)  # both ends are known to be there by then
SEND_TIMEOUT = datetime.timedelta(seconds=60)  # for one frame

# gloo sends nothing until it has heard that a receive is posted, which would cost a round trip
# for each message. So some frames are always posted, and a message fills as many as it needs.
FRAME_BYTES, FRAMES_POSTED = 1 << 20, 8
LENGTH_BYTES = 8
DATA, NEVER_SENT = 0, 1  # tags


class Listener(NamedTuple):
    """The callbacks run on the link's own thread."""

    deliver: Callable[[bytearray], None]
    on_loss: Callable[[str], None]  # with what the peer did, as in "closed the connection"
    max_bytes: int
    missed_heartbeats: int | None  # this many in a row mean that a remote peer is lost


class Link:
    """gloo's waits block, so threads of its own do them. Each link is a private group of two,
    which lets several engines share a process."""

    def __init__(self, rendezvous: Rendezvous, name: str, end: int, listener: Listener) -> None:
        """Waits for the other end, as `rendezvous` allows. The two ends are 0 and 1."""
        store = rendezvous.meet(name, end)
        options = dist.ProcessGroupGloo._Options()
        options._timeout, options._threads = CONNECT_TIMEOUT, 1
        try:
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=rendezvous.address)]
            self._group = dist.ProcessGroupGloo(store, end, 2, options)
        except RuntimeError as error:
            raise StageError(f"{name} could not be connected: {error}") from None
        self._peer, self._listener = 1 - end, listener
        self._proofs = [rendezvous.proof(f"{name}/{each}") for each in (end, self._peer)]
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._beats = rendezvous.is_remote  # on one machine, the parent watches for frozen ranks
        self.expect_heartbeats(listener.missed_heartbeats)
        self._closing = False
        self._sender = threading.Thread(target=self._await_sends, name=f"send {name}", daemon=True)
        self._receiver = threading.Thread(target=self._receive_all, name=name, daemon=True)
        self.send(self._proofs[0])
        self._sender.start()
        self._receiver.start()

    def send(self, message: bytes | bytearray) -> None:
        """Never blocks. It posts from the caller's thread, as another might wait for a core."""
        framed = bytearray(len(message).to_bytes(LENGTH_BYTES, "little")) + message
        with self._sending, contextlib.suppress(RuntimeError):  # the receiver reports a loss
            for frame in torch.frombuffer(framed, dtype=torch.uint8).split(FRAME_BYTES):
                if not self._closing:
                    self._outbox.put(self._group.send([frame], self._peer, DATA))

    def expect_heartbeats(self, missed: int | None) -> None:
        """Takes effect with the next wait, so `deliver` is the place to call it."""
        silence = datetime.timedelta(seconds=(missed or 0) * HEARTBEAT_SECONDS)
        self._patience = silence if missed and self._beats else FOREVER

    def close(self, flush_seconds: float = 0) -> None:
        """A `Listener` callback must not call this, as it joins the thread that runs them."""
        with self._sending:
            if self._closing:
                return
            self._closing = True
        self._outbox.put(None)
        self._sender.join(flush_seconds)
        # The one thing that frees a blocked gloo call is a timeout elsewhere in its group.
        with contextlib.suppress(RuntimeError):
            doomed = self._group.recv([torch.zeros(1)], self._peer, NEVER_SENT)
            doomed.wait(datetime.timedelta(milliseconds=1))
        self._receiver.join()
        self._sender.join(0.1)  # a frame that was cut off halfway is left to SEND_TIMEOUT
        del self._group, self._listener  # frees a listening socket and a reference cycle

    def _await_sends(self) -> None:
        """Holds each frame until it has left, and fills silences with empty messages."""
        with contextlib.suppress(RuntimeError):
            while True:
                try:
                    leaving = self._outbox.get(timeout=HEARTBEAT_SECONDS if self._beats else None)
                except queue.Empty:
                    self.send(b"")
                    continue
                if leaving is None:
                    return
                leaving.wait(SEND_TIMEOUT)

    def _receive_all(self) -> None:
        try:
            frames = self._frames()
            if not hmac.compare_digest(self._assemble(frames, FRAME_BYTES), self._proofs[1]):
                raise ValueError("it is not part of this engine")
            while True:
                if message := self._assemble(frames, self._listener.max_bytes):
                    self._listener.deliver(message)
        except RuntimeError as error:
            reason = "has stopped responding" if "Timed out" in str(error) else "has disconnected"
        except Exception as error:  # whatever stops this thread, someone has to hear of it
            reason = f"sent a bad message: {error}"
        if not self._closing:
            self._listener.on_loss(reason)

    def _frames(self) -> Iterator[memoryview]:
        """Each frame is valid until the next is asked for."""

        def post(frame: np.ndarray) -> tuple[np.ndarray, Any]:
            return frame, self._group.recv([torch.from_numpy(frame)], self._peer, DATA)

        posted = deque(post(np.empty(FRAME_BYTES, np.uint8)) for _ in range(FRAMES_POSTED))
        while posted:
            frame, arrival = posted.popleft()
            arrival.wait(self._patience)
            yield frame.data
            with contextlib.suppress(RuntimeError):  # the peer has left, maybe after more frames
                posted.append(post(frame))
        raise RuntimeError("the connection is closed")

    @staticmethod
    def _assemble(frames: Iterator[memoryview], max_bytes: int) -> bytearray:
        first = next(frames)
        length = int.from_bytes(first[:LENGTH_BYTES], "little")
        if length > max_bytes:
            raise ValueError(f"it has {length} bytes, and the limit is {max_bytes}")
        message = bytearray(first[LENGTH_BYTES:][:length])
        while len(message) < length:
            message += next(frames)[: length - len(message)]
        return message
