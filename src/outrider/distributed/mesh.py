"""Unix sockets between every two ranks of a group. A closed socket is how a lost rank shows."""

import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

# Ranks reach a collective within about this of each other, and waking from sleep costs more than
# the collective does.
SPIN_SECONDS = 1e-3
POLL_SECONDS = 0.01
NUMBER = struct.Struct("q")
ABANDONED = "abandoned"


class Attempt:
    """One attempt to connect, and the sockets that came of it. Any thread may abandon it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_over = False
        self._sockets: list[socket.socket] = []
        self._lock = threading.Lock()

    def abandon(self) -> None:
        with self._lock:
            self.is_over = True
            for each in self._sockets:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)  # unlike `close`, it wakes whoever waits
        with contextlib.suppress(OSError):  # for the peers that have no socket to this rank yet
            (self.folder / ABANDONED).touch()

    def __del__(self) -> None:
        for each in self._sockets:
            each.close()

    def connect(self, name: str, rank: int, size: int) -> "Mesh":
        """Each rank calls those below it, and answers those above."""
        with _short_path(self.folder) as folder, socket.socket(socket.AF_UNIX) as listener:
            unready = folder / f"{name}.{rank}~"
            listener.bind(str(unready))
            listener.listen(size)
            unready.rename(folder / f"{name}.{rank}")  # so a refused call means a lost rank
            peers = {peer: self._call(folder / f"{name}.{peer}", rank) for peer in range(rank)}
            peers |= [self._answer(listener) for _ in range(rank + 1, size)]
        return Mesh(rank, dict(sorted(peers.items())))

    def _call(self, address: Path, rank: int) -> socket.socket:
        while not address.exists():
            self._check()
            time.sleep(POLL_SECONDS)
        line = socket.socket(socket.AF_UNIX)
        self._keep(line).connect(str(address))
        line.sendall(NUMBER.pack(rank))
        return line

    def _answer(self, listener: socket.socket) -> tuple[int, socket.socket]:
        calls = _poller([listener], select.POLLIN)
        while not calls.poll(1000 * POLL_SECONDS):
            self._check()
        line = self._keep(listener.accept()[0])
        return NUMBER.unpack(_read(line, NUMBER.size))[0], line

    def _keep(self, line: socket.socket) -> socket.socket:
        line.settimeout(None)  # whatever default the program has set
        with self._lock:
            self._sockets.append(line)
        self._check()
        return line

    def _check(self) -> None:
        if self.is_over or (self.folder / ABANDONED).exists() or not self.folder.exists():
            raise ConnectionError("the attempt to connect was abandoned")


class Mesh:
    """A socket also orders memory: what a rank wrote before it sent is seen after the receipt."""

    def __init__(self, rank: int, peers: dict[int, socket.socket]) -> None:
        self.rank, self.size, self.peers = rank, len(peers) + 1, peers
        self._arrivals = {peer: _poller(peers.values(), select.POLLRDHUP) for peer in peers}
        for peer, poller in self._arrivals.items():
            poller.modify(peers[peer], select.POLLIN)

    def barrier(self, purpose: int) -> None:
        """All ranks must pass the same `purpose`, which catches any that is out of step."""
        token = NUMBER.pack(purpose)
        for line in self.peers.values():
            line.sendall(token, socket.MSG_NOSIGNAL)
        for peer, line in self.peers.items():
            self._await(peer)
            if _read(line, NUMBER.size) != token:
                raise ConnectionError("a rank is out of step")

    def send(self, message: bytes | bytearray) -> None:
        """To every peer."""
        for line in self.peers.values():
            for part in (NUMBER.pack(len(message)), message):
                line.sendall(part, socket.MSG_NOSIGNAL)

    def receive(self, peer: int) -> bytearray:
        line = self.peers[peer]
        self._await(peer)
        return _read(line, *NUMBER.unpack(_read(line, NUMBER.size)))

    def swap_files(self, descriptor: int) -> dict[int, int]:
        """Gives each peer an open file, and returns theirs."""
        for line in self.peers.values():
            socket.send_fds(line, [b"f"], [descriptor], socket.MSG_NOSIGNAL)
        received = {peer: socket.recv_fds(line, 1, 1)[1] for peer, line in self.peers.items()}
        theirs = {peer: files[0] for peer, files in received.items() if files}
        if len(theirs) < len(received):
            for each in theirs.values():
                os.close(each)
            raise ConnectionError("a rank has gone")
        return theirs

    def wait_for_loss(self) -> None:
        _poller(self.peers.values(), select.POLLRDHUP).poll()

    def _await(self, peer: int) -> None:
        """Spins, and then sleeps, until the peer has sent something or any rank has gone."""
        arrival, deadline = self._arrivals[peer], time.perf_counter() + SPIN_SECONDS
        while not (events := arrival.poll(0 if time.perf_counter() < deadline else None)):
            os.sched_yield()
        if self.peers[peer].fileno() not in dict(events):
            raise ConnectionError("a rank has gone")


@contextlib.contextmanager
def _short_path(folder: Path) -> Iterator[Path]:
    """A socket's address has room for 107 bytes, and TMPDIR may be longer."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _poller(lines: Iterable[socket.socket], events: int) -> "select.poll":
    poller = select.poll()
    for line in lines:
        poller.register(line, events)
    return poller


def _read(line: socket.socket, size: int) -> bytearray:
    message = bytearray(size)
    rest = memoryview(message)
    while rest:
        if not (count := line.recv_into(rest)):
            raise ConnectionError("a rank has gone")
        rest = rest[count:]
    return message
