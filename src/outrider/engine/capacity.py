"""Fitting the cache, and with it the context, into the memory that the weights leave."""

import logging

from outrider.batch import Capacity, max_outputs
from outrider.layers.rope import Rope
from outrider.options import EngineOptions
from outrider.pipeline.messages import Loaded

logger = logging.getLogger("outrider")

MAX_SLOTS = 2**30  # kernels count them in 32 bits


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
    """`stages` pairs each stage's device with its report. Stages on one device share it."""
    size, slots = options.block_size, MAX_SLOTS
    for device in {device for device, _ in stages}:
        reports = [report for where, report in stages if where == device]
        budget = options.kv_cache_memory_bytes or min(each.cache_budget for each in reports)
        per_token = sum(each.cache_bytes_per_token for each in reports)
        if budget // per_token < slots:
            slots, bytes_per_token = budget // per_token, per_token
    blocks = slots // size
    if blocks * size < context:
        if options.max_model_len or blocks * size < 2:
            needed = -(-(options.max_model_len or 2) // size) * size * bytes_per_token
            raise ValueError(
                f"the cache holds only {blocks * size} tokens; lower max_model_len, "
                f"or raise kv_cache_memory_bytes to {needed}"
            )
        logger.warning(
            "max_model_len is %d, not the model's %d, because the cache holds no more; "
            "kv_cache_memory_bytes sets its size",
            blocks * size,
            context,
        )
        context = blocks * size
    seats = min(options.max_num_seqs, blocks)
    tokens = min(options.max_num_batched_tokens, seats * context)
    return Capacity(tokens, seats, max_outputs(tokens, seats, options), blocks, size, context)
