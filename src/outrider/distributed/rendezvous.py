"""Where two processes find each other, and how each shows that it belongs."""

import datetime
import hmac
import ipaddress
import math
import os
import socket
import threading
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import distributed

from outrider.errors import StageError

dist: Any = distributed  # its stubs leave out gloo and the process groups' constructors

LOOPBACK = "127.0.0.1"
STORE_TIMEOUT = datetime.timedelta(seconds=10)
CARD_TIMEOUT = datetime.timedelta(seconds=60)  # a peer may be connecting another link first
POLL_SECONDS = 0.02


@dataclass
class Rendezvous:
    store: dist.Store
    key: bytes  # known to both ends, and to nobody else
    address: str = LOOPBACK  # this end's
    is_remote: bool = False
    called_off: threading.Event = field(default_factory=threading.Event)
    deadline: float = math.inf  # on the monotonic clock

    def proof(self, claim: str) -> bytes:
        return sign(self.key, claim.encode())

    def meet(self, name: str, end: int) -> dist.Store:
        """Waits until both ends are there, since a wait inside gloo could not be called off.
        Returns a part of the store that only they use."""
        private = dist.PrefixStore(self.proof(name).hex(), self.store)
        private.set(f"end {end}", "")
        while not private.check([f"end {1 - end}"]):
            if self.called_off.wait(POLL_SECONDS) or time.monotonic() > self.deadline:
                raise StageError(f"the other end of {name} did not come")
        return private


def sign(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")


def file_store(path: str) -> dist.Store:
    """For one machine, where a TCP store would be one more open port."""
    store = dist.FileStore(path, -1)
    store.set_timeout(STORE_TIMEOUT)
    return store


def lasting_store(path: str) -> dist.Store:
    """A file store that still works once its folder has been removed.

    An accelerator's group polls its store for as long as it lives, and a store whose file is
    missing waits for it. So this one names its file by a descriptor, which closes after it.
    """
    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        store = dist.FileStore(f"/proc/self/fd/{file}", -1)
    except BaseException:
        os.close(file)
        raise
    weakref.finalize(store, os.close, file).atexit = False
    store.set_timeout(CARD_TIMEOUT)
    return store


def host_store(host: str, port: int) -> dist.Store:
    """Listens on `host` alone, which a TCPStore left to itself would not."""
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    listener = socket.create_server((host, port), family=family)
    near = LOOPBACK if ipaddress.ip_address(host).is_unspecified else host
    return dist.TCPStore(
        near,
        port,
        is_master=True,
        timeout=STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_store(host: str, port: int) -> dist.Store:
    return dist.TCPStore(host, port, timeout=STORE_TIMEOUT)


def resolve(host: str) -> str:
    """IPv4 if there is a choice, so that all nodes choose alike."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def address_towards(address: str) -> str:
    """The local address that is routed to `address`. A UDP socket's connect sends nothing."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return probe.getsockname()[0]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
