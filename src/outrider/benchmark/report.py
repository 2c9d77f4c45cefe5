"""The measurements as a table, and as a picture."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Report = dict[str, Any]


def _phases(report: Report) -> dict[str, Report]:
    phases = {f"prefill, {report['prefill']['prompt_tokens']} tokens": report["prefill"]}
    crowd = f"decode, {report['concurrent']['requests']} requests"
    for key, name in (("decode", "decode, 1 request"), ("concurrent", crowd)):
        phases[name] = report[key]
        if plain := report.get("without_drafter"):
            phases[f"{name}, no drafter"] = plain[key]
    return phases


def _title(report: Report) -> str:
    ranks = f"{count} ranks of " if (count := report["ranks_per_stage"]) > 1 else ""
    stages = zip(report["layers"], report["devices"], report["threads"])
    layout = (f"{n} layers on {device}, {ranks}{threads} threads" for n, device, threads in stages)
    options = (f"{name} {value}" for name, value in report["options"].items())
    return f"{report['model']}\n{'; '.join([*options, *layout])}"


def print_table(report: Report) -> None:
    right = [Column(name, justify="right") for name in ("tok/s", "first token", "stages busy")]
    table = Table("", *right, box=None, pad_edge=False)
    for name, phase in _phases(report).items():
        speed, wait = f"{phase['tokens_per_second']:.1f}", f"{phase['first_token_seconds']:.3f} s"
        table.add_row(name, speed, wait, _percentages(phase.get("stage_busy_share", ())))
    steps, bandwidth = report["step_seconds_by_rows"], report["bandwidth"]
    costs = Table("rows in a step", *map(str, steps), box=None, pad_edge=False)
    costs.add_row("ms", *(f"{seconds * 1e3:.1f}" for seconds in steps.values()))
    costs.add_row("against 1 row", *(f"{seconds / steps[1]:.2f}" for seconds in steps.values()))
    notes = [
        f"A 1-row step reads weights at {bandwidth['achieved_gb_per_second']:.1f} GB/s; "
        f"the ceiling is {bandwidth['ceiling_gb_per_second']:.1f}."
    ]
    if report["tokens_per_verification"]:
        notes.append(
            f"{report['tokens_per_verification']:.2f} tokens per verification; "
            f"drafts accepted by position: {_percentages(report['acceptance_by_position'])}."
        )
    if plain := report.get("without_drafter"):
        alone, crowd = (
            report[x]["tokens_per_second"] / plain[x]["tokens_per_second"] for x in plain
        )
        notes.append(f"The drafter gives {alone:.2f} times the speed, and {crowd:.2f} under load.")
    title = Text(_title(report))
    Console().print(title, "", table, "", costs, "", *map(Text, notes), sep="\n")


def _percentages(shares: Iterable[float]) -> str:
    return " ".join(f"{share:.0%}" for share in shares)


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    acceptance, steps = report["acceptance_by_position"], report["step_seconds_by_rows"]
    panels = 2 + bool(acceptance)
    figure = Figure(figsize=(4.5 * panels, 3.2), layout="constrained")
    figure.suptitle(_title(report), wrap=True, parse_math=False)
    speeds, costs, *rest = figure.subplots(1, panels)
    phases = _phases(report)
    bars = speeds.barh(list(phases), [phase["tokens_per_second"] for phase in phases.values()])
    speeds.bar_label(bars, fmt="%.0f", padding=2)
    speeds.set(xlabel="tokens per second", xmargin=0.15)
    speeds.invert_yaxis()
    costs.plot(list(steps), [seconds * 1e3 for seconds in steps.values()], marker="o")
    costs.set(xlabel="rows in a step", ylabel="ms", ylim=(0, None), xticks=list(steps))
    for axes in rest:
        axes.bar([str(position + 1) for position in range(len(acceptance))], acceptance)
        axes.set(xlabel="draft position", ylabel="share accepted", ylim=(0, 1))
    figure.savefig(path, dpi=150)
