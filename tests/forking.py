"""Starts ranks by forking a process that has imported PyTorch already, which saves seconds each."""

import multiprocessing
import os

from outrider.pipeline import worker

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["outrider.pipeline.relay", "outrider.backends.cpu.sparse"])


def run_worker(connection, environment):
    os.environ.clear()
    os.environ.update(environment)
    worker.main(connection)


class Forked:
    """Stands in for what `outrider.cluster.process.launch` returns."""

    def __init__(self, connection):
        self._process = context.Process(target=run_worker, args=(connection, dict(os.environ)))
        self._process.daemon = True
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self):
        self._process.join()
        return self._process.exitcode
