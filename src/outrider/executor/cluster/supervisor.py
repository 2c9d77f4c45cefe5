"""Knows which ranks are there, and begins a new incarnation whenever one has been lost."""

import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from outrider.config.nodes import stages_on
from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity
from outrider.distributed.rendezvous import LOOPBACK
from outrider.errors import StageError
from outrider.executor.cluster import joining
from outrider.executor.cluster.host import Host
from outrider.executor.cluster.join_server import Event, Gone, JoinServer, Mismatch, RemoteHost
from outrider.executor.cluster.joining import NOTICE_SECONDS
from outrider.executor.cluster.machine import Placement, find_placements
from outrider.executor.messages import (
    Assign,
    Connected,
    Disconnected,
    Failed,
    Goodbye,
    Loaded,
    Loading,
    RankSpec,
    Start,
    Status,
)
from outrider.executor.plan import Plan
from outrider.kv_transfer.worker import StoreKeys
from outrider.progress import Advance
from outrider.sampling.grammar import Vocabulary

logger = logging.getLogger("outrider")

# A dead rank's links close before its death is reported, so a closed link waits this long for that.
GRACE_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30


class Outage(NamedTuple):
    reason: str
    since: float


class Supervisor:
    """Events from ranks and nodes are handled on one thread, under `_changed`. A loss before all
    ranks have first connected ends the start-up; a later one begins an outage."""

    def __init__(self, options: EngineOptions) -> None:
        self.outage: Outage | None = None
        self.last_loss = ""
        self.is_whole = False
        self.on_loss: Callable[[], None] = lambda: None
        self._options = options
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        secret = joining.read_secret(options)
        self.host = Host(secret, self._events.put)
        self._remotes: dict[int, RemoteHost] = {}
        self._specs: list[RankSpec] = []
        self._advance: Advance = lambda size: None
        self._loaded: dict[tuple[int, int], Loaded] = {}
        self._connected: set[tuple[int, int]] = set()
        self._start: Start | None = None
        self._incarnation = self._attempts = 0
        self._due: tuple[float, Callable[[], None]] | None = None
        self._failure: Exception | None = None
        self._has_run = self._is_closed = False
        self._placements = find_placements(options)
        self._join_server: JoinServer | None = None
        if options.num_nodes > 1:
            self._join_server = JoinServer(options, secret, self._events.put)
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    # Start-up, in this order

    def gather(self) -> list[Placement]:
        """Waits for every node to join. Returns a placement for each stage."""
        wait, patience = 1.0, self._options.distributed_timeout_seconds
        deadline = time.monotonic() + patience
        with self._changed:
            while not self._wait_for(lambda: not self._absent(), wait):
                if (wait := min(NOTICE_SECONDS, deadline - time.monotonic())) <= 0:
                    raise StageError(
                        f"node {self._absent()[0]} has not joined within {patience:g} s "
                        "(distributed_timeout_seconds)"
                    )
                self._say_who_is_awaited()
            if self._join_server:
                self._join_server.is_settled = True
            remotes = [host for _, host in sorted(self._remotes.items())]
        return self._placements + [each for host in remotes for each in host.placements]

    def assign(self, plan: Plan, specs: list[RankSpec], advance: Advance) -> None:
        with self._changed:
            self._plan, self._specs, self._advance = plan, specs, advance
            for node, host in self._hosts().items():
                self._assign(node, host)

    def memory_reports(self) -> list[Loaded]:
        """Of every rank but the first, which runs in this process."""
        self._wait_for(lambda: len(self._loaded) == len(self._specs) - 1)
        self._advance = lambda size: None
        return [self._loaded[spec.id] for spec in self._specs[1:]]

    def start(
        self, capacity: Capacity, vocabulary: Vocabulary | None, store_keys: StoreKeys | None
    ) -> None:
        with self._changed:
            digests = {each for report in self._loaded.values() for each in report.file_digests}
            self._start = Start(capacity, vocabulary, store_keys, digests)
            self._begin_incarnation()

    def wait_until_whole(self, seconds: float | None = None) -> bool:
        return self._wait_for(lambda: self.is_whole, seconds)

    def close(self, error: str | None = None) -> None:
        with self._changed:
            self._is_closed, self.is_whole = True, False
            self._failure = self._failure or StageError("the engine has been closed")
            self._changed.notify_all()
        if self._join_server:
            self._join_server.close()
        self._events.put(None)
        self._thread.join()
        for remote in self._remotes.values():
            remote.obey(Goodbye(error))
            remote.close()
        self._remotes.clear()
        self.host.close()

    def _wait_for(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        with self._changed:
            met = self._changed.wait_for(lambda: bool(self._failure) or condition(), seconds)
            if self._failure:
                raise self._failure
            return met

    # The supervising thread

    def _run(self) -> None:
        while True:
            try:
                wait = self._due and max(0.0, self._due[0] - time.monotonic())
                if (event := self._events.get(timeout=wait)) is None:
                    return
            except queue.Empty:
                event = None
            with self._changed:
                try:
                    self._handle(event)
                except OSError as error:  # such as too little memory to start a process
                    self._lose(StageError(f"a stage could not be restarted: {error}"))
                self._changed.notify_all()

    def _handle(self, event: Event | None) -> None:
        match event:
            case RemoteHost():
                self._welcome(event)
            case _ if self._is_closed:
                self._due = None
            case None if self._due:
                (_, action), self._due = self._due, None
                action()
            case Status(_, Loading(size)):
                self._advance(size)
            case Status(sender, Loaded() as report):
                self._loaded[sender] = report
            case Status(sender, Connected(incarnation)) if incarnation == self._incarnation:
                self._connected.add(sender)
                if len(self._connected) == len(self._specs):
                    self._resume()
            case Status(_, Disconnected(incarnation, reason)) if incarnation == self._incarnation:
                self._end_incarnation()
                self._after(GRACE_SECONDS, lambda: self._lose(StageError(reason)))
            case Status(_, Failed(reason, bad_input)):
                self._lose(ValueError(reason) if bad_input else StageError(reason))
            case Gone(host, what_it_did):
                self._remotes.pop(host.node).close()
                # Until the stages are laid out, a node that has gone is only awaited again.
                if self._join_server and self._join_server.is_settled:
                    self._lose(StageError(f"{self._name(host)} {what_it_did}"))
            case Mismatch(reason) if self._join_server and self._join_server.is_settled:
                logger.warning("A node could not rejoin: %s", reason)
            case Mismatch(reason):
                self._failure = ValueError(reason)

    def _welcome(self, host: RemoteHost) -> None:
        self._remotes[host.node] = host
        logger.info("Node %d has joined from %s", host.node, host.address)
        if self._has_run and not self._is_closed:
            self._assign(host.node, host)
            self._after(0, self._begin_incarnation)

    def _lose(self, error: Exception) -> None:
        if not self._has_run:
            self._failure = self._failure or error
            return
        logger.warning("%s; requests wait up to %g s for it", error, self._options.recovery_timeout)
        self.last_loss = str(error)
        self.outage = Outage(str(error), self.outage.since if self.outage else time.monotonic())
        self._end_incarnation()
        self._after(min(2**self._attempts - 1, MAX_BACKOFF_SECONDS), self._begin_incarnation)

    def _end_incarnation(self) -> None:
        self.is_whole = False
        self._incarnation += 1
        self.on_loss()

    def _begin_incarnation(self) -> None:
        if self._absent():
            self._say_who_is_awaited()
            self._after(NOTICE_SECONDS, self._begin_incarnation)
            return
        assert self._start
        self._incarnation += 1
        self._attempts += 1
        self._connected = set()
        addresses = [self._join_server.address if self._join_server else LOOPBACK]
        addresses += [host.address for _, host in sorted(self._remotes.items())]
        nonce = secrets.token_bytes(joining.NONCE_BYTES)
        order = replace(self._start, incarnation=self._incarnation, addresses=addresses, key=nonce)
        for host in self._hosts().values():
            host.obey(order)

    def _resume(self) -> None:
        outage, self.outage, self._attempts = self.outage, None, 0
        self.is_whole = self._has_run = True
        if outage:
            logger.warning("All stages are back after %.1f s", time.monotonic() - outage.since)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        """Schedules the action, and cancels any that was scheduled before."""
        self._due = time.monotonic() + seconds, action

    def _assign(self, node: int, host: Host | RemoteHost) -> None:
        host.obey(Assign(self._plan, [spec for spec in self._specs if spec.node == node]))

    def _hosts(self) -> dict[int, Host | RemoteHost]:
        return {0: self.host, **self._remotes}

    def _absent(self) -> list[int]:
        return [node for node in range(1, self._options.num_nodes) if node not in self._remotes]

    def _say_who_is_awaited(self) -> None:
        nodes = ", ".join(f"node {node}" for node in self._absent())
        where = f"{self._options.master_addr}:{self._options.master_port}"
        logger.warning("Waiting for %s to join at %s", nodes, where)

    def _name(self, host: RemoteHost) -> str:
        stages = ", ".join(f"stage {each}" for each in stages_on(self._options, host.node))
        return f"node {host.node} at {host.address} (pipeline {stages})"
