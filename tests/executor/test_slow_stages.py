"""Telling a process that is slow from one that is dead."""

import itertools
from types import SimpleNamespace

import psutil
import pytest

from outrider.executor.cluster.process import MISSED_HEARTBEATS, MISSED_WHILE_LOADING, RankProcess


@pytest.mark.parametrize(
    ("progress", "state", "waits"),
    [
        (1, psutil.STATUS_SLEEPING, None),  # it computes, and its heartbeat waits for the GIL
        (0, psutil.STATUS_RUNNING, MISSED_WHILE_LOADING),  # it waits for a core
        (0, psutil.STATUS_DISK_SLEEP, MISSED_WHILE_LOADING),
        (0, psutil.STATUS_SLEEPING, MISSED_HEARTBEATS),
        (0, psutil.STATUS_STOPPED, MISSED_HEARTBEATS),
    ],
)
def test_how_long_a_silence_is_borne(progress, state, waits):
    polls, seconds = itertools.count(), itertools.count(0, progress)
    rank = SimpleNamespace(
        _connection=SimpleNamespace(poll=lambda timeout: next(polls) == 1000),
        _activity=lambda: (next(seconds), {state}),
    )
    is_dead = RankProcess._is_silent(rank, MISSED_HEARTBEATS)
    assert (next(polls) if is_dead else None) == waits
