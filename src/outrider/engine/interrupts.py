"""Ctrl-C can come between any two lines, and would leave the scheduler's books half written."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    """Within `deferred`, one that comes inside a `with` of this object is acted on just after."""

    def __init__(self) -> None:
        self._is_held = False
        self._pending: Callable[[], None] | None = None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        usual = signal.getsignal(signal.SIGINT)
        if not (callable(usual) and threading.current_thread() is threading.main_thread()):
            yield
            return

        def handle(*given: Any) -> None:
            if self._is_held:
                self._pending = lambda: usual(*given)
            else:
                usual(*given)

        try:
            signal.signal(signal.SIGINT, handle)
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    def __enter__(self) -> None:
        self._is_held = True

    def __exit__(self, *exception: object) -> None:
        self._is_held = False
        pending, self._pending = self._pending, None
        if pending:
            pending()
