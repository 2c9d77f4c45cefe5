"""Progress on stderr. Bars appear only when that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

Advance = Callable[[int], None]


@contextmanager
def progress_bar(description: str, total: int, show: bool = True) -> Iterator[Advance]:
    console = Console(stderr=True)
    if not (show and (console.is_terminal or console.is_jupyter)):
        yield lambda amount: None
        return
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


class Milestones:
    """For work long enough to be left running: a bar, and a line for the log at every tenth."""

    _STEPS = 1000

    def __init__(self, description: str) -> None:
        self._description = description
        self._done = 0
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        self._advance = self._exit.enter_context(progress_bar(self._description, self._STEPS))
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    def report(self, share: float, detail: str) -> None:
        done = int(min(share, 1) * self._STEPS)
        if done * 10 // self._STEPS > self._done * 10 // self._STEPS:
            print(f"{self._description}: {done / self._STEPS:.0%}; {detail}", file=sys.stderr)
        self._advance(max(0, done - self._done))
        self._done = max(self._done, done)
