"""Fitting the cache, and with it the context, into the memory that the weights leave."""

import logging
import math
from typing import NamedTuple

from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity, max_outputs
from outrider.executor.messages import Loaded
from outrider.layers.rope import Rope

logger = logging.getLogger("outrider")

MAX_KV_SLOTS = 2**30  # kernels count them in 32 bits
MAX_SNAPSHOTS = 32


def wanted_context(rope: Rope, options: EngineOptions) -> int:
    if (options.max_model_len or 0) > rope.max_context:
        raise ValueError(
            f"max_model_len is {options.max_model_len}, but the model has only "
            f"{rope.max_context} positions; lower it, or stretch RoPE with hf_overrides"
        )
    return options.max_model_len or rope.default_context


def plan_capacity(
    context: int, stages: list[tuple[str, Loaded]], options: EngineOptions
) -> Capacity:
    """`stages` pairs each rank's device with its report. Ranks on one device share it."""
    size, devices = options.tokens_per_block, _devices(stages)
    # Rings may take half of a cache. Of those, a fifth hold snapshots.
    rings = min(
        (device.budget // 2 // device.per_slot for device in devices if device.per_slot),
        default=None,
    )
    slots, snapshots = options.max_num_seqs, 0
    if rings is not None:
        if options.enable_prefix_caching:
            snapshots = min(max(1, rings // 5), MAX_SNAPSHOTS)
        slots = min(slots, max(1, rings - snapshots))
    blocks = min(MAX_KV_SLOTS, *(device.kv_slots(slots + snapshots) for device in devices)) // size
    if blocks * size < context:
        if options.max_model_len or blocks * size < 2:
            kv_slots = -(-(options.max_model_len or 2) // size) * size
            needed = max(device.bytes_for(kv_slots) for device in devices)
            culprit = "max_model_len" if blocks else f"the block size, which is {size} here"
            raise ValueError(
                f"the cache holds only {blocks * size} tokens; lower {culprit}, "
                f"or raise kv_cache_memory_bytes to {needed}"
            )
        logger.warning(
            "max_model_len is %d, not the model's %d, because the cache holds no more; "
            "kv_cache_memory_bytes sets its size",
            blocks * size,
            context,
        )
        context = blocks * size
    slots = min(slots, blocks)
    tokens = min(options.max_num_batched_tokens, slots * context)
    return Capacity(
        tokens, slots, max_outputs(tokens, slots, options), blocks, size, context, snapshots
    )


class Device(NamedTuple):
    budget: int
    per_token: float
    per_slot: int

    def kv_slots(self, rings: int) -> int:
        left = self.budget - rings * self.per_slot
        if left < 0:
            return 0
        return int(left / self.per_token) if self.per_token else MAX_KV_SLOTS

    def bytes_for(self, kv_slots: int) -> int:
        pages = math.ceil(kv_slots * self.per_token)
        return pages + max(pages, 2 * self.per_slot) if self.per_slot else pages


def _devices(stages: list[tuple[str, Loaded]]) -> list[Device]:
    devices = []
    for name in {name for name, _ in stages}:
        reports = [report for where, report in stages if where == name]
        budget = min(each.cache_budget for each in reports)
        per_token = sum(each.cache_bytes_per_token for each in reports)
        devices.append(
            Device(budget, per_token, sum(each.cache_bytes_per_slot for each in reports))
        )
    return devices
