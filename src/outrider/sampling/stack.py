"""llguidance recurses along a chain of rules or `$ref`s, at up to 2 KiB for each character of the
grammar, and an overflow kills the process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

SHORT = 256  # characters, for which any stack will do
_SIZING = threading.Lock()  # the size of new stacks is one setting for the whole process


def with_room(characters: int, work: Callable[[], Result]) -> Result:
    """Runs it on a thread whose stack grows with the grammar."""
    if characters <= SHORT:
        return work()
    with ThreadPoolExecutor(1) as thread:
        with _SIZING:
            usual = threading.stack_size(min(8 + characters // 256, 1024) << 20)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
