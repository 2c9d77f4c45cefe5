"""SIMULATED speeds of one request on many stages: `python benchmarks/projection.py`.

It replays the texts and costs that `nodes.py run_ahead` has recorded through the real scheduler.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from nodes import COMMON, DRAFT, RECORD, TARGET
from outrider.config.options import EngineOptions
from outrider.executor.plan import make_plan
from outrider.layers.weights import bytes_read
from outrider.loading.repository import Repository
from outrider.runner.source import describe_model
from simulated import Cluster, Text


def curve(measured: dict[str, float]) -> Callable[[int], float]:
    """Beyond the largest size measured, a step is bound by arithmetic."""
    rows, seconds = list(map(int, measured)), list(measured.values())
    return lambda count: float(np.interp(count, rows, seconds)) * max(1, count / rows[-1])


def shares(stages: int, drafter: bool, run_ahead: bool) -> list[float]:
    """Each stage's part of a step's time under the default partition, by the bytes it reads."""
    config = {"model": DRAFT, "run_ahead": run_ahead} if drafter else None
    options = EngineOptions(
        model=TARGET, pipeline_parallel_size=stages, speculative_config=config, **COMMON
    )
    plan = make_plan(describe_model(Repository(TARGET), options), options, will_run=False)
    model, precision = plan.declare(), plan.source.precision
    layers = [bytes_read(scope.weights, precision) for scope in model.scopes]
    sizes = [sum(layers[index] for index in stage) for stage in plan.stages]
    sizes[-1] += model.lm_head.shard.num_bytes(precision)
    return [size / sum(sizes) for size in sizes]


def rates(
    record: dict[str, Any], stages: int, link: float, drafter: bool, run_ahead: bool
) -> dict[str, float]:
    whole, parts = curve(record["step_seconds"]), shares(stages, drafter, run_ahead)
    cluster = Cluster(
        stages,
        link,
        lambda stage, step: whole(step.num_tokens) * parts[stage],
        curve(record["draft_seconds"]) if drafter else None,
        run_ahead,
    )
    found = {}
    for kind, recorded in record["texts"].items():
        texts = [Text(**each) for each in recorded]
        tokens = sum(len(text.tokens) - text.prompt_length - 1 for text in texts)
        found[kind] = tokens / sum(cluster.write(text)[1] for text in texts)
    return found


def main() -> None:
    record = json.loads(RECORD.read_text())
    on, off = (rates(record, 2, 0.0002, True, run_ahead) for run_ahead in (True, False))
    for kind, (measured_on, measured_off) in record["rates"].items():
        print(
            f"2 stages, {kind}, run-ahead on / off: simulated {on[kind]:.1f} / {off[kind]:.1f}, "
            f"measured {measured_on:.1f} / {measured_off:.1f} tok/s"
        )
    print("Simulated tok/s: stages, link, no drafter, then drafter / with run-ahead for each kind")
    for stages in (4, 8, 16):
        for link in (0.0002, 0.005, 0.025):
            plain = rates(record, stages, link, False, False)["chat"]
            on, off = (rates(record, stages, link, True, run_ahead) for run_ahead in (True, False))
            cells = " | ".join(f"{off[kind]:.1f} / {on[kind]:.1f}" for kind in on)
            print(f"| {stages} | {link * 1000:g} ms | {plain:.1f} | {cells} |")


if __name__ == "__main__":
    main()
