"""One rank's connections to the others. They last for one *incarnation* of the pipeline: from a
`Start` order until some rank is lost."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from outrider.config.nodes import node_of
from outrider.core.batch import Intermediates
from outrider.core.spans import Step, StepResult
from outrider.distributed.device_link import DeviceReceiver, DeviceSender
from outrider.distributed.link import MISSED_HEARTBEATS, Link, Listener
from outrider.distributed.rendezvous import (
    POLL_SECONDS,
    Rendezvous,
    address_towards,
    file_store,
    join_store,
    lasting_store,
)
from outrider.errors import StageError
from outrider.executor import messages
from outrider.executor.messages import Connected, Disconnected, Report, Start
from outrider.executor.stage import Stage
from outrider.executor.stale import is_voided


class ConnectionLost(StageError):
    """A rank has been lost. Whoever noticed reports why."""


class Connections:
    """Stages form a ring: steps go from each to the next, and results from the last to the first.
    One thread connects, sends and receives. Any thread may call `cut`.

    Two communicators that are busy on one card at once can deadlock. So a stage finishes receiving,
    its collectives and sending in that order, and only computing overlaps a transfer.
    """

    def __init__(self, stage: Stage, start: Start, report: Callable[[Report], None]) -> None:
        self._stage, self._start, self._report = stage, start, report
        self._is_cut, self._is_closed = threading.Event(), threading.Event()
        self._is_connected = False
        self._links: list[Link] = []
        self._card_in: DeviceReceiver | None = None
        self._card_out: DeviceSender | None = None
        self._running: Callable[[], StepResult] | None = None  # if this is the only stage
        self._inbox: queue.SimpleQueue[tuple[Any, float] | None] = queue.SimpleQueue()
        self._backlog: deque[tuple[Any, float]] = deque()  # what has arrived, and when

    @property
    def is_ready(self) -> bool:
        return self._is_connected and not self._is_cut.is_set()

    def connect(self) -> None:
        spec, stages = self._stage.spec, self._stage.options.num_stages
        self.check()
        try:
            if group := self._stage.group:
                folder = Path(self._start.folder, str(spec.stage))
                folder.mkdir(exist_ok=True)
                group.connect(str(folder))
            if spec.rank == 0 and stages > 1:
                # Each waits for the stage before it, so the first has to begin with the next.
                for outgoing in (True, False) if spec.stage == 0 else (False, True):
                    self._links.append(self._link(outgoing))
                self._onward = self._links[spec.stage > 0]
                self._connect_cards()
        except (RuntimeError, OSError) as error:
            self.break_off(f"{spec} could not connect: {error}")
        self.check()
        self._is_connected = True
        self._report(Connected(self._start.incarnation))

    def run(self, step: Step, received: Intermediates) -> None:
        """Runs a step on this stage, and passes on what comes of it."""
        stage = self._stage
        self.check()
        if stage.group and self._card_out:
            self._card_out.flush()
        if stage.is_last and stage.spec.stage == 0:
            self._settle()
            self._running = stage.begin(step, received)
        elif stage.is_last:
            self._onward.send(messages.encode(stage.begin(step, received)()))
        elif self._card_out and step.spans:
            tensors = stage.forward(step, received)
            # The step goes ahead without its tensors, so that the next stage posts a receive.
            self._onward.send(messages.encode_handoff(step, {}, {}))
            self._card_out.send(tensors)
        else:
            tensors = stage.forward(step, received)
            self._onward.send(messages.encode_handoff(step, tensors, stage.outgoing))

    def next_step(self) -> tuple[Step, Intermediates]:
        """On any stage but the first. It passes over steps that later ones have voided."""
        while True:
            (step, received), _ = self.receive()
            if self._card_in and step.spans:
                if self._card_out:
                    self._card_out.flush()
                received = self._card_in.receive(step.num_tokens)
            if not is_voided(step, (later for (later, _), _ in self._backlog)):
                return step, received

    def has_message(self) -> bool:
        return bool(self._backlog) or not self._inbox.empty()

    def receive(self) -> tuple[Any, float]:
        """The oldest message, and when it arrived."""
        self.check()
        if not self.has_message():
            self._settle()
        while not (self._backlog and self._inbox.empty()):
            arrival = self._inbox.get()
            self.check()
            assert arrival is not None
            self._backlog.append(arrival)
        return self._backlog.popleft()

    def break_off(self, reason: str) -> None:
        if not self._is_cut.is_set():
            self._report(Disconnected(self._start.incarnation, reason))
            self.cut()

    def cut(self) -> None:
        """Ends the incarnation, and wakes every thread that waits on these connections."""
        if not self._is_cut.is_set():
            self._is_cut.set()
            self._inbox.put(None)
            if self._stage.group:
                self._stage.group.close()
            for end in filter(None, (self._card_in, self._card_out)):
                end.close()

    def wait_until_cut(self) -> None:
        self._is_cut.wait()

    def close(self) -> None:
        """Only for the thread that connected, once it has finished with them."""
        self.cut()
        while self._links:
            self._links.pop().close()
        self._is_closed.set()

    def retire(self) -> None:
        """Makes the connecting thread close them. The stage's group outlives incarnations, so a
        `connect` on it that began just after the cut has to be called off as well."""
        self.cut()
        while self._stage.group and not self._is_closed.wait(POLL_SECONDS):
            self._stage.group.close()

    def check(self) -> None:
        if self._is_cut.is_set():
            raise ConnectionLost

    def _link(self, outgoing: bool) -> Link:
        spec, start = self._stage.spec, self._start
        peer = (spec.stage + (1 if outgoing else -1)) % self._stage.options.num_stages
        node = node_of(self._stage.options, peer)
        if node == spec.node:
            rendezvous = Rendezvous(file_store(f"{start.folder}/links"), start.key)
        else:
            assert self._stage.options.master_port
            store = join_store(start.addresses[0], self._stage.options.master_port)
            rendezvous = Rendezvous(store, start.key, address_towards(start.addresses[node]), True)
        rendezvous.called_off = self._is_cut
        where = f" on node {node}" if rendezvous.is_remote else ""
        listener = Listener(
            self._hear,
            partial(self._lose, f"pipeline stage {peer}{where}"),
            0 if outgoing else self._stage.max_message_bytes,
            MISSED_HEARTBEATS + 1,  # node 0 notices a lost node first, and can say more
        )
        name = f"the link from stage {spec.stage if outgoing else peer}"
        return Link(rendezvous, name, int(outgoing), listener)

    def _connect_cards(self) -> None:
        """One link at a time. Those from even stages go first, so two rounds connect them all."""
        stage, number = self._stage, self._stage.spec.stage
        senders = compress((number - 1, number), stage.spec.direct_links)
        for sender in sorted(senders, key=lambda each: each % 2):
            store = lasting_store(f"{self._start.folder}/cards-{sender}")
            end: DeviceSender | DeviceReceiver
            if sender == number:
                end = self._card_out = DeviceSender(store, stage.ops.device, stage.outgoing)
            else:
                end = self._card_in = DeviceReceiver(store, stage.ops.device, stage.incoming)
            if self._is_cut.is_set():
                end.close()
            end.wait_until_connected()

    def _hear(self, message: bytearray) -> None:
        spec = self._stage.spec
        if spec.stage == 0:
            self._deliver(messages.decode_result(message))
        else:
            widths = {} if spec.direct_links[0] else self._stage.incoming
            self._deliver(messages.decode_handoff(message, widths))

    def _settle(self) -> None:
        running, self._running = self._running, None
        if running:
            self._deliver(running())

    def _deliver(self, message: Any) -> None:
        self._inbox.put((message, time.perf_counter()))

    def _lose(self, peer: str, what_it_did: str) -> None:
        self.break_off(f"{peer} {what_it_did}, as seen from stage {self._stage.spec.stage}")
