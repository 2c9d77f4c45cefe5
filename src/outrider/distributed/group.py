"""The ranks that run one stage together, on one machine."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from outrider.distributed.collectives import LIBRARIES, Collectives, ProcessGroup, SharedMemory
from outrider.distributed.mesh import Meeting, Mesh
from outrider.errors import StageError


class Group:
    """All ranks make the same calls in the same order, each from one thread at a time.

    When a rank dies or closes, whoever waits for it gets a StageError and closes too, so the news
    reaches every rank. A group can then connect again; what was recorded with it stays valid.
    """

    def __init__(self, rank: int, size: int, device: torch.device | str) -> None:
        self.rank, self.size, self.device = rank, size, torch.device(device)
        self._root = self
        self._subgroups = {tuple(range(size)): self}
        self._meeting: Meeting | None = None
        self._mesh: Mesh
        self._collectives: Collectives | None = None
        self._rehearsing = False

    def subgroup(self, members: Iterable[int]) -> "Group":
        """Some of the ranks, this one included. All ranks name theirs in the same order, before
        `connect`. It connects and closes with this group."""
        ranks = tuple(members)
        if ranks not in self._subgroups:
            self._subgroups[ranks] = Group(ranks.index(self.rank), len(ranks), self.device)
            self._subgroups[ranks]._root = self
        return self._subgroups[ranks]

    def connect(self, folder: str | Path) -> None:
        """Waits for the others in a new, private folder. Its path must be short enough for a
        socket's: under 90 bytes."""
        self.close()
        meeting = self._meeting = Meeting(Path(folder))
        with self._connected():
            for number, (ranks, group) in enumerate(self._subgroups.items()):
                if group.size > 1:
                    group._join(meeting, f"{number}-{ranks[0]}")
        if self.size > 1 and self.device.type in LIBRARIES:
            threading.Thread(target=self._watch, args=(meeting, self._mesh), daemon=True).start()

    def close(self) -> None:
        """From any thread."""
        root = self._root
        if root._meeting is None or root._meeting.is_over:
            return
        root._meeting.abandon()
        for group in root._subgroups.values():
            if group._collectives:
                group._collectives.abort()

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """For a pass whose results do not matter. Collectives need no peer, and do nothing."""
        self._root._rehearsing = True
        try:
            yield
        finally:
            self._root._rehearsing = False

    def share(self, message: bytearray | None) -> bytearray:
        """Rank 0's message. The others pass None, and sleep until it comes."""
        if self.size == 1:
            assert message is not None
            return message
        with self._connected():
            if self.rank:
                return self._mesh.receive(0)
            assert message is not None
            self._mesh.send(message, self._mesh.peers)
            return message

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Every rank's message, on every rank."""
        if self.size == 1:
            return [message]
        messages = []
        with self._connected():
            for rank in range(self.size):  # in turn, as a socket holds only so much
                if rank == self.rank:
                    self._mesh.send(message, self._mesh.peers)
                messages.append(message if rank == self.rank else bytes(self._mesh.receive(rank)))
        return messages

    def all_reduce(self, x: Tensor) -> None:
        """Replaces a contiguous tensor with the sum of every rank's."""
        if self.size > 1 and x.numel() and not self._root._rehearsing:
            with self._connected():
                assert self._collectives
                self._collectives.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's tensor, all of one shape, as [ranks, ...]."""
        if self.size == 1 or not x.numel() or self._root._rehearsing:
            return torch.stack([x] * self.size)
        out = x.new_empty(self.size, *x.shape)
        with self._connected():
            assert self._collectives
            self._collectives.all_gather(x.contiguous(), out)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum of what every rank has for this one, in its tensor of [ranks, ...]."""
        if self.size == 1 or not x.numel() or self._root._rehearsing:
            return x[self.rank].clone()
        out = x.new_empty(x.shape[1:])
        with self._connected():
            assert self._collectives
            self._collectives.reduce_scatter(x.contiguous(), out)
        return out

    def confirm(self) -> None:
        """Waits for an accelerator, where an aborted collective raises nothing and leaves junk."""
        if self.size > 1 and self.device.type != "cpu":
            with self._connected():
                torch.get_device_module(self.device).synchronize(self.device)
            self._check()

    def _join(self, meeting: Meeting, name: str) -> None:
        self._collectives = None
        self._mesh = meeting.connect(name, self.rank, self.size)
        self._mesh.barrier(0)
        if library := LIBRARIES.get(self.device.type):
            store = str(meeting.folder / f"{name}.store")
            self._collectives = ProcessGroup(library, store, self.rank, self.size)
            self.all_reduce(torch.zeros(1, device=self.device))  # it meets at its first use
        else:
            self._collectives = SharedMemory(self._mesh)

    def _watch(self, meeting: Meeting, mesh: Mesh) -> None:
        """An accelerator's library would wait for a dead rank until its timeout."""
        mesh.wait_for_loss()
        if not meeting.is_over:
            self.close()

    @contextmanager
    def _connected(self) -> Iterator[None]:
        self._check()
        try:
            yield
        except (OSError, RuntimeError) as error:
            self.close()
            raise StageError(f"The ranks of a stage have lost each other: {error}") from error

    def _check(self) -> None:
        meeting = self._root._meeting
        if meeting is None or meeting.is_over:
            raise StageError("The ranks of a stage are not connected")
