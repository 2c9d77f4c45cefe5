"""The process of every rank but the first: `python -m outrider.executor.child FD`."""

import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import NoReturn


def main(parent: Connection) -> NoReturn:
    # A service manager signals every process, but the parent needs its stages while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_follow, args=(parent, orders), daemon=True).start()
    # Imported after the thread has started, so that it notices a parent that dies meanwhile.
    from outrider.executor.worker import Worker

    Worker(parent, orders).run()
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


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
