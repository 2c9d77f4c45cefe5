"""The life of a rank in a process of its own: load once, then serve, and reconnect when told."""

import contextlib
import os
import queue
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
from msgspec.msgpack import decode
from msgspec.structs import replace

from outrider.distributed.link import HEARTBEAT_SECONDS
from outrider.errors import StageError
from outrider.executor.connections import Connections
from outrider.executor.messages import Alive, Assign, Failed, Loading, Report, Start, encode
from outrider.executor.stage import Stage
from outrider.loading.origin import sampled_digest
from outrider.sampling.grammar import Grammars


class Worker:
    def __init__(self, parent: Connection, orders: queue.SimpleQueue[bytes]) -> None:
        self._parent, self._orders = parent, orders
        self._reporting = threading.Lock()
        self._incarnations: queue.SimpleQueue[tuple[Start, Connections]] = queue.SimpleQueue()

    def run(self) -> None:
        """Returns only after a failure, which it has reported."""
        try:
            self._serve()
        except Exception as error:
            if not isinstance(error, ValueError):
                traceback.print_exc()
            self._report(Failed(str(error) or repr(error), isinstance(error, ValueError)))

    def _serve(self) -> NoReturn:
        threading.Thread(target=self._beat, daemon=True).start()
        torch.set_num_threads(1)
        assigned = decode(self._orders.get(), type=Assign)
        with contextlib.suppress(OSError):  # a deleted directory holds nothing to load
            os.chdir(assigned.directory)
        stage = Stage(assigned.plan, *assigned.specs)
        stage.load(lambda size: self._report(Loading(size)))
        files = {sampled_digest(path): path for path in stage.files}
        self._report(replace(stage.memory_report(), file_digests=set(files)))
        threading.Thread(target=self._take_orders, args=(stage,), daemon=True).start()
        start, connections = self._incarnations.get()
        if changed := files.keys() - start.file_digests:
            raise ValueError(f"{files[min(changed)]} has changed since the engine loaded it")
        vocabulary = start.vocabulary
        stage.allocate(start.capacity, Grammars(lambda: vocabulary) if vocabulary else None)
        stage.open_store(start.store_keys)
        while True:
            with contextlib.closing(connections):
                try:
                    connections.connect()
                    while stage.spec.rank:
                        stage.assist()
                    while True:
                        connections.run(*connections.next_step())
                except StageError as error:
                    connections.break_off(f"{stage.spec} lost its other ranks: {error}")
            _, connections = self._incarnations.get()

    def _take_orders(self, stage: Stage) -> NoReturn:
        connections = None
        while True:
            start = decode(self._orders.get(), type=Start)
            if connections:
                connections.retire()
            connections = Connections(stage, start, self._report)
            self._incarnations.put((start, connections))

    def _beat(self) -> None:
        """From a thread of its own, so that a long step is not taken for a frozen stage."""
        with contextlib.suppress(OSError):
            while True:
                self._report(Alive())
                time.sleep(HEARTBEAT_SECONDS)

    def _report(self, report: Report) -> None:
        with self._reporting:
            self._parent.send_bytes(encode(report))
