"""The ranks of a stage as threads, which cost far less than processes."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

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
