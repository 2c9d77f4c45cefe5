"""Sharing out layers and threads among stages."""

import bisect
from itertools import accumulate, pairwise

from outrider.models.head_source import HeadSource
from outrider.models.source import ModelSource
from outrider.options import EngineOptions

# Passes of a draft model for each of the target's, as an adaptive drafter typically runs them.
TYPICAL_DRAFTS = 3


def partition_layers(
    source: ModelSource, draft: ModelSource | HeadSource | None, options: EngineOptions
) -> list[range]:
    total, stages = len(source.declare().all_layers), options.num_stages
    counts = options.pipeline_layer_partition
    if stages > total:
        raise ValueError(
            f"pipeline_parallel_size is {stages}, but the model has only {total} layers"
        )
    if counts is None:
        counts = balance(_layer_costs(source, draft), stages)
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
    costs[-1] += model.head.num_bytes(precision)
    if isinstance(draft, ModelSource):
        costs[0] += TYPICAL_DRAFTS * draft.weight_bytes()
    elif draft:
        costs[-1] += TYPICAL_DRAFTS * draft.precision.bytes_read(draft.declare(source).weights_read)
    return costs


def balance(costs: list[int], stages: int) -> list[int]:
    """The sizes of consecutive, non-empty groups whose costliest is as cheap as can be."""

    def fill(limit: int) -> list[int]:
        counts, load = [0], 0
        for index, cost in enumerate(costs):
            each_needs_one = len(costs) - index <= stages - len(counts)
            if counts[-1] and (load + cost > limit or each_needs_one):
                counts.append(0)
                load = 0
            counts[-1] += 1
            load += cost
        return counts

    limits = range(max(costs), sum(costs) + 1)
    return fill(limits[bisect.bisect_left(limits, True, key=lambda x: len(fill(x)) <= stages)])


def share_threads(threads: int, stages: int) -> list[int]:
    return [max(1, (threads + stages - 1 - stage) // stages) for stage in range(stages)]
