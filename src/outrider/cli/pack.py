"""`outrider pack`"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.flags import path_option, starting, with_only_flags
from outrider.cli.prompts import encode_jobs, read_jobs
from outrider.config.options import EngineOptions
from outrider.packer.folder import check_output


@with_only_flags("quantization", "dtype", "revision", "tokenizer", "hf_overrides", "num_threads")
def pack(
    options: EngineOptions,
    output: Annotated[Path, path_option(help="A new folder for the packed model.")],
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Weigh rounding errors by real activations.")
    ] = False,
    prompts: Annotated[
        Path | None,
        path_option(help="JSON Lines to calibrate on. Unset: the model writes its own text."),
    ] = None,
) -> None:
    """Write a model that opens at once, and whose experts need not fit in memory."""
    if prompts and not calibrate:
        raise ValueError("--prompts is for --calibrate; add that, or leave the prompts out")
    if calibrate and options.quantization is None:
        raise ValueError("--calibrate needs --quantization, as int4 or int8")
    check_output(output)
    jobs = read_jobs(prompts) if prompts else []

    starting(options)

    # These are slow, so they come after the checks.
    from outrider import calibration
    from outrider.engine.fit import size
    from outrider.packer.pack import Rounding, pack_model

    encoded = encode_jobs(jobs, options) if jobs else None
    rounding = Rounding(lambda: calibration.calibrate(options, encoded), calibration.ALLOWANCE)
    written = pack_model(options, output, rounding if calibrate else None)
    print(f"Packed {size(written)}. Use it as any model: outrider chat {shlex.quote(str(output))}")
