"""Links carry whole messages in order, and refuse what is too large or comes from a stranger."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from outrider.distributed.link import FRAME_BYTES, FRAMES_POSTED, Link, Listener
from outrider.distributed.rendezvous import Rendezvous, file_store

LIMIT = (FRAMES_POSTED + 2) * FRAME_BYTES


@pytest.fixture
def connect(tmp_path):
    """Gives one end, and what the other end hears."""
    heard, links = queue.SimpleQueue(), []

    def end(number, kind, before_each):
        def deliver(message):
            before_each()
            heard.put(message)

        listener = Listener(deliver, heard.put if number else print, LIMIT, None)
        return kind(file_store(str(tmp_path / "store")), b"key"), "a link", number, listener

    def both(kind=Rendezvous, before_each=lambda: None):
        ends = [end(0, kind, before_each), end(1, Rendezvous, before_each)]
        with ThreadPoolExecutor(2) as pool:
            links.extend(pool.map(lambda each: Link(*each), ends))
        return links[0], lambda: heard.get(timeout=30)

    yield both
    for link in links:
        link.close()


def test_messages_of_every_size_arrive_whole(connect):
    link, hear = connect()
    edges = [frames * FRAME_BYTES - 8 + off for frames in (1, 2) for off in (-1, 0, 1)]
    messages = [Random(size).randbytes(size) for size in (1, *edges, LIMIT, 2)]
    for message in messages:
        link.send(message)
    assert all(hear() == message for message in messages)
    link.close()
    assert hear() == "has disconnected"


def test_last_words_are_heard_by_a_listener_that_lags(connect):
    closed = threading.Event()
    link, hear = connect(before_each=lambda: closed.wait(30) and time.sleep(0.1))
    link.send(b"first")
    link.send(b"last")
    link.close(flush_seconds=30)
    closed.set()
    assert [hear(), hear(), hear()] == [b"first", b"last", "has disconnected"]


def test_a_message_over_the_limit_ends_the_link(connect):
    link, hear = connect()
    link.send(bytes(LIMIT + 1))
    assert hear() == f"sent a bad message: it has {LIMIT + 1} bytes, and the limit is {LIMIT}"


def test_finding_the_meeting_place_is_not_enough(connect):
    class WithoutTheKey(Rendezvous):
        def proof(self, claim):
            return b"a draft" if "/" in claim else super().proof(claim)

    link, hear = connect(WithoutTheKey)
    link.send(b"an order")
    assert hear() == "sent a bad message: it is not part of this engine"
