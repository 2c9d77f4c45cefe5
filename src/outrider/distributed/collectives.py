"""Two ways for ranks to sum and gather tensors. Either gives every rank the same bits."""

import importlib
import mmap
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.distributed.mesh import Mesh
from outrider.distributed.rendezvous import dist, lasting_store

# A longer tensor goes through in rounds, each of which stays in the processor's cache.
ROUND_BYTES = 1 << 20
# From here on it pays to pass a second barrier, so that each rank adds up only a part.
SCATTER_BYTES = 1 << 18

Array = NDArray[Any]
Library = Callable[[Any, int, int], Any]  # (store, rank, size) -> a process group

_environment = threading.Lock()


class SharedMemory:
    """Each rank writes to an outbox that the others have mapped. No file is left behind.

    Rounds alternate between its two halves. A rank that has passed one round's barrier knows that
    all have finished reading the round before, so one barrier for each round is enough.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._half = mesh, 0
        files = {mesh.rank: os.memfd_create("outrider")}
        try:
            os.ftruncate(files[mesh.rank], 2 * ROUND_BYTES)
            files |= mesh.swap_files(files[mesh.rank])
            outboxes = [mmap.mmap(files[rank], 2 * ROUND_BYTES) for rank in range(mesh.size)]
        finally:
            for file in files.values():
                os.close(file)
        self._outboxes = [np.frombuffer(each, np.uint8).reshape(2, -1) for each in outboxes]

    def all_reduce(self, x: Tensor) -> None:
        ranks = self._mesh.size
        if ranks > 2 and x.nbytes >= SCATTER_BYTES and x.numel() % ranks == 0:
            parts = x.view(ranks, -1)
            self._reduce_scatter(parts, parts[self._mesh.rank])
            self.all_gather(parts[self._mesh.rank], parts)
            return
        values = x.view(1, -1).numpy()
        for where, outboxes in self._rounds(values):
            _add([outbox[0] for outbox in outboxes], values[0, where])

    def _reduce_scatter(self, x: Tensor, out: Tensor) -> None:
        results = out.view(-1).numpy()
        for where, outboxes in self._rounds(x.view(len(x), -1).numpy()):
            _add([outbox[self._mesh.rank] for outbox in outboxes], results[where])

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        results = out.view(len(out), x.numel()).view(torch.uint8).numpy()
        for where, outboxes in self._rounds(x.view(1, -1).view(torch.uint8).numpy()):
            for result, outbox in zip(results, outboxes):
                result[where] = outbox[0]

    def abort(self) -> None:
        """Nothing to do: it waits only on the mesh, whose sockets the group shuts down."""

    def _rounds(self, values: Array) -> Iterator[tuple[slice, list[Array]]]:
        """Yields each round's columns of `values`, and every rank's values for them."""
        most = ROUND_BYTES // (len(values) * values.itemsize)
        for start in range(0, values.shape[1], most):
            own = values[:, start : start + most]
            self._half ^= 1
            parts = [np.ndarray(own.shape, own.dtype, each[self._half]) for each in self._outboxes]
            parts[self._mesh.rank][:] = own
            self._mesh.barrier(values.nbytes)
            yield slice(start, start + most), parts


def _add(parts: list[Array], out: Array) -> None:
    with np.errstate(all="ignore"):
        np.add(parts[0], parts[1], out=out)
        for part in parts[2:]:
            out += part


class ProcessGroup:
    """A private group of torch.distributed, so that several engines can share a process."""

    def __init__(self, library: Library, path: str, rank: int, size: int) -> None:
        self._group = open_group(library, lasting_store(path), rank, size)

    def all_reduce(self, x: Tensor) -> None:
        self._group.allreduce([x]).wait()

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._group._allgather_base(out.view(-1), x.view(-1)).wait()

    def abort(self) -> None:
        abort_group(self._group)


Collectives = SharedMemory | ProcessGroup


def open_group(library: Library, store: Any, rank: int, size: int) -> Any:
    """The group's threads read its store until they end, so the store has to outlive it."""
    group = library(store, rank, size)
    weakref.finalize(group, id, store).atexit = False
    return group


def abort_group(group: Any) -> None:
    """From any thread. HCCL inherits an `abort` that does nothing."""
    if hasattr(group, "abort_hccl_comm"):
        group.abort_hccl_comm("a rank has been lost or closed")
    else:
        group.abort()


def _nccl(store: Any, rank: int, size: int) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0  # NCCL lets another thread abort only such a communicator
    with _surviving_peers("TORCH_NCCL"):
        return dist.ProcessGroupNCCL(store, rank, size, options)


def _hccl(store: Any, rank: int, size: int) -> Any:
    kind = importlib.import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL
    options = kind.Options()
    # HCCL refuses a name that is in use. All ranks take the one that was proposed first.
    options.group_id = store.compare_set("group id", "", uuid.uuid4().hex).decode()
    with _surviving_peers("TORCH_HCCL", "HCCL"):  # older releases read the second
        return kind(store, rank, size, options)


@contextmanager
def _surviving_peers(*prefixes: str) -> Iterator[None]:
    """A group's watchdog would end this process when a peer dies, and with it the recovery.

    Only the environment turns that off, and torchrun exports the opposite. It is read as a group is
    made, so the program's own groups keep their settings. Desync debugging would turn it on again.
    """
    switches = ("ASYNC_ERROR_HANDLING", "DESYNC_DEBUG")
    names = [f"{prefix}_{switch}" for prefix in prefixes for switch in switches]
    with _environment:
        before = {name: os.environ[name] for name in names if name in os.environ}
        os.environ.update(dict.fromkeys(names, "0"))
        try:
            yield
        finally:
            os.environ.update(before)
            for name in set(names).difference(before):
                del os.environ[name]


LIBRARIES: dict[str, Library] = {"cuda": _nccl, "npu": _hccl}  # by the type of device
