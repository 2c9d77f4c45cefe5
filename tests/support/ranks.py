"""The ranks of a stage as threads, which cost far less than processes."""

import datetime
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from outrider.distributed.group import Group


def groups_of(size):
    return [Group(rank, size, "cpu") for rank in range(size)]


def attempts(function, *arguments):
    """Calls `function` for every rank at once. Returns the finished futures."""
    with ThreadPoolExecutor(
        len(arguments[0]), initializer=torch.set_num_threads, initargs=[1]
    ) as pool:
        return [pool.submit(function, *each) for each in zip(*arguments)]


def together(function, groups, *arguments):
    def guarded(group, *rest):
        try:
            return function(group, *rest)
        except BaseException:
            group.close()  # or the others would wait for ever
            raise

    return [future.result() for future in attempts(guarded, groups, *arguments)]


def connect(groups):
    with tempfile.TemporaryDirectory() as folder:
        together(lambda group: group.connect(folder), groups)
    return groups


def gloo(store, rank, size):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = datetime.timedelta(seconds=20)
    return dist.ProcessGroupGloo(store, rank, size, options)
