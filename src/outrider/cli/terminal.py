"""The two ends of `outrider chat`: a line editor, and replies as rendered Markdown."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from markdown_it import MarkdownIt
from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segments
from rich.text import Text

from outrider.engine.chat.parser import Part

Show = Callable[[str, list[Part]], None]

FRAME_SECONDS = 0.1  # rendering takes time from decoding
PARSER = MarkdownIt("commonmark", {"html": False}).enable("table")  # or <tags> would vanish
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not drive the terminal


def line_editor() -> Callable[[], str]:
    """Its history lasts for the run: nothing that is typed goes to disk."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, prompt_continuation="  ")
    print("/help lists the commands.")
    return session.prompt


@contextmanager
def printed() -> Iterator[Show]:
    """For a pipe: the text as it is."""
    try:
        yield lambda text, parts: print(text, end="", flush=True)
    finally:
        print(flush=True)


@contextmanager
def shown() -> Iterator[Show]:
    """A terminal cannot redraw what has scrolled away. So each block is printed for good once the
    next has begun, and only the last is redrawn."""
    console, drawn_at = Console(), 0.0
    kind, pending = "content", ""

    def settle(count: int) -> None:
        nonlocal pending
        text, pending = pending[:count], pending[count:]
        if text.strip():
            live.update("", refresh=True)
            console.print(_rendered(kind, text))
            console.print()

    def show(_: str, parts: list[Part]) -> None:
        nonlocal kind, pending, drawn_at
        for part in parts:
            if part.kind != kind:
                settle(len(pending))
            kind, pending = part.kind, pending + CONTROLS.sub("\ufffd", part.text.replace("\r", ""))
        if time.monotonic() > drawn_at + FRAME_SECONDS:
            settle(_last_block(pending))
            lines = console.render_lines(_rendered(kind, pending), new_lines=True)
            live.update(
                Segments(x for line in lines[-max(console.height - 2, 1) :] for x in line),
                refresh=True,
            )
            drawn_at = time.monotonic()

    with Live(console=console, auto_refresh=False, transient=True) as live:
        try:
            yield show
        finally:
            settle(len(pending))


def _rendered(kind: str, text: str) -> Any:
    if kind != "content":
        return Text(text.strip(), style="dim")
    markdown = Markdown(text, code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = PARSER.parse(text)
    return markdown


def _last_block(text: str) -> int:
    """Where it begins."""
    starts = [each.map[0] for each in PARSER.parse(text) if each.level == 0 and each.map]
    whole_lines = text.split("\n")[:-1]  # an unfinished line may yet join the block before it
    first = max((each for each in starts if each < len(whole_lines)), default=0)
    return sum(len(line) + 1 for line in whole_lines[:first])
