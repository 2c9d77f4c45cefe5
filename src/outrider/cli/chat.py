"""`outrider chat`"""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outrider.cli.flags import starting, with_flags
from outrider.config.options import EngineOptions

if TYPE_CHECKING:
    from outrider.cli.talk import Talk

HELP = """\
/clear     Start over
/retry     Answer the last message again
/exit      Leave, as Ctrl-D does
Ctrl-C     Cut a reply short, or drop what you have typed
Alt-Enter  A new line. Pasted lines stay one message
Up, Ctrl-R Earlier messages"""


@with_flags
def chat(
    options: EngineOptions,
    sampling: dict[str, Any],
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
) -> None:
    """Talk to a model. /help lists the commands."""
    if sampling.get("n", 1) != 1:
        raise ValueError("--n: a conversation has one reply at a time; use `outrider generate`")
    options = starting(options)

    # These are slow, so they come after the checks.
    from outrider.cli import terminal
    from outrider.cli.session import Session
    from outrider.cli.talk import Talk

    with contextlib.closing(Session(options)) as session:
        talk = Talk(
            session, sampling, system, terminal.shown if sys.stdout.isatty() else terminal.printed
        )
        read = terminal.line_editor() if sys.stdin.isatty() and sys.stdout.isatty() else input
        with contextlib.suppress(EOFError):
            while True:
                try:
                    if not _obey(read(), talk):
                        break
                except KeyboardInterrupt:
                    if not sys.stdin.isatty():
                        raise
                except ValueError as error:
                    print(f"error: {error}", file=sys.stderr)


def _obey(line: str, talk: "Talk") -> bool:
    match line.strip():
        case "/exit" | "/quit" | "/bye":
            return False
        case "/clear":
            talk.clear()
        case "/retry":
            talk.retry()
        case "/help" | "/?":
            print(HELP)
        case word if word.startswith("/") and word[1:].isalpha() and sys.stdin.isatty():
            raise ValueError(f"{word} is no command; /help lists them")
        case "":
            pass
        case _:
            talk.say(line)
    return True
