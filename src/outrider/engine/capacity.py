"""Fitting the cache, and with it the context, into the memory that the weights leave."""

import math
from typing import NamedTuple

from outrider.cache.kinds import Footprint
from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity, max_outputs
from outrider.executor.messages import Loaded, RankSpec

MAX_KV_SLOTS = 2**30  # kernels count them in 32 bits
MAX_SNAPSHOTS = 32
TURN_SNAPSHOTS = 4  # that one turn of a chat can use: two for its prompt, and two for its reply
SNAPSHOT_INTERVALS = (2048, 4096, 8192, 16384)


def plan_capacity(
    context: int, window: int, stages: list[tuple[str, Loaded]], options: EngineOptions
) -> Capacity:
    """`stages` pairs each rank's device with its report. Ranks on one device share it."""
    size, devices = options.tokens_per_block, _devices(stages)
    slots, snapshots = _count_slots(devices, options)
    held = slots + snapshots
    left = [Device(budget - held * needs.per_slot, needs) for budget, needs in devices]
    least = _window_tokens(window, size)
    tokens, window_tokens = _divide(left, context, least, slots, options)
    blocks = tokens // size
    if blocks * size < context:
        if options.max_model_len or blocks * size < 2:
            needed = max(least_cache_bytes(each.needs, window, options) for each in devices)
            culprit = "max_model_len" if blocks else f"the block size, which is {size} here"
            raise ValueError(
                f"the cache holds only {blocks * size} tokens; lower {culprit}, "
                f"or raise kv_cache_memory_bytes to {needed}"
            )
        context = blocks * size
    slots = min(slots, blocks)
    tokens = min(options.max_num_batched_tokens, slots * context)
    outputs, window_blocks = max_outputs(tokens, slots, options), window_tokens // size
    interval = _snapshot_interval(Footprint.total(each.needs for each in devices))
    sizes = (blocks, size, context, snapshots, window, window_blocks, interval)
    return Capacity(tokens, slots, outputs, *sizes)


def _count_slots(devices: list["Device"], options: EngineOptions) -> tuple[int, int]:
    """For running requests, and for snapshots. State may take half of a cache, or as much as
    max_model_len leaves. Snapshots get a fifth of its slots, and any that requests cannot use."""
    size, wanted = options.tokens_per_block, options.max_num_seqs
    tokens = -(-(options.max_model_len or 0) // size) * size
    rooms = [
        int(min(budget / 2, budget - tokens * (needs.per_token + needs.per_window_token)))
        // needs.per_slot
        for budget, needs in devices
        if needs.per_slot
    ]
    if not rooms:
        return wanted, 0
    room, snapshots = min(rooms), 0
    if options.enable_prefix_caching:
        least = max(1, min(TURN_SNAPSHOTS, room // 2))
        snapshots = min(max(least, room // 5, room - wanted), MAX_SNAPSHOTS)
    return min(wanted, max(1, room - snapshots)), snapshots


def _snapshot_interval(needs: Footprint) -> int:
    """The shortest at which snapshots take no more than the blocks between them."""
    fitting = (each for each in SNAPSHOT_INTERVALS if each * needs.per_token >= needs.per_slot)
    return next(fitting, SNAPSHOT_INTERVALS[-1])


def least_cache_bytes(needs: Footprint, window: int, options: EngineOptions) -> int:
    """For max_model_len if that is set, or else for one block."""
    size = options.tokens_per_block
    tokens = -(-(options.max_model_len or 2) // size) * size
    window_tokens = min(tokens, _window_tokens(window, size))
    blocks = math.ceil(tokens * needs.per_token + window_tokens * needs.per_window_token)
    return blocks + max(blocks, 2 * needs.per_slot) if needs.per_slot else blocks


def cache_owner(spec: RankSpec, options: EngineOptions) -> str:
    """A size that was given is each rank's own. Free memory has to be shared."""
    return f"{spec.node}/{spec.device}/{spec.rank if options.kv_cache_memory_bytes else 0}"


def _window_tokens(window: int, size: int) -> int:
    """A window that starts inside a block reaches into one more, and a span needs one to write."""
    return (-(-window // size) + 2) * size


class Device(NamedTuple):
    budget: int
    needs: Footprint

    def fitting(self, each: float, taken: float = 0) -> int:
        """How many tokens of `each` bytes fit beside `taken` bytes."""
        if taken > self.budget:
            return 0
        return min(MAX_KV_SLOTS, int((self.budget - taken) / each)) if each else MAX_KV_SLOTS


def _divide(
    devices: list[Device], context: int, least: int, slots: int, options: EngineOptions
) -> tuple[int, int]:
    """How many tokens the paged layers can hold, and how many the window layers. `least` is what
    one window takes."""
    even = min(each.fitting(each.needs.per_token + each.needs.per_window_token) for each in devices)
    if not any(each.needs.per_window_token for each in devices):
        return even, 0
    if even < least:  # no request will outgrow its window
        return even, even
    size = options.tokens_per_block
    paged = -(-context // size) * size

    def beside(tokens: int) -> int:
        return min(x.fitting(x.needs.per_window_token, tokens * x.needs.per_token) for x in devices)

    # A cached prefix needs both kinds, so windows give up only what running requests can use.
    running = slots * (least + options.max_num_batched_tokens)
    windows = min(even, max(running, beside(slots * paged), even // 2))
    # They shrink to make the context fit: to one window if it was asked for, or else by half.
    floor = max(least, 0 if options.max_model_len else windows // 2)
    windows = max(floor, min(windows, beside(paged))) // size * size
    tokens = min(x.fitting(x.needs.per_token, windows * x.needs.per_window_token) for x in devices)
    # If all layers slide, paged blocks take no cache but still cost bookkeeping. A whole context
    # for each window is all that could be used.
    return min(tokens, (windows // least + 1) * max(paged, least)), windows


def _devices(stages: list[tuple[str, Loaded]]) -> list[Device]:
    by_name = [[report for where, report in stages if where == name] for name in dict(stages)]
    return [
        Device(
            min(x.cache_budget for x in own) - sum(x.overstated_by for x in own),
            Footprint.total(x.footprint for x in own),
        )
        for own in by_name
    ]
