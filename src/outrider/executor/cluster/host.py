"""The ranks of one machine."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from outrider.distributed.rendezvous import sign
from outrider.executor.cluster.process import RankProcess
from outrider.executor.messages import Assign, Connected, RankSpec, Report, Start, Status

Reporter = Callable[[Report], None]


class Rank(Protocol):
    is_alive: bool

    def start(self, order: Start) -> None: ...

    def close(self) -> None: ...


class Host:
    """Orders come from one thread. Each of them also restarts the ranks that have died."""

    def __init__(self, secret: bytes, notify: Callable[[Status], None]) -> None:
        self._secret, self._notify = secret, notify
        self._specs: list[RankSpec] = []
        self._ranks: dict[tuple[int, int], Rank] = {}
        self._directory = str(Path.cwd())  # the program may have left it by the time of a restart
        self._folder, self._incarnation = "", -1
        self._connected: set[tuple[int, int]] = set()

    def adopt(self, spec: RankSpec, rank: Rank) -> None:
        """For the rank that runs in this very process."""
        self._ranks[spec.id] = rank

    def obey(self, order: Assign | Start) -> None:
        if isinstance(order, Assign):
            self._specs, self._plan = order.specs, order.plan
        for spec in self._specs:
            if spec.id in self._ranks and not self._ranks[spec.id].is_alive:
                self._ranks.pop(spec.id).close()
            if spec.id not in self._ranks:
                own = Assign(self._plan, [spec], self._directory)
                self._ranks[spec.id] = RankProcess(own, partial(self.report, spec))
        if isinstance(order, Start):
            self._start(order)

    def report(self, spec: RankSpec, report: Report) -> None:
        if report == Connected(self._incarnation):
            self._connected.add(spec.id)
            if len(self._connected) == len(self._specs):
                self._remove_folder()  # now, so that not even a kill leaves the folder behind
        self._notify(Status(spec.id, report))

    def close(self) -> None:
        while self._ranks:
            self._ranks.popitem()[1].close()
        self._remove_folder()

    def _start(self, order: Start) -> None:
        self._remove_folder()
        self._incarnation, self._connected = order.incarnation, set()
        self._folder = tempfile.mkdtemp(prefix="outrider-")
        order = replace(order, key=sign(self._secret, order.key), folder=self._folder)
        for spec in self._specs:
            samples = spec.id == (self._plan.options.num_stages - 1, 0)
            self._ranks[spec.id].start(order if samples else replace(order, vocabulary=None))

    def _remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
