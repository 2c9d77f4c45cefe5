"""A rank's share of a machine that has several NUMA nodes, such as one for each socket."""

import ctypes
import os
import platform
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from outrider import resources

MBIND = {"x86_64": 237, "aarch64": 235}  # the system call's number; libc does not wrap it
MPOL_PREFERRED = 1  # a full node then spills over, where binding would kill the process
_syscall = ctypes.CDLL(None).syscall


class NumaNode(NamedTuple):
    number: int
    cpus: list[int]

    def attract(self, memory: Tensor) -> None:
        """Has these untouched pages made on this node. If that is refused, only speed is lost."""
        if call := MBIND.get(platform.machine()):
            words = self.number // 64 + 1
            mask = (ctypes.c_uint64 * words)(*[0] * (words - 1), 1 << self.number % 64)
            start, size, policy, bits, flags = map(
                ctypes.c_ulong, (memory.data_ptr(), len(memory), MPOL_PREFERRED, 64 * words + 1, 0)
            )
            _syscall(ctypes.c_long(call), start, size, policy, mask, bits, flags)


def nodes_for(threads: int, seat: tuple[int, int], root: Path = resources.ROOT) -> list[NumaNode]:
    """Where its threads and weights go. None if the nodes and the ranks do not divide evenly, or if
    the threads would crowd a node: the system then places them."""
    (rank, ranks), nodes = seat, [NumaNode(*each) for each in resources.numa_nodes(root).items()]
    count = len(nodes)
    if count < 2 or (count % ranks and ranks % count) or os.environ.get("OUTRIDER_NUMA") == "0":
        return []
    if -(-threads * ranks // count) > min(len(node.cpus) for node in nodes):
        return []
    return nodes[rank * count // ranks :][: max(1, count // ranks)][:threads]
