"""The `outrider` command."""

import gc
import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from outrider.cli.bench import bench
from outrider.cli.chat import chat
from outrider.cli.generate import generate
from outrider.cli.pack import pack
from outrider.cli.pasting import PastingCommand
from outrider.cli.plan import plan
from outrider.cli.route import route
from outrider.cli.serve import serve
from outrider.cli.train_drafter import train_drafter
from outrider.errors import StageError

app = typer.Typer(
    help="LLM inference with speculative decoding across pipeline stages.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, serve, route, plan, pack, bench, train_drafter):
    app.command(cls=PastingCommand)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"outrider {version('outrider')}")
        raise typer.Exit


@app.callback()
def _options(
    show: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(50_000)  # collecting during the imports would take most of a second
    logging.basicConfig(format="%(message)s")
    logging.getLogger("outrider").setLevel(logging.INFO)
    try:
        app(prog_name="outrider")
    except (ValueError, OSError, StageError) as error:
        sys.exit("error: " + " ".join(line.strip() for line in str(error).splitlines()))
