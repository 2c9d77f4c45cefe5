"""Starts ranks by forking a process that has imported PyTorch already, which saves seconds each."""

import multiprocessing
import os
import sys
import threading
from pathlib import Path

from network import enter
from outrider.distributed import link
from outrider.executor import child as worker

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["outrider.executor.worker", "outrider.ops.cpu.backend", "pytest"])


def set_heartbeat(seconds, assign=setattr):
    for name, module in list(sys.modules.items()):
        if name.startswith("outrider.") and "HEARTBEAT_SECONDS" in vars(module):
            assign(module, "HEARTBEAT_SECONDS", seconds)


def run_worker(connection, environment, heartbeat, namespace):
    """Takes on what a child of the launching thread would inherit."""
    if namespace:
        enter(namespace)
    set_heartbeat(heartbeat)
    os.environ.clear()
    os.environ.update(environment)
    worker.main(connection)


def own_namespace():
    """The calling thread's, if a test has moved it."""
    if sys.platform != "linux":
        return None
    own = f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"
    return None if Path(own).samefile("/proc/self/ns/net") else own


class Forked:
    """Stands in for what `outrider.executor.cluster.process.launch` returns."""

    def __init__(self, connection):
        inherited = dict(os.environ), link.HEARTBEAT_SECONDS, own_namespace()
        self._process = context.Process(target=run_worker, args=(connection, *inherited))
        self._process.daemon = True
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self):
        self._process.join()
        return self._process.exitcode
