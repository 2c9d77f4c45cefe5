"""`outrider train-drafter`"""

import json
import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.flags import path_option, starting, with_flags
from outrider.cli.prompts import encode_jobs, read_jobs
from outrider.config.options import EngineOptions
from outrider.training.workspace import check_output


@with_flags
def train_drafter(
    options: EngineOptions,
    output: Annotated[Path, path_option(help="A new folder for the draft head.")],
    prompts: Annotated[
        Path | None, path_option(help="JSON Lines. Unset: the model writes its own prompts.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0.01, help="The time for the whole run.")] = 60,
    max_disk_gb: Annotated[
        float, typer.Option(min=0.001, help="Room for hidden states, freed at the end.")
    ] = 16,
) -> None:
    """Train an EAGLE-3 head for a model. Run the same command again to resume."""
    started, jobs = time.monotonic(), read_jobs(prompts) if prompts else None
    if options.skip_tokenizer_init or options.load_format == "dummy":
        raise ValueError("training needs the model's own tokenizer and weights")
    if options.num_stages > 1 or options.speculative_config:
        raise ValueError("training runs on one stage with no drafter; remove those options")
    check_output(output)

    starting(options)

    # These are slow, so they come after the checks.
    from outrider.training.run import Budget, TrainingRun

    for job in jobs or ():  # a fine-tuning file ends in answers, and the model writes its own
        while job.messages and job.messages[-1].get("role") == "assistant":
            job.messages.pop()
    encoded = encode_jobs(jobs, options) if jobs else None
    budget = Budget(minutes * 60, int(max_disk_gb * 1e9), time.monotonic() - started)
    stats = TrainingRun(options, output, encoded, budget).run()

    counts = zip(stats.accepted_tokens_by_position, stats.draft_tokens_by_position)
    shares = ", ".join(f"{accepted / max(drafted, 1):.0%}" for accepted, drafted in counts)
    per_round = 1 + stats.accepted_tokens / max(stats.draft_rounds, 1)
    config = json.dumps({"method": "eagle3", "model": str(output)}, ensure_ascii=False)
    print(f"On held-out prompts: {per_round:.2f} tokens per verification (by position: {shares})")
    print(f"Use it with --speculative-config {shlex.quote(config)}")
