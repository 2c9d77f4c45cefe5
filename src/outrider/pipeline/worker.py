"""The process of every stage after the first: `python -m outrider.pipeline.worker FD`."""

import contextlib
import os
import queue
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn


def main() -> NoReturn:
    # A service manager signals every process, but the parent needs its stages while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent = Connection(int(sys.argv[1]))
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_follow, args=(parent, orders), daemon=True).start()
    # Only now: a parent that dies during these slow imports should be noticed too.
    from outrider.pipeline.messages import Failed, encode

    try:
        _serve(parent, orders)
    except Exception as error:
        if not isinstance(error, ValueError):
            traceback.print_exc()
        parent.send_bytes(encode(Failed(str(error) or repr(error), isinstance(error, ValueError))))
    os._exit(1)


def _follow(parent: Connection, orders: queue.SimpleQueue[bytes]) -> NoReturn:
    """Ends the process with its parent, even if a fork of the parent keeps the socket open."""
    parent_id = os.getppid()
    try:
        while os.getppid() == parent_id:
            if parent.poll(1):
                orders.put(parent.recv_bytes())
    finally:
        os._exit(0)


def _beat(parent: Connection) -> None:
    """From a thread of its own, so that a long step is not taken for a frozen stage."""
    from outrider.pipeline.messages import HEARTBEAT_SECONDS, Alive, encode

    with contextlib.suppress(OSError):
        while True:
            parent.send_bytes(encode(Alive()))
            time.sleep(HEARTBEAT_SECONDS)


def _serve(parent: Connection, orders: queue.SimpleQueue[bytes]) -> NoReturn:
    import torch
    from msgspec.msgpack import decode

    from outrider.distributed.link import Receiver, Sender, meeting_point
    from outrider.pipeline.messages import Allocated, Connected, Progress, StageSpec, Start, encode
    from outrider.pipeline.stage import Stage
    from outrider.sampling.grammar import Grammars

    torch.set_num_threads(1)
    spec = decode(orders.get(), type=StageSpec)
    stage = Stage(spec)
    stage.load(lambda size: parent.send_bytes(encode(Progress(size))))
    parent.send_bytes(encode(stage.memory_report()))

    start = decode(orders.get(), type=Start)
    stage.allocate(start.capacity, Grammars(start.vocabulary) if start.vocabulary else None)
    parent.send_bytes(encode(Allocated()))

    store = meeting_point(start.meeting_point)
    inbox: queue.SimpleQueue[bytearray] = queue.SimpleQueue()
    Receiver(store, f"from {spec.rank - 1}", inbox.put)
    onward = Sender(store, f"from {spec.rank}")
    parent.send_bytes(encode(Connected()))
    threading.Thread(target=_beat, args=(parent,), daemon=True).start()
    while True:
        onward.send(stage.relay(inbox.get()))


if __name__ == "__main__":
    main()
