"""Two machines made of network namespaces, with a cable that can be slow or cut. Needs root."""

import contextlib
import ctypes
import fcntl
import os
import secrets
import select
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")
CLONE_NEWNET, TUNSETIFF, IFF_TUN_NO_PI = 0x40000000, 0x400454CA, 0x1001


def enter(namespace: str) -> None:
    """Moves the calling thread, and with it the threads and processes that it starts."""
    with Path(namespace).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


class Network:
    def __init__(self, delay_seconds: float = 0) -> None:
        self.names = [f"outrider-{secrets.token_hex(4)}" for _ in ADDRESSES]
        self._cleanup, self._closing = contextlib.ExitStack(), threading.Event()
        for name in self.names:
            ip(f"netns add {name}")
            self._cleanup.callback(ip, f"netns delete {name}")
        if delay_seconds:
            self._lay_slow_cable(delay_seconds)
        else:
            ip(f"-n {self.names[0]} link add cable type veth peer name cable netns {self.names[1]}")
        for name, address in zip(self.names, ADDRESSES):
            ip(f"-n {name} address add {address}/24 dev cable")
            for device in ("lo", "cable"):
                ip(f"-n {name} link set {device} up")

    @contextlib.contextmanager
    def on(self, node: int) -> Iterator[None]:
        with Path("/proc/thread-self/ns/net").open() as home:
            enter(f"/run/netns/{self.names[node]}")
            try:
                yield
            finally:
                enter(f"/proc/self/fd/{home.fileno()}")

    def cut(self) -> None:
        ip(f"-n {self.names[1]} link set cable down")

    def mend(self) -> None:
        ip(f"-n {self.names[1]} link set cable up")

    def close(self) -> None:
        self._closing.set()
        self._cleanup.close()

    def _lay_slow_cable(self, seconds: float) -> None:
        """Packets wait here between two TUN devices, since not every kernel has netem."""
        ends = []
        for node, name in enumerate(self.names):
            with self.on(node):
                ends.append(end := os.open("/dev/net/tun", os.O_RDWR))
                fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH", b"cable", IFF_TUN_NO_PI))
            self._cleanup.callback(os.close, end)
            ip(f"-n {name} link set cable mtu 65000")
        carrier = threading.Thread(target=self._carry, args=(ends, seconds), daemon=True)
        carrier.start()
        self._cleanup.callback(carrier.join)

    def _carry(self, ends: list[int], seconds: float) -> None:
        packets: deque[tuple[float, int, bytes]] = deque()
        while not self._closing.is_set():
            wait = max(0, packets[0][0] - time.monotonic()) if packets else 0.1
            for end in select.select(ends, [], [], wait)[0]:
                packets.append((time.monotonic() + seconds, sum(ends) - end, os.read(end, 65536)))
            while packets and packets[0][0] <= time.monotonic():
                with contextlib.suppress(OSError):  # the cable is cut
                    os.write(*packets.popleft()[1:])
