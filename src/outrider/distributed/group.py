"""The ranks that run one stage together, on one machine."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.distributed.collectives import LIBRARIES, Collectives, ProcessGroup, SharedMemory
from outrider.distributed.mesh import Attempt, Mesh
from outrider.errors import StageError


class Connection(NamedTuple):
    attempt: Attempt
    mesh: Mesh
    collectives: Collectives


class Group:
    """All ranks make the same calls in the same order, each from one thread at a time.

    When a rank dies or closes, whoever waits for it gets a StageError and closes too, so every
    rank learns of it. A group can then connect again, and passes captured with it stay valid.
    """

    def __init__(self, rank: int, size: int, device: torch.device | str) -> None:
        self.rank, self.size, self.device = rank, size, torch.device(device)
        self._root: Group = weakref.proxy(self)
        self._subgroups: dict[tuple[int, ...], Group] = {}
        self._attempt: Attempt | None = None
        self._connection: Connection | None = None
        self._is_dry_run = False

    def subgroup(self, ranks: Iterable[int]) -> "Group":
        """Some of the ranks, this one included. All ranks name theirs in the same order, before
        `connect`. It connects and closes with this group."""
        ranks = tuple(ranks)
        if len(ranks) == self.size:
            return self
        if ranks not in self._subgroups:
            self._subgroups[ranks] = Group(ranks.index(self.rank), len(ranks), self.device)
            self._subgroups[ranks]._root = self._root
        return self._subgroups[ranks]

    def connect(self, folder: str | Path) -> None:
        """Waits for the others in a new, private folder, until one closes or the folder goes."""
        self.close()
        attempt = self._attempt = Attempt(Path(folder))
        with self._closing_on_failure():
            for number, (ranks, group) in enumerate([((0,), self), *self._subgroups.items()]):
                if group.size > 1:
                    group._join(attempt, f"{number}-{ranks[0]}")
        if self._connection and self.device.type in LIBRARIES:
            threading.Thread(target=self._watch, args=(self._connection,), daemon=True).start()

    def close(self) -> None:
        """From any thread. Sockets and memory go as soon as no call is using them."""
        root = self._root
        attempt, root._attempt = root._attempt, None
        if attempt:
            attempt.abandon()
        for group in (root, *root._subgroups.values()):
            connection, group._connection = group._connection, None
            if connection:
                connection.collectives.abort()

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """For a pass whose results do not matter. Collectives need no peer."""
        self._root._is_dry_run = True
        try:
            yield
        finally:
            self._root._is_dry_run = False

    def broadcast(self, message: bytearray | None) -> bytearray:
        """Rank 0's message. The others pass None, and sleep until it comes."""
        if self.rank:
            with self._connected() as connection:
                return connection.mesh.receive(0)
        assert message is not None
        if self.size > 1:
            with self._connected() as connection:
                connection.mesh.send(message)
        return message

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Every rank's message, on every rank."""
        messages = [message] * self.size
        if self.size > 1:
            with self._connected() as connection:
                for rank in range(self.size):  # in turn, as a socket holds only so much
                    if rank == self.rank:
                        connection.mesh.send(message)
                    else:
                        messages[rank] = bytes(connection.mesh.receive(rank))
        return messages

    def all_reduce(self, x: Tensor) -> None:
        """Replaces a contiguous tensor with the sum of every rank's."""
        if self._needs_peers(x):
            with self._connected() as connection:
                connection.collectives.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's tensor, all of one shape, as [ranks, ...]."""
        if not self._needs_peers(x):
            return torch.stack([x] * self.size)
        out = x.new_empty(self.size, *x.shape)
        with self._connected() as connection:
            connection.collectives.all_gather(x.contiguous(), out)
        return out

    def confirm(self) -> None:
        """Waits for an accelerator, where an aborted collective raises nothing and leaves junk."""
        if self.size > 1 and self.device.type != "cpu":
            with self._connected() as connection:
                torch.get_device_module(self.device).current_stream(self.device).synchronize()
                if connection.attempt.is_over:
                    raise ConnectionError("a collective was aborted")

    def _needs_peers(self, x: Tensor) -> bool:
        return self.size > 1 and x.numel() > 0 and not self._root._is_dry_run

    def _join(self, attempt: Attempt, name: str) -> None:
        mesh = attempt.connect(name, self.rank, self.size)
        mesh.barrier(0)
        if library := LIBRARIES.get(self.device.type):
            store = str(attempt.folder / f"{name}.store")
            collectives = ProcessGroup(library, store, self.rank, self.size)
            self._connection = Connection(attempt, mesh, collectives)
            self.all_reduce(torch.zeros(1, device=self.device))  # NCCL connects at first use
        else:
            self._connection = Connection(attempt, mesh, SharedMemory(mesh))

    def _watch(self, connection: Connection) -> None:
        """An accelerator's library would wait for a dead rank until its timeout."""
        connection.mesh.wait_for_loss()
        if not connection.attempt.is_over:
            self.close()

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        connection = self._connection
        if connection is None or connection.attempt.is_over:
            raise StageError("The ranks of a stage are not connected")
        with self._closing_on_failure():
            yield connection

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            self.close()
            raise StageError(f"The ranks of a stage have lost each other: {error}") from error
