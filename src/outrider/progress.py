"""Progress on stderr. Bars appear only when that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]


@contextmanager
def progress_bar(description: str, total: int, show: bool = True) -> Iterator[Advance]:
    if not (show and _is_watched()):
        yield lambda amount: None
        return
    from rich.console import Console  # slow
    from rich.progress import Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def _is_watched() -> bool:
    """At a terminal, or in a notebook."""
    return bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules


@contextmanager
def milestones(description: str) -> Iterator[Callable[[float, str], None]]:
    """For work long enough to be left running: a bar, and a line for the log at every tenth.

    Yields a function that takes the share done and a detail for that line.
    """
    steps, shown = 1000, 0

    def report(share: float, detail: str) -> None:
        nonlocal shown
        done = max(shown, int(min(share, 1) * steps))
        if done * 10 // steps > shown * 10 // steps:
            print(f"{description}: {done / steps:.0%}; {detail}", file=sys.stderr)
        advance(done - shown)
        shown = done

    with progress_bar(description, steps) as advance:
        yield report
