"""`outrider generate`"""

import itertools
import logging
import os
import select
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outrider.cli.flags import path_option, starting, with_flags
from outrider.cli.prompts import Job, blaming, each_job
from outrider.cli.results import ResultsFile, as_line
from outrider.config.options import EngineOptions
from outrider.progress import progress_bar

if TYPE_CHECKING:
    from outrider.cli.batch import Work
    from outrider.cli.session import Session

logger = logging.getLogger("outrider")

Json = dict[str, Any]
ROWS_TRIED = 20
# The options that decide the text. A run may be resumed with any others.
DECISIVE: tuple[str, ...] = ("model", "lora", "revision", "quantization", "dtype", "kv_cache_dtype")
DECISIVE += ("tokenizer", "hf_overrides", "generation_config", "override_generation_config")


@with_flags
def generate(
    options: EngineOptions,
    sampling: dict[str, Any],
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Text on stdin follows each, or is the prompt.")
    ] = None,
    file: Annotated[
        Path | None, path_option("--file", "--input", "-f", help="Prompts, as JSON Lines.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Apply no chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message for each prompt.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print results as JSON Lines.")] = False,
    output: Annotated[
        Path | None,
        path_option("--output", "-o", help="Write each result here when it is done. Resumable."),
    ] = None,
) -> None:
    """Complete prompts. One is streamed; several run as a batch, and print in order."""
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off")
    if options.skip_tokenizer_init and not (as_json or output):
        raise ValueError("--skip-tokenizer-init leaves no text to print; add --json for token ids")
    jobs = _collect(prompts or [], file)
    with ExitStack() as held:
        results = None
        if output:
            command = [[getattr(options, name) for name in DECISIVE], sampling, raw, system]
            results = held.enter_context(closing(ResultsFile(output, command)))
            jobs = (job for job in jobs if not results or not results.has(job.source))
        first = list(itertools.islice(jobs, 2))
        failed = 0
        if first:
            options = starting(options)
            from outrider.cli.batch import Batch  # slow, so after the checks
            from outrider.cli.session import Session

            session = held.enter_context(closing(Session(options)))
            batch = Batch(session, sampling, raw, system)
            if len(first) == 1 and not (as_json or results or first[0].request):
                with blaming(first[0].origin):
                    work = batch.prepare(first[0])
                if len(work.requests) == 1:
                    _stream(session, work)
                    return
            total = (
                len(prompts or ()) + _count_lines(file) - (results.num_skipped if results else 0)
            )
            failed = _run_all(batch.run, itertools.chain(first, jobs), results, as_json, total)
            session.report()
        if results and results.num_skipped:
            logger.info("%d rows were in %s already", results.num_skipped, output)
        if failed:
            raise ValueError(
                f"{failed} of the rows could not be run; each has its error in its place"
            )


def _stream(session: "Session", work: "Work") -> None:
    [request] = work.requests
    with closing(session.run([request])) as steps:
        for _ in steps:
            if request.transcript:
                print(work.plain(request.transcript.read()), end="", flush=True)
    print(flush=True)
    session.report()


def _run_all(
    run: Callable[[Iterator[Job], Callable[[Job, Json], None]], None],
    jobs: Iterator[Job],
    results: ResultsFile | None,
    as_json: bool,
    total: int,
) -> int:
    """Returns how many have failed."""
    order, finished, failed = deque[Job](), dict[int, Json](), 0

    def show(job: Job) -> None:
        result = finished.pop(id(job))
        print(as_line(result) if as_json or job.request else _as_text(job, result), flush=True)

    def finish(job: Job, result: Json) -> None:
        nonlocal failed
        failed += bool(result.get("error"))
        advance(1)
        if results:
            results.write(job.row, job.source, result)
            return
        finished[id(job)] = result
        while order and id(order[0]) in finished:
            show(order.popleft())

    def noted(job: Job) -> Job:
        order.extend([] if results else [job])
        return job

    try:
        with progress_bar("Generating", total) as advance:
            run(map(noted, jobs), finish)
    finally:  # after an interruption, those that waited behind a longer one
        for job in order:
            if id(job) in finished:
                show(job)
    return failed


def _collect(prompts: list[str], file: Path | None) -> Iterator[Job]:
    piped = "" if file else _piped(is_awaited=not prompts)
    texts = ["\n\n".join(filter(None, (each, piped))) for each in prompts] or [piped] * bool(piped)
    jobs = [
        Job(
            f"prompt {row}" if prompts else "stdin",
            text,
            row=row,
            source=text.encode(errors="replace"),
        )
        for row, text in enumerate(texts, start=1)
    ]
    if file is None:
        if not jobs:
            raise ValueError("no prompt; give one as an argument, on stdin or with --file")
        return iter(jobs)
    # A file whose first rows are all bad is the wrong file, and no model is loaded for it.
    rows = each_job(file)
    first = list(itertools.islice(rows, ROWS_TRIED))
    if all(job.error for job in first):
        raise ValueError(f"{first[0].origin}: {first[0].error}")
    return itertools.chain(jobs, first, rows)


def _piped(is_awaited: bool) -> str:
    try:
        mode = os.fstat(descriptor := sys.stdin.fileno()).st_mode
    except (OSError, AttributeError):  # it is closed, or no file
        return ""
    if sys.stdin.isatty():
        return ""
    if not is_awaited and not select.select([descriptor], [], [], 1)[0]:
        if not stat.S_ISFIFO(mode):
            return ""
        logger.warning("Waiting for text on stdin; if there is none, add </dev/null")
    with open(descriptor, encoding="utf-8-sig", closefd=False) as stdin:
        return stdin.read().removesuffix("\n")  # the last newline is the shell's or the editor's


def _count_lines(file: Path | None) -> int:
    """For the progress bar. A pipe can be read only once."""
    if not (file and file.is_file()):
        return 0
    with file.open("rb") as lines:
        return sum(bool(line.strip()) for line in lines)


def _as_text(job: Job, result: Json) -> str:
    if not (outputs := result.get("outputs")):
        return f"--- {job.origin}\nerror: {result['error']['message']}"
    labels = [f", choice {each['index'] + 1}" if len(outputs) > 1 else "" for each in outputs]
    return "\n".join(f"--- {job.origin}{label}\n{x['text']}" for label, x in zip(labels, outputs))
