"""`outrider bench`"""

import gc
import importlib.util
import json
from contextlib import closing
from pathlib import Path
from random import Random
from typing import Annotated, Any

import typer

from outrider.cli.flags import path_option, starting, with_flags
from outrider.cli.prompts import Job, encode_job, read_jobs
from outrider.config.options import EngineOptions
from outrider.sampling_params import SamplingParams

# Real text, because a drafter's worth depends on it.
QUESTIONS = (
    "How do tides work, and why are there two a day?",
    "Write a Python class for a bank account, with deposits and withdrawals.",
)


@with_flags
def bench(
    options: EngineOptions,
    sampling: dict[str, Any],
    file: Annotated[
        Path | None, path_option("--file", "-f", help="Prompts to decode from, as JSON Lines.")
    ] = None,
    prefill_tokens: Annotated[int, typer.Option(min=1, help="The prompt to time.")] = 512,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests to run at once.")] = 16,
    repeats: Annotated[int, typer.Option(min=1, help="Figures are medians of this many.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    plot: Annotated[Path | None, path_option(help="Also draw a chart: .png or .svg.")] = None,
) -> None:
    """Measure a model with your options: 64 greedy tokens a request, unless you say otherwise."""
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: install Outrider with its `plot` extra")
    if plot and (plot.suffix not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise ValueError(f"--plot: {plot} must end in .png, .svg or .pdf, in a folder that exists")
    defaults = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True, seed=0)
    params = defaults.replace(**sampling)
    if params.max_tokens == 1:
        raise ValueError("--max-tokens: timing decode takes at least 2")
    jobs = read_jobs(file) if file else [Job("the built-in prompt", text) for text in QUESTIONS]

    # These are slow, so they come after the checks.
    from outrider.benchmark import measure, report
    from outrider.engine.engine import Engine

    with closing(Engine(starting(options))) as engine:
        if engine.tokenizer is None and file is None:
            prompts = [measure.random_prompt(engine, 16, Random(1))]
        else:
            dialect = engine.dialect() if engine.tokenizer else None
            prompts = [encode_job(job, dialect, not (dialect and dialect.can_chat)) for job in jobs]
        concurrency = min(concurrency, engine.capacity.slots)
        work = measure.Workload(prompts, params, prefill_tokens, concurrency, repeats)
        figures = measure.measure(engine, work)
        if engine.plan.drafter and options.num_nodes > 1:  # the others would leave with this engine
            engine.scheduler.stop_drafting()
            figures["without_drafter"] = measure.decoding(engine, work)
    if engine.plan.drafter and options.num_nodes == 1:
        layers = None if engine.plan.drafts_apart else figures["layers"]
        plain = options.replace(speculative_config=None, pipeline_layer_partition=layers)
        del engine
        gc.collect()  # the two may not fit side by side
        with closing(Engine(plain)) as engine:
            figures["without_drafter"] = measure.decoding(engine, work)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        report.print_table(figures)
    if plot:
        report.plot(figures, plot)
