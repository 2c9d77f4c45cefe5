"""How NCCL's and HCCL's groups are made and ended, with stand-ins that note what they are given."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from outrider.distributed.collectives import LIBRARIES, ProcessGroup
from outrider.distributed.device_link import DeviceSender
from support.helpers import eventually
from support.ranks import attempts, gloo


class Nccl:
    class Options:
        def __init__(self):
            self.config, self.group_id = SimpleNamespace(blocking=1), ""

    def __init__(self, store, rank, size, options):
        self.options, self.environment, self.is_aborted = options, dict(os.environ), False

    def abort(self):
        self.is_aborted = True

    def send(self, tensors, peer, tag):
        return SimpleNamespace(wait=lambda: None)


class Hccl(Nccl):
    def abort(self):
        """As in torch_npu."""

    def abort_hccl_comm(self, reason):
        self.is_aborted = True


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    native = SimpleNamespace(_distributed_c10d=SimpleNamespace(ProcessGroupHCCL=Hccl))
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(_C=native))
    monkeypatch.setattr(distributed, "ProcessGroupNCCL", Nccl, raising=False)


@pytest.mark.parametrize(
    ("kind", "prefix"), [("cuda", "TORCH_NCCL"), ("npu", "TORCH_HCCL"), ("npu", "HCCL")]
)
def test_no_watchdog_ends_the_process_even_under_torchrun(kind, prefix, monkeypatch):
    monkeypatch.setenv(switch := f"{prefix}_ASYNC_ERROR_HANDLING", "1")
    before = dict(os.environ)
    assert LIBRARIES[kind](distributed.HashStore(), 0, 2).environment[switch] == "0"
    assert dict(os.environ) == before


def test_nccl_is_asked_for_a_communicator_that_can_be_aborted():
    assert LIBRARIES["cuda"](distributed.HashStore(), 0, 2).options.config.blocking == 0


def test_the_ranks_of_an_hccl_group_share_a_name_that_no_other_has(tmp_path):
    groups = [
        ProcessGroup(LIBRARIES["npu"], str(tmp_path / name), rank, 2)
        for name in "ab"
        for rank in range(2)
    ]
    first, second, third, fourth = (each._group.options.group_id for each in groups)
    assert first == second != third == fourth


@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_closing_aborts_groups_and_links(kind, tmp_path, monkeypatch):
    group = ProcessGroup(LIBRARIES[kind], str(tmp_path / "store"), 0, 2)
    group.abort()
    monkeypatch.setitem(LIBRARIES, "cpu", LIBRARIES[kind])
    link = DeviceSender(distributed.HashStore(), torch.device("cpu"), {})
    link.wait_until_connected()
    link.close()
    assert group._group.is_aborted and link._group.is_aborted


def test_a_groups_store_outlasts_its_folder(tmp_path):
    """PyTorch's monitor polls it, and a group cannot end while that waits for a missing file."""
    (folder := tmp_path / "meeting").mkdir()
    stores = []

    def library(store, rank, size):
        stores.append(store)
        return Nccl(store, rank, size, None)

    for rank in range(2):
        ProcessGroup(library, str(folder / "store"), rank, 2)
    shutil.rmtree(folder)
    stores[0].set("dump", "")
    assert stores[1].check(["dump"])


def test_a_stores_file_stays_open_just_as_long_as_its_group_lives(tmp_path):
    def held():
        links = [each.readlink() for each in Path("/proc/self/fd").iterdir() if each.exists()]
        return links.count(tmp_path / "store")

    def join(rank):
        return ProcessGroup(gloo, str(tmp_path / "store"), rank, 2)

    groups = [each.result() for each in attempts(join, range(2))]
    assert held() == 2
    groups.clear()
    eventually(lambda: not held())
