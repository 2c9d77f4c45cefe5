"""Sharing out layers and threads among stages."""

import sys
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.runner.source import ModelSource
from outrider.speculation.mtp import HeadSource

# Passes of a drafter for each of the target's. A draft model works hardest while stages are idle
# anyway: under load it rests, and far ahead n-grams take over.
HEAD_PASSES, DRAFT_MODEL_PASSES = 3, 1
# Decoding reads the output head at every step, and a prompt only once.
OUTPUT_HEAD_SHARE = 0.5
WEIGHT_SHARE = 0.85  # of a stage's free memory; the rest is for caches and activations
SAME_SPEED = 2 / 3  # measured speeds differ by this much from noise alone


class StageBudget(NamedTuple):
    """What a stage has to work with."""

    speed: float = 1.0
    memory: int = sys.maxsize
    widens: bool = False  # it keeps weights of 5 and 6 bits in a byte


def partition_layers(
    source: ModelSource,
    draft: ModelSource | HeadSource | None,
    options: EngineOptions,
    budgets: list[StageBudget] | None = None,
) -> list[range]:
    total, stages = len(source.declare().all_layers), options.num_stages
    counts = options.pipeline_layer_partition
    if stages > total:
        raise ValueError(
            f"pipeline_parallel_size is {stages}, but the model has only {total} layers"
        )
    if counts is None:
        budgets = [
            _allow_for_widening(room, source) for room in budgets or [StageBudget()] * stages
        ]
        counts = balance(
            _layer_costs(source, draft),
            _layer_sizes(source, draft),
            _level(budgets),
        )
    elif min(counts) < 1 or sum(counts) != total:
        raise ValueError(
            f"pipeline_layer_partition {counts} must give each stage at least one layer, "
            f"and add up to the model's {total}"
        )
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


def _layer_costs(source: ModelSource, draft: ModelSource | HeadSource | None) -> list[int]:
    """A decode step costs the bytes that it reads; looking up an embedding reads next to none."""
    model, precision = source.declare(), source.precision
    costs = [precision.bytes_read(model.layer_weights(index)) for index in model.all_layers]
    costs[-1] += int(OUTPUT_HEAD_SHARE * model.head.num_bytes(precision))
    if isinstance(draft, ModelSource):
        costs[0] += DRAFT_MODEL_PASSES * draft.weight_bytes()
    elif draft:
        costs[-1] += HEAD_PASSES * draft.precision.bytes_read(draft.declare(source).weights_read)
    return costs


def _layer_sizes(source: ModelSource, draft: ModelSource | HeadSource | None) -> list[int]:
    model, precision = source.declare(), source.precision
    sizes = [precision.bytes_of(model.weights(range(each, each + 1))) for each in model.all_layers]
    if isinstance(draft, ModelSource):
        sizes[0] += draft.weight_bytes()
    elif draft:
        sizes[-1] += draft.precision.bytes_of(draft.declare(source).scope.weights)
    return sizes


def balance(costs: list[int], sizes: list[int], budgets: list[StageBudget]) -> list[int]:
    """The sizes of consecutive, non-empty groups, one for each room, that all fit and whose slowest
    is as quick as can be."""
    cost_before, size_before = (list(accumulate(each, initial=0)) for each in (costs, sizes))
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by the layers placed so far
    for room in budgets:
        ways = defaultdict(list)
        for start, (slowest, counts) in reversed(best.items()):
            for end in range(start + 1, len(costs) + 1):
                if size_before[end] - size_before[start] <= room.memory * WEIGHT_SHARE:
                    seconds = (cost_before[end] - cost_before[start]) / room.speed
                    ways[end].append((max(slowest, seconds), [*counts, end - start]))
        best = {end: min(ways[end], key=lambda way: way[0]) for end in sorted(ways)}
    if len(costs) not in best:
        free = ", ".join(f"{room.memory / 1e9:.2f}" for room in budgets)
        raise ValueError(
            f"the weights take {sum(sizes) / 1e9:.2f} GB, and the stages have {free} GB free, "
            "which leaves no room for a cache; quantise them, add a node, or set "
            "pipeline_layer_partition"
        )
    return best[len(costs)][1]


def _allow_for_widening(room: StageBudget, source: ModelSource) -> StageBudget:
    if not room.widens:
        return room
    layouts = source.precision.layouts
    wide = {key: each._replace(bits=8) for key, each in layouts.items() if each.bits in (5, 6)}
    widened = replace(source, precision=replace(source.precision, layouts=layouts | wide))
    return room._replace(memory=room.memory * source.weight_bytes() // widened.weight_bytes())


def _level(budgets: list[StageBudget]) -> list[StageBudget]:
    """Like machines should get like shares, and the same ones at each start."""
    fastest = max(room.speed for room in budgets)
    return [
        room._replace(speed=fastest) if room.speed > fastest * SAME_SPEED else room
        for room in budgets
    ]


def share_threads(threads: int, stages: int) -> list[int]:
    return [max(1, (threads + stages - 1 - stage) // stages) for stage in range(stages)]
