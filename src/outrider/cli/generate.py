"""`outrider generate`"""

import dataclasses
import json
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outrider.cli.flags import path_option, with_flags
from outrider.cli.prompts import Job, blaming, encode_job, read_jobs
from outrider.config.options import EngineOptions
from outrider.progress import progress_bar

if TYPE_CHECKING:
    from outrider.cli.session import Session
    from outrider.core.request import Request


@with_flags
def generate(
    options: EngineOptions,
    sampling: dict[str, Any],
    prompts: Annotated[
        list[str] | None, typer.Argument(help="With none, all of stdin is one prompt.")
    ] = None,
    file: Annotated[
        Path | None, path_option("--file", "--input", "-f", help="Prompts, as JSON Lines.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Apply no chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message for each prompt.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print results as JSON Lines.")] = False,
) -> None:
    """Complete prompts. One is streamed; several run as a batch, and print in order."""
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off")
    if options.skip_tokenizer_init and not as_json:
        raise ValueError("--skip-tokenizer-init leaves no text to print; add --json for token ids")
    jobs = _collect(prompts or [], file)

    from outrider.cli.session import Session  # slow, so after the checks

    with closing(Session(options)) as session:
        groups = [_make_requests(session, job, sampling, raw, system) for job in jobs]
        match groups:
            case [[request]] if not as_json:
                session.stream(request)
            case _:
                _print_in_order(session, jobs, groups, as_json)


def _print_in_order(
    session: "Session", jobs: list[Job], groups: "list[list[Request]]", as_json: bool
) -> None:
    requests, printed = [request for group in groups for request in group], 0
    with (
        progress_bar("Generating", len(requests)) as advance,
        closing(session.run(requests)) as steps,
    ):
        for grown in steps:
            advance(sum(request.finish_reason is not None for request in grown))
            while printed < len(jobs) and all(each.finish_reason for each in groups[printed]):
                show = _as_json if as_json else _as_text
                print(show(session, jobs[printed], groups[printed]), flush=True)
                printed += 1


def _collect(prompts: list[str], file: Path | None) -> list[Job]:
    jobs = [Job(f"prompt {number}", text) for number, text in enumerate(prompts, start=1)]
    if file is not None:
        jobs += read_jobs(file)
    if not jobs and not sys.stdin.isatty():
        # The last newline is the shell's or the editor's, not the prompt's.
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            jobs = [Job("stdin", text)] if (text := stdin.read().removesuffix("\n")) else []
    if not jobs:
        raise ValueError("no prompt; give one as an argument, on stdin or with --file")
    return jobs


def _make_requests(
    session: "Session", job: Job, sampling: dict[str, Any], raw: bool, system: str | None
) -> "list[Request]":
    tokens = encode_job(
        job, session.engine.dialect() if session.engine.tokenizer else None, raw, system
    )
    with blaming(job.origin):
        params = session.params(sampling | job.sampling)
        return session.engine.make_requests(tokens, params, cache_salt=job.cache_salt)


def _as_text(session: "Session", job: Job, choices: "list[Request]") -> str:
    result = session.engine.output(job.prompt, choices)
    labels = [f", choice {each.index + 1}" if len(choices) > 1 else "" for each in result.outputs]
    return "\n".join(
        f"--- {job.origin}{label}\n{each.text}" for label, each in zip(labels, result.outputs)
    )


def _as_json(session: "Session", job: Job, choices: "list[Request]") -> str:
    result = dataclasses.asdict(session.engine.output(job.prompt, choices))
    return json.dumps(result | ({"input": job.extras} if job.extras else {}), ensure_ascii=False)
