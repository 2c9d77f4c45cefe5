"""A Redis server of the test's own, and a connector that misbehaves on request."""

import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from outrider.cache.stores import Connector
from outrider.kv_transfer.disk import DiskConnector


@contextmanager
def redis_server(*flags):
    """Gives the process and its URL."""
    pytest.importorskip("valkey")
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("neither valkey-server nor redis-server is installed")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket
        path = Path(folder, "socket")
        command = [program, "--port", "0", "--unixsocket", path, "--save", "", *flags]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
            try:
                while not path.exists():
                    assert process.poll() is None
                    time.sleep(0.005)
                yield process, f"unix://{path}"
            finally:
                process.kill()


class Hooked(DiskConnector):
    """Runs `Hooked.before(call, keys)` before each call that this process makes."""

    before = staticmethod(lambda call, keys: None)

    def has(self, keys):
        self.before("has", keys)
        return super().has(keys)

    def get(self, keys):
        self.before("get", keys)
        return super().get(keys)

    def put(self, entries):
        self.before("put", list(entries))
        super().put(entries)


class InMemory(Connector):
    """Over the dictionary that its config gives."""

    def __init__(self, config):
        self.entries = config["entries"]

    def has(self, keys):
        return [key in self.entries for key in keys]

    def get(self, keys):
        return [self.entries.get(key) for key in keys]

    def put(self, entries):
        self.entries.update(entries)

    def delete(self, keys):
        for key in keys:
            self.entries.pop(key, None)
