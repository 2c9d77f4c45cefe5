"""Node 0's side of joining."""

import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from msgspec.msgpack import decode
from msgspec.structs import replace

from outrider.config.nodes import store_is_torchruns
from outrider.config.options import EngineOptions
from outrider.distributed import rendezvous
from outrider.distributed.link import MISSED_HEARTBEATS, Link, Listener
from outrider.distributed.rendezvous import Rendezvous, address_towards, is_loopback, sign
from outrider.errors import StageError
from outrider.executor.cluster import joining
from outrider.executor.cluster.joining import HELLOS, NONCE_BYTES, Answer, Hello
from outrider.executor.cluster.machine import Placement
from outrider.executor.messages import MAX_STATUS_BYTES, Order, Status, encode

logger = logging.getLogger("outrider")

POLL_SECONDS = 0.1
ANSWER_SECONDS = 5  # for a node to act on its answer


class RemoteHost:
    """Another machine's `Host`, as node 0 sees it."""

    def __init__(self, hello: Hello, place: Rendezvous, post: Callable[["Event"], None]) -> None:
        self.node, self.address = hello.node, hello.address
        self.placements = hello.read_placements()
        self.is_gone = False
        self._post, self._announced = post, threading.Event()
        listener = Listener(self._hear, self._lose, MAX_STATUS_BYTES, MISSED_HEARTBEATS)
        self._link = Link(place, f"the link to node {self.node}", 0, listener)
        post(self)
        self._announced.set()

    def obey(self, order: Order) -> None:
        self._link.send(encode(order))

    def close(self) -> None:
        self._link.close(flush_seconds=0 if self.is_gone else 1)

    def _hear(self, message: bytearray) -> None:
        self._post(decode(message, type=Status))

    def _lose(self, what_it_did: str) -> None:
        self._announced.wait()
        self.is_gone = True
        self._post(Gone(self, what_it_did))


class Gone(NamedTuple):
    host: RemoteHost
    what_it_did: str


class Mismatch(NamedTuple):
    reason: str


Event = Status | RemoteHost | Gone | Mismatch


class JoinServer:
    """Listens for as long as the engine runs, so that a lost node can come back."""

    def __init__(
        self,
        options: EngineOptions,
        secret: bytes,
        post: Callable[[Event], None],
        refusal: str = "",
    ) -> None:
        """With a `refusal`, that is every node's answer."""
        self._secret, self._post, self._refusal = secret, post, refusal
        self._store, self.address = _open_store(options, secret)
        self._port = options.master_port or 0
        self._identity = joining.Identity({}, {}, {}) if refusal else joining.identify(options)
        self._engine = secrets.token_bytes(NONCE_BYTES)
        self._joined: dict[int, RemoteHost] = {}
        self.is_settled = False  # the stages have been laid out for the nodes that have joined
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="join server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        del self._store

    def _run(self) -> None:
        while not self._closing.wait(POLL_SECONDS):
            try:
                if self._store.queue_len(HELLOS):
                    self._answer(self._store.queue_pop(HELLOS, block=False))
            except (RuntimeError, OSError, ValueError) as error:
                logger.warning("A node could not join: %s", error)

    def _answer(self, sealed: bytes) -> None:
        nonce = sealed[:NONCE_BYTES]
        message = len(sealed) <= joining.MAX_HELLO_BYTES and joining.unseal(self._secret, sealed)
        if not message:  # anyone might have sent it, so it must not end the wait for real nodes
            self._store.set(joining.answer_key(nonce), b"-")
            raise ValueError(f"it has another secret in {joining.SECRET_VARIABLE}")
        hello = decode(message, type=Hello)
        answer = self._judge(hello)
        self._store.set(joining.answer_key(nonce), joining.seal(self._secret, nonce, answer))
        if answer.verdict == "refused":
            self._wait_until_read(nonce)  # node 0 may be about to exit
            self._post(Mismatch(answer.reason))
        elif answer.verdict == "welcome":
            key = sign(self._secret, nonce + answer.nonce)
            # A client of its own, or the link would keep the store's port open after `close`.
            store = rendezvous.join_store(self.address, self._port)
            place = Rendezvous(store, key, address_towards(hello.address), is_remote=True)
            place.deadline = time.monotonic() + ANSWER_SECONDS
            try:
                self._joined[hello.node] = RemoteHost(hello, place, self._post)
                self._identity.files = hello.identity.files | self._identity.files
            except StageError as error:  # it may ask again
                logger.warning(joining.NO_LINK, error)

    def _judge(self, hello: Hello) -> Answer:
        if self._refusal or hello.refusal:
            return Answer(
                "refused", self._refusal or f"node {hello.node} could not start: {hello.refusal}"
            )
        if reason := self._identity.difference(hello.identity, hello.node):
            return Answer("refused", reason)
        if not (self._secret or is_loopback(hello.address)):
            return Answer("taken", f"node 0 has no {joining.SECRET_VARIABLE}")
        if (rival := self._joined.get(hello.node)) and not rival.is_gone:
            return Answer("taken", f"{rival.address} has joined as node {hello.node} already")
        laid_out = rival.placements if rival and self.is_settled else None
        if laid_out is not None and _unmeasured(hello.read_placements()) != _unmeasured(laid_out):
            reason = f"node {hello.node} must rejoin with the device, backend and threads it had"
            return Answer("refused", reason)
        return Answer("welcome", nonce=secrets.token_bytes(NONCE_BYTES), engine=self._engine)

    def _wait_until_read(self, nonce: bytes) -> None:
        for _ in range(int(ANSWER_SECONDS / POLL_SECONDS)):
            if not self._store.check([joining.answer_key(nonce)]):
                return
            time.sleep(POLL_SECONDS)


@contextmanager
def telling_other_nodes(options: EngineOptions) -> Iterator[None]:
    """On node 0, around what may refuse to start before it listens for them."""
    try:
        yield
    except ValueError as error:
        if options.num_nodes > 1:
            with suppress(ValueError, RuntimeError, OSError, queue.Empty):
                told: queue.SimpleQueue[Event] = queue.SimpleQueue()
                refusal = f"node 0 could not start: {error}"
                with closing(JoinServer(options, joining.read_secret(options), told.put, refusal)):
                    for _ in range(options.num_nodes - 1):
                        told.get(timeout=joining.TELLING_SECONDS)
        raise


def _unmeasured(placements: list[Placement]) -> list[Placement]:
    return [replace(x, memory=[], host_memory=None, budget=None, processor="") for x in placements]


def _open_store(options: EngineOptions, secret: bytes) -> tuple[rendezvous.dist.Store, str]:
    """Also returns the address at which this machine reaches it."""
    address, port = joining.master_address(options), options.master_port or 0
    if store_is_torchruns(options):
        return rendezvous.join_store(address, port), address
    # Many a machine resolves its own name to loopback, where no other node would find it.
    is_own_name = is_loopback(address) and options.master_addr not in (address, "localhost")
    try:
        if secret and is_own_name:
            return rendezvous.host_store("0.0.0.0", port), rendezvous.LOOPBACK
        return rendezvous.host_store(address, port), address
    except OSError as error:
        raise ValueError(
            f"node 0 cannot listen on master_addr {options.master_addr}, master_port {port}: "
            f"{error.strerror}; give one of its own addresses, and a free port"
        ) from None
