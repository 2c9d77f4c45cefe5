"""Sharing out layers and threads among stages."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from outrider.config.options import EngineOptions

WEIGHT_SHARE = 0.85  # of a stage's free memory; the rest is for caches and activations
SAME_SPEED = 2 / 3  # measured speeds differ by this much from noise alone


class StageBudget(NamedTuple):
    """What each rank of a stage has to work with."""

    speed: float = 1.0
    memory: int = sys.maxsize
    is_card: bool = False  # which leaves no weights in their file


def partition_layers(
    costs: list[int],
    sizes: list[int],
    budgets: Sequence[StageBudget],
    options: EngineOptions,
    last_cut: int,
    drafts_apart: bool = False,
) -> tuple[int, ...]:
    """The number of layers in each stage, given each layer's cost and size. The last stage begins
    at `last_cut` or before. If it `drafts_apart`, the first stage has none."""
    total, stages = len(costs), options.num_stages
    counts = options.pipeline_layer_partition
    if drafts_apart:
        if stages == 1 or (counts and counts[0]):
            raise ValueError(
                "speculative_config: own_stage gives the first stage to the draft model, so "
                "pipeline_parallel_size has to count it, and pipeline_layer_partition begin with 0"
            )
        stages, counts, budgets = stages - 1, counts and counts[1:], budgets[1:]
    if stages > total:
        raise ValueError(
            f"pipeline_parallel_size is {options.num_stages}, but the model has only {total} layers"
        )
    together = f"layers {last_cut} to {total - 1} share caches, so the last stage needs them all"
    if stages > last_cut + 1:
        raise ValueError(
            f"pipeline_parallel_size can be {last_cut + 1 + drafts_apart} at most: {together}"
        )
    if counts is None:
        costs, sizes = ([*each[:last_cut], sum(each[last_cut:])] for each in (costs, sizes))
        counts = balance(costs, sizes, _level(budgets or [StageBudget()] * stages))
        counts[-1] += total - 1 - last_cut
    elif min(counts) < 1 or sum(counts) != total:
        raise ValueError(
            f"pipeline_layer_partition {counts} must give each stage at least one layer, "
            f"and add up to the model's {total}"
        )
    elif total - counts[-1] > last_cut:
        raise ValueError(f"pipeline_layer_partition {counts} does not fit: {together}")
    return (0, *counts) if drafts_apart else tuple(counts)


def balance(costs: list[int], sizes: list[int], budgets: list[StageBudget]) -> list[int]:
    """The sizes of consecutive, non-empty groups, one for each budget, that all fit and whose
    slowest is as quick as can be."""
    cost_before, size_before = (list(accumulate(each, initial=0)) for each in (costs, sizes))
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by the layers placed so far
    for budget in budgets:
        ways = defaultdict(list)
        for start, (slowest, counts) in reversed(best.items()):
            for end in range(start + 1, len(costs) + 1):
                if size_before[end] - size_before[start] <= budget.memory * WEIGHT_SHARE:
                    seconds = (cost_before[end] - cost_before[start]) / budget.speed
                    ways[end].append((max(slowest, seconds), [*counts, end - start]))
        best = {end: min(ways[end], key=lambda way: way[0]) for end in sorted(ways)}
    if len(costs) not in best:
        free = ", ".join(f"{budget.memory / 1e9:.2f}" for budget in budgets)
        raise ValueError(
            f"the weights take {sum(sizes) / 1e9:.2f} GB, and the stages have {free} GB free, "
            "which leaves no room for a cache"
        )
    return best[len(costs)][1]


def _level(budgets: Sequence[StageBudget]) -> list[StageBudget]:
    """Like machines should get like shares, and the same ones at each start."""
    fastest = max(budget.speed for budget in budgets)
    return [
        budget._replace(speed=fastest) if budget.speed > fastest * SAME_SPEED else budget
        for budget in budgets
    ]


def share_threads(threads: int, stages: int) -> list[int]:
    return [max(1, (threads + stages - 1 - stage) // stages) for stage in range(stages)]
