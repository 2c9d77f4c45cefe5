"""The life of every node but node 0: join, run the stages it is given, and rejoin if need be."""

import contextlib
import logging
import queue
import secrets
import socket
import threading
import time
from collections import Counter
from typing import NamedTuple

import msgspec
from msgspec.msgpack import decode
from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.distributed.link import HEARTBEAT_SECONDS, MISSED_HEARTBEATS, Link, Listener
from outrider.distributed.rendezvous import Rendezvous, address_towards, join_store, sign
from outrider.errors import StageError
from outrider.executor import messages
from outrider.executor.cluster import joining
from outrider.executor.cluster.host import Host
from outrider.executor.cluster.joining import HELLOS, NONCE_BYTES, NOTICE_SECONDS, Answer, Hello
from outrider.executor.cluster.machine import find_placements
from outrider.executor.messages import (
    Assign,
    Failed,
    Goodbye,
    Loaded,
    Loading,
    Order,
    Start,
    Status,
)
from outrider.executor.plan import Plan, plan_model
from outrider.kv_transfer.setup import check_store
from outrider.loading.repository import Repository
from outrider.runner.source import describe_model

logger = logging.getLogger("outrider")

RETRY_SECONDS, ANSWER_SECONDS = 0.2, 10


def serve_as_node(options: EngineOptions) -> None:
    """Checks the plan first: node 0 would refuse a bad one without ever listening for nodes."""
    try:
        check_store(options.kv_transfer())
        plan_model(describe_model(Repository.of(options), options), options)
        node = Node(options)
    except ValueError as error:
        _tell_node_0(options, str(error))
        raise
    node.serve()


def _tell_node_0(options: EngineOptions, refusal: str) -> None:
    """If that is listening, or soon will be."""
    hello = Hello(
        options.node_rank or 0, "", joining.Identity({}, {}, {}), msgspec.Raw(b"\x90"), refusal
    )
    for _ in range(int(joining.TELLING_SECONDS / RETRY_SECONDS)):
        try:
            master, nonce = (
                (joining.master_address(options), options.master_port or 0),
                secrets.token_bytes(NONCE_BYTES),
            )
            sealed = joining.seal(joining.read_secret(options), nonce, hello)
            socket.create_connection(master, RETRY_SECONDS).close()
            join_store(*master).queue_push(HELLOS, sealed)
            return
        except ConnectionRefusedError:
            time.sleep(RETRY_SECONDS)
        except (ValueError, OSError, RuntimeError):
            return


class Lost(NamedTuple):
    what_it_did: str


