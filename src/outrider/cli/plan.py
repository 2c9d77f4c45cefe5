"""`outrider plan`"""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli.flags import with_flags
from outrider.config.options import EngineOptions

if TYPE_CHECKING:
    from outrider.engine.sizing import Sizes


@with_flags
def plan(
    options: EngineOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show what each stage would hold, and whether that fits. It downloads no weights."""
    from outrider.engine.sizing import size_up  # slow, so after the checks

    sizes = size_up(options)
    if as_json:
        print(json.dumps(dataclasses.asdict(sizes), indent=2))
    else:
        _print_stages(sizes)
        _print_fit(sizes, options.num_nodes)


def _print_stages(sizes: "Sizes") -> None:
    from rich.console import Console  # slow for the other commands
    from rich.filesize import decimal
    from rich.table import Column, Table

    print(
        f"{sizes.parameters / 1e9:,.2f}B parameters, of which a token uses "
        f"{sizes.active_parameters / 1e9:,.2f}B; up to {sizes.max_model_len:,} tokens\n"
    )
    names = ("stage", "layers", "weights", "cache per token", "cache per request")
    table = Table(*(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    rows = [(str(rank), [stage]) for rank, stage in enumerate(sizes.stages)]
    for label, stages in rows + [("all", sizes.stages)] * (len(rows) > 1):
        stop = stages[-1].first_layer + stages[-1].num_layers
        table.add_row(
            label,
            f"{stages[0].first_layer} to {stop - 1}" if stop else "none",
            decimal(sum(stage.weight_bytes for stage in stages)),
            f"{sum(stage.cache_bytes_per_token for stage in stages):,.0f} bytes",
            decimal(sum(stage.cache_bytes_per_request for stage in stages)),
        )
    Console().print(table)
    if sizes.drafter:
        print(
            f"\nThis is with the drafter {sizes.drafter}; --speculative-config none leaves it out."
        )
    if sizes.ranks_per_stage > 1:
        print(f"\nEach stage has {sizes.ranks_per_stage} ranks; these are the sizes of its first.")


def _print_fit(sizes: "Sizes", nodes: int) -> None:
    fit, where = sizes.fit, "this machine" if nodes == 1 else f"{nodes} machines like this one"
    if nodes > 1:
        print(
            "\nThis takes the machines to be alike. A run gives faster or larger ones more layers."
        )
    if fit.refusal:
        print(f"\nIt would be refused on {where}: {fit.refusal}")
        return
    print(f"\nIt fits on {where}, with a context of {fit.max_model_len:,} tokens.")
    for each in fit.devices:
        print(f"Node {each.node}: " * (nodes > 1) + f"{each.device} {each}")
    for note in fit.notes:
        print(note)
