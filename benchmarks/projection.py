"""SIMULATED speeds of one request on many stages: `python benchmarks/projection.py`.

It replays the texts and costs that traces.py has recorded through the real scheduler.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from outrider.config.options import EngineOptions
from outrider.executor.plan import make_plan
from outrider.layers.weights import bytes_read
from outrider.loading.repository import Repository
from outrider.runner.source import describe_model
from simulated import Cluster, Text
from traces import COMMON, DRAFT, RECORD, TARGET

BRANCH_ODDS = (0.02, 0.05, 0.1, 0.15, 0.2)


def curve(measured: dict[str, float]) -> Callable[[int], float]:
    """Beyond the largest size measured, a step is bound by arithmetic."""
    rows, seconds = list(map(int, measured)), list(measured.values())
    return lambda count: float(np.interp(count, rows, seconds)) * max(1, count / rows[-1])


@functools.cache
def shares(stages: int, drafter: bool, apart: bool) -> list[float]:
    """Each stage's part of a step's time under the default partition, by the bytes it reads."""
    config = {"model": DRAFT, "own_stage": apart} if drafter else None
    options = EngineOptions(
        model=TARGET, pipeline_parallel_size=stages + apart, speculative_config=config, **COMMON
    )
    plan = make_plan(describe_model(Repository(TARGET), options), options, will_run=False)
    model, precision = plan.declare(), plan.source.precision
    layers = [bytes_read(scope.weights, precision) for scope in model.scopes]
    sizes = [sum(layers[index] for index in stage) for stage in plan.stages]
    sizes[-1] += model.lm_head.shard.num_bytes(precision)
    return [size / sum(sizes) for size in sizes]


def rate(
    record: dict[str, Any],
    stages: int,
    link: float,
    drafter: bool = True,
    apart: bool = False,
    sure: bool = True,
    **settings: Any,
) -> float:
    """`apart` adds a stage for the drafter. If it is not `sure`, it tells no confidences."""
    whole, parts = curve(record["step_seconds"]), shares(stages, drafter, apart)
    cluster = Cluster(
        len(parts),
        link * (len(parts) > 1),
        lambda stage, step: whole(step.num_tokens) * parts[stage],
        curve(record["draft_seconds"]) if drafter else None,
        **settings,
    )
    texts = [Text(**each | ({} if sure else {"confidences": []})) for each in record["texts"]]
    tokens = sum(len(text.tokens) - text.prompt_length - 1 for text in texts)
    return tokens / sum(cluster.write(text)[1] for text in texts)


def main() -> None:
    record = json.loads(RECORD.read_text())
    print(
        "Stages | link | tok/s with no drafter | and as multiples of that: no confidence |", end=" "
    )
    print("no run-ahead | as it is | own stage | that with second choices, at the best threshold")
    for stages, link in [(1, 0), (2, 2e-4), (4, 2e-4), (8, 2e-4), (16, 2e-4), (4, 5e-3), (8, 5e-3)]:
        run = functools.partial(rate, record, stages, link)
        chains = [run(sure=False), run(run_ahead=False), run(), run(apart=stages > 1)]
        tree = max(run(apart=stages > 1, branch_at=odds) for odds in BRANCH_ODDS)
        plain = run(drafter=False)
        cells = " | ".join(f"{each / plain:.2f}" for each in [*chains, tree])
        print(f"| {stages} | {link * 1000:g} ms | {plain:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
