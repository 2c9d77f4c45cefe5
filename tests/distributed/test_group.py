import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
from torch import distributed

from outrider.distributed import collectives
from outrider.distributed.group import Group
from outrider.errors import StageError
from support.forking import context
from support.helpers import eventually
from support.ranks import attempts, connect, groups_of, together


def gloo(store, rank, size):
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return distributed.ProcessGroupGloo(store, rank, size, options)


@pytest.fixture(params=["shared memory", "torch.distributed"])
def transport(request, monkeypatch):
    """gloo stands in for an accelerator's library."""
    if request.param == "torch.distributed":
        monkeypatch.setitem(collectives.LIBRARIES, "cpu", gloo)


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def all_lost(futures):
    return all(isinstance(future.exception(), StageError) for future in futures)


@pytest.mark.parametrize("size", [2, 3])
def test_every_rank_gets_the_same_sum_and_the_same_parts(size, transport):
    groups = connect(groups_of(size))
    for rows in (0, 1, 7, collectives.ROUND_BYTES // 400 // 3 * 3 + 6, 2):
        parts = torch.randn(size, rows, 100, generator=torch.Generator().manual_seed(rows))
        gathered = together(lambda group, x: group.all_gather(x[:, 3:]), groups, parts)
        assert all(torch.equal(each, parts[..., 3:]) for each in gathered)
        sums = parts.clone()
        together(Group.all_reduce, groups, sums)
        assert all(torch.equal(each, sums[0]) for each in sums)
        torch.testing.assert_close(sums[0], parts.sum(0))
    groups[0].close()


def test_subgroups_keep_apart(transport):
    groups = groups_of(4)
    rows = [group.subgroup([0, 1] if group.rank < 2 else [2, 3]) for group in groups]
    columns = [group.subgroup(range(group.rank % 2, 4, 2)) for group in groups]
    connect(groups)
    for subgroups, expected in ((rows, [3, 3, 12, 12]), (columns, [5, 10, 5, 10])):
        values = torch.tensor([[1.0], [2], [4], [8]])
        together(Group.all_reduce, subgroups, values)
        assert values.flatten().tolist() == expected
    groups[0].close()


def test_messages_of_any_length_reach_every_rank():
    groups = connect(groups_of(3))
    for size in (0, 5, 1 << 20):
        message = bytearray(os.urandom(size))
        assert together(Group.broadcast, groups, [message, None, None]) == [message] * 3
        messages = [bytes(message[rank:]) for rank in range(3)]
        assert together(Group.gather_bytes, groups, messages) == [messages] * 3


def test_an_idle_rank_sleeps():
    def idle(group):
        if group.rank == 0:
            time.sleep(0.2)
        started = time.thread_time()
        group.broadcast(bytearray(1) if group.rank == 0 else None)
        return time.thread_time() - started

    assert together(idle, connect(groups_of(2)))[1] < 0.05


@pytest.mark.parametrize("closer", [0, 2])
def test_closing_frees_every_rank_that_waits_and_the_group_can_meet_again(closer):
    groups = connect(groups_of(3))

    def close_soon():
        eventually(lambda: groups[closer]._attempt)
        time.sleep(0.03)
        groups[closer].close()

    def all_freed(*waits):
        return all_lost(attempts(lambda call: call(), [*waits, close_soon])[:-1])

    assert all_freed(lambda: groups[0].all_reduce(torch.ones(1)))
    connect(groups)
    assert all_freed(lambda: groups[1].broadcast(None))
    with tempfile.TemporaryDirectory() as folder:  # rank 1 never comes
        assert all_freed(lambda: groups[0].connect(folder), lambda: groups[2].connect(folder))
    values = torch.ones(3, 1)
    together(Group.all_reduce, connect(groups), values)
    assert values.flatten().tolist() == [3, 3, 3]


def test_a_long_path_works_and_closing_leaves_no_file_open(tmp_path):
    (folder := tmp_path / ("long" * 40)).mkdir()
    groups, before = groups_of(2), open_files()
    together(lambda group: group.connect(folder), groups)
    together(Group.close, groups)
    assert open_files() <= before


def test_ranks_out_of_step_fail_rather_than_mix_tensors():
    groups = connect(groups_of(2))
    assert all_lost(attempts(Group.all_reduce, groups, [torch.ones(1), torch.ones(2)]))


def join_and_die(folder):
    _, second = groups_of(2)
    second.connect(folder)
    second.broadcast(None)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_rank_is_noticed():
    first, _ = groups_of(2)
    with tempfile.TemporaryDirectory() as folder:
        (child := context.Process(target=join_and_die, args=[folder])).start()
        first.connect(folder)
    first.broadcast(bytearray(1))
    with pytest.raises(StageError, match="lost each other"):
        first.all_reduce(torch.ones(1))
    child.join()
