"""`outrider plan`"""

import dataclasses
import json
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from outrider.cli.flags import with_flags
from outrider.config.options import EngineOptions


@with_flags
def plan(
    options: EngineOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show what each stage would hold. It reads the config, and downloads no weights."""
    from outrider.engine.sizing import size_up  # slow, so after the checks

    sizes = size_up(options)
    if as_json:
        print(json.dumps(dataclasses.asdict(sizes), indent=2))
        return
    print(
        f"{sizes.parameters / 1e9:,.2f}B parameters, of which a token uses "
        f"{sizes.active_parameters / 1e9:,.2f}B; up to {sizes.max_model_len:,} tokens\n"
    )
    names = ("stage", "layers", "weights", "cache per token", "cache per request")
    table = Table(*(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    rows = [(str(rank), [stage]) for rank, stage in enumerate(sizes.stages)]
    for label, stages in rows + [("all", sizes.stages)] * (len(rows) > 1):
        table.add_row(
            label,
            f"{stages[0].first_layer} to {stages[-1].first_layer + stages[-1].num_layers - 1}",
            decimal(sum(stage.weight_bytes for stage in stages)),
            f"{sum(stage.cache_bytes_per_token for stage in stages):,.0f} bytes",
            decimal(sum(stage.cache_bytes_per_request for stage in stages)),
        )
    Console().print(table)
    if sizes.ranks_per_stage > 1:
        print(f"\nEach stage has {sizes.ranks_per_stage} ranks; these are the sizes of its first.")