class Node:
    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._secret = joining.read_secret(options)
        self._master = joining.master_address(options), options.master_port or 0
        self._identity = joining.identify(options)
        parts = Repository.of(options).local_gguf_parts()
        self._model = str(parts[0]) if parts else options.model
        self._placements = msgspec.Raw(msgspec.msgpack.encode(find_placements(options)))
        self._host = Host(self._secret, self._pass_on)
        self._events: queue.SimpleQueue[Order | Lost] = queue.SimpleQueue()
        self._link: Link | None = None
        self._engine: bytes | None = None  # the id of the engine that it has joined
        self._is_running, self._assigned_at = False, 0.0
        self._loaded_bytes: Counter[tuple[int, int]] = Counter()
        self._leaving, self._linking = threading.Event(), threading.Lock()
        self._joiner: threading.Thread | None = None

    def serve(self) -> None:
        """Returns when node 0 closes its engine."""
        try:
            self._join(self._options.distributed_timeout_seconds, "distributed_timeout_seconds")
            while not isinstance(event := self._events.get(), Goodbye):
                self._handle(event)
            if event.error:
                raise StageError(f"node 0 could not start: {event.error}")
        finally:
            self._leaving.set()
            if self._joiner:
                self._joiner.join(HEARTBEAT_SECONDS)
            self._host.close()
            self._hang_up()

    def _handle(self, event: object) -> None:
        match event:
            case Assign(plan, specs):
                self._assigned_at = time.monotonic()
                try:
                    self._host.obey(Assign(self._localise(plan), specs))
                except ValueError as error:
                    failure = Failed(f"{specs[0]} failed: {error}", bad_input=True)
                    self._hang_up(final_status=Status(specs[0].id, failure))
                    raise
                logger.info("Running %s", ", ".join(map(str, specs)))
            case Start():
                self._host.obey(replace(event, addresses=[self._master[0], *event.addresses[1:]]))
            case Lost(what_it_did):
                logger.warning("Node 0 %s", what_it_did)
                self._hang_up()
                self._join(max(self._options.recovery_timeout, ANSWER_SECONDS), "recovery_timeout")

    def _localise(self, plan: Plan) -> Plan:
        """All but the drafter's path is node 0's: its drafts decide the size of every ring."""
        own = {name: getattr(self._options, name) for name in joining.OWN_OPTIONS}
        if (config := self._options.speculation()) and config.model:
            shared = plan.options.speculative_config
            own["speculative_config"] = shared and shared | {"model": config.model}
        return plan.on_this_machine(plan.options.replace(**own), self._model)

    def _join(self, patience: float, option: str) -> None:
        """On a thread that can be left behind: nothing frees a call to a frozen store."""
        outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._joiner = threading.Thread(
            target=lambda: outcome.put(self._keep_asking()), daemon=True
        )
        self._joiner.start()
        began, wait = time.monotonic(), 1.0
        while time.monotonic() - began < patience:
            with contextlib.suppress(queue.Empty):
                if error := outcome.get(timeout=wait):
                    raise error
                logger.info("Joined node 0 at %s:%d", *self._master)
                return
            logger.warning("Waiting for node 0 at %s:%d", *self._master)
            wait = min(NOTICE_SECONDS, patience)
        raise StageError(f"node 0 has been out of reach for {patience:g} s ({option})")

    def _keep_asking(self) -> Exception | None:
        """Asks to join until node 0 accepts. Returns the reason if it has to give up."""
        # After a restart, this node's rank is taken until node 0 notices the old process has gone.
        rivals_until = None
        while not self._leaving.is_set():
            try:
                answer = self._ask_to_join()
            except ValueError as error:
                return error
            except StageError as error:
                logger.warning(joining.NO_LINK, error)
            except (OSError, RuntimeError) as error:
                if self._engine and isinstance(error, ConnectionRefusedError):
                    return StageError("node 0 has exited")
                if "invalid value returned from server" in str(error):  # to torch's first ping
                    return ValueError(
                        f"what listens on port {self._master[1]} is not node 0's store; give "
                        "node 0's master_port, and not its HTTP port"
                    )
            else:
                if answer.verdict == "welcome":
                    return None
                now = time.monotonic()
                rivals_until = rivals_until or now + (MISSED_HEARTBEATS + 2) * HEARTBEAT_SECONDS
                if answer.verdict == "refused" or now > rivals_until:
                    return ValueError(answer.reason)
            self._leaving.wait(RETRY_SECONDS)
        return None

    def _ask_to_join(self) -> Answer:
        socket.create_connection(self._master, HEARTBEAT_SECONDS).close()  # torch retries noisily
        store, address = join_store(*self._master), address_towards(self._master[0])
        nonce = secrets.token_bytes(NONCE_BYTES)
        hello = Hello(self._options.node_rank or 0, address, self._identity, self._placements)
        store.queue_push(HELLOS, joining.seal(self._secret, nonce, hello))
        while not store.check([joining.answer_key(nonce)]):
            if self._leaving.wait(RETRY_SECONDS / 4):
                raise InterruptedError
        sealed = store.get(joining.answer_key(nonce))
        store.delete_key(joining.answer_key(nonce))
        if not (sealed.startswith(nonce) and (message := joining.unseal(self._secret, sealed))):
            raise ValueError(
                f"node {hello.node} and node 0 have different secrets in {joining.SECRET_VARIABLE}"
            )
        answer = decode(message, type=Answer)
        if answer.verdict == "welcome":
            if self._engine not in (None, answer.engine):
                self._host.close()  # its ranks were loaded for another engine
            self._engine = answer.engine
            place = Rendezvous(store, sign(self._secret, nonce + answer.nonce), address, True)
            place.called_off, place.deadline = self._leaving, time.monotonic() + ANSWER_SECONDS
            missed = MISSED_HEARTBEATS if self._is_running else None
            listener = Listener(self._hear, self._lose, messages.MAX_ORDER_BYTES, missed)
            with self._linking:  # or its first order might find no link to answer on
                self._link = Link(place, f"the link to node {hello.node}", 1, listener)
            if self._leaving.is_set():
                self._hang_up()
        return answer

    def _hear(self, message: bytearray) -> None:
        order = decode(message, type=Order)
        with self._linking:
            if isinstance(order, Start) and self._link:  # while loading, node 0 may be silent
                self._is_running = True
                self._link.expect_heartbeats(MISSED_HEARTBEATS)
        self._events.put(order)

    def _lose(self, what_it_did: str) -> None:
        self._events.put(Lost(what_it_did))

    def _pass_on(self, status: Status) -> None:
        if isinstance(status.report, Failed):
            logger.warning("%s", status.report.reason)
        if isinstance(status.report, Loading):
            self._loaded_bytes[status.sender] += status.report.loaded_bytes
        if isinstance(status.report, Loaded):
            size, seconds = (
                self._loaded_bytes.pop(status.sender, 0),
                time.monotonic() - self._assigned_at,
            )
            logger.info(
                "Stage %d has loaded %.2f GB, after %.1f s", status.sender[0], size / 1e9, seconds
            )
        if link := self._link:
            link.send(messages.encode(status))

    def _hang_up(self, final_status: Status | None = None) -> None:
        link, self._link = self._link, None
        if link and final_status:
            link.send(messages.encode(final_status))
            link.close(flush_seconds=HEARTBEAT_SECONDS)
        elif link:
            link.close()
