"""Work that is done for a client, and stops when that has left or has had its share of time."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")


class GaveUp(BaseException):
    """Not an Exception, so that no fallback takes it for a failure and tries another way."""


class Patience:
    """Long loops call `check`. Outside `run` that does nothing, so a script has all the time."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.is_abandoned = threading.Event()
        self._deadline = 0.0

    def run(self, work: Callable[[], Result]) -> Result:
        self._deadline, token = time.thread_time() + self.seconds, _current.set(self)
        try:
            check()
            return work()
        finally:
            _current.reset(token)


_current: ContextVar[Patience | None] = ContextVar("patience", default=None)


def is_limited() -> bool:
    return _current.get() is not None


def check(spent_elsewhere: float = 0.0) -> None:
    """It counts the processor's time, so a busy machine refuses nothing more."""
    if own := _current.get():
        if own.is_abandoned.is_set():
            raise GaveUp("its client has left")
        if time.thread_time() + spent_elsewhere > own._deadline:
            raise GaveUp(f"preparing it takes over {own.seconds:g} s of processor time")
