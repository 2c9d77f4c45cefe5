"""How many cores and how much memory this process may really use."""

import os
import re
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import psutil

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores, within the affinity mask and any cgroup quota."""
    if hasattr(os, "sched_getaffinity"):
        # Two hardware threads of a core share its multipliers; a second worker there only waits.
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cpus = os.sched_getaffinity(0)
        cores = len({tuple(_words(root / topology.format(cpu))) or cpu for cpu in cpus})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def numa_nodes(root: Path = ROOT) -> dict[int, list[int]]:
    """By number, those that have processors within the affinity mask, and those processors."""
    nodes = {}
    for folder in root.glob("sys/devices/system/node/node[0-9]*"):
        cpus = {int(each.name[3:]) for each in folder.glob("cpu[0-9]*")}
        nodes[int(folder.name[4:])] = sorted(cpus & os.sched_getaffinity(0))
    return {number: cpus for number, cpus in sorted(nodes.items()) if cpus}


def processor(root: Path = ROOT) -> str:
    """What tells one model from another: its name and number, or its part number on Arm."""
    words = " ".join(_words(root / "proc/cpuinfo")[:200])
    found = re.search(r"cpu family : .*? stepping|CPU implementer : .*? CPU revision", words)
    return found[0] if found else ""


def has_bfloat16(root: Path = ROOT) -> bool:
    """Whether the processor multiplies it natively."""
    return "avx512_bf16" in _words(root / "proc/cpuinfo")


def free_memory(root: Path = ROOT) -> int:
    """Bytes that can be had without swapping, within any cgroup limit."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        match _words(group / "memory.max") or _words(group / "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                # Only anonymous memory counts: the checkpoint's cached pages give way.
                words = _words(group / "memory.stat")
                usage = dict(zip(words[::2], words[1::2]))
                free = min(free, int(limit) - int(usage.get("anon", usage.get("total_rss", 0))))
    return max(0, free)


def free_swap(root: Path = ROOT) -> int:
    """Bytes that can be had beyond `free_memory`, within any cgroup limit."""
    if sys.platform == "darwin":  # it compresses, and adds swap files as they are needed
        return psutil.virtual_memory().total
    words = _words(root / "proc/meminfo")
    free = int(dict(pairwise(words)).get("SwapFree:", 0)) << 10
    for group in _cgroups(root, "memory"):
        match _words(group / "memory.swap.max") + _words(group / "memory.swap.current"):
            case [limit, used] if limit.isdigit():
                free = min(free, int(limit) - int(used))
    return max(0, free)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in either version of the hierarchy."""
    for line in _words(root / "proc/self/cgroup"):
        match line.split(":", 2):
            case [_, controllers, path] if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / group


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
