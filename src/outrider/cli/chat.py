"""`outrider chat`"""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outrider.cli.flags import with_flags
from outrider.config.options import EngineOptions

if TYPE_CHECKING:
    from outrider.cli.session import Session


@with_flags
def chat(
    options: EngineOptions,
    sampling: dict[str, Any],
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
) -> None:
    """Talk to a model. /clear starts over, Ctrl-C cuts a reply short, and /exit or Ctrl-D ends."""
    if sampling.get("n", 1) != 1:
        raise ValueError("--n: a conversation has one reply at a time; use `outrider generate`")

    from outrider.cli.session import Session  # slow, so after the checks

    with contextlib.closing(Session(options)) as session:
        _converse(session, sampling, system)


def _converse(session: "Session", sampling: dict[str, Any], system: str | None) -> None:
    tokenizer, params = session.engine.dialect(), session.params(sampling)
    opening = [] if system is None else [{"role": "system", "content": system}]
    tokenizer.encode([*opening, {"role": "user", "content": "?"}])  # is there a template?
    history = opening
    for line in _lines():
        if line.strip() == "/clear":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            [request] = session.engine.make_requests(tokenizer.encode(asked).token_ids, params)
        except ValueError as error:
            print(f"error: {error}. /clear starts over.", file=sys.stderr)
            continue
        try:
            session.stream(request)
        except KeyboardInterrupt:
            print()
        history = [*asked, {"role": "assistant", "content": request.output(0).text}]


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing)
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "")).strip() not in ("/exit", "/quit"):
            if line.strip():
                yield line
