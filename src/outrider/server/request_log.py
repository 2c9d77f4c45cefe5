"""A line for each completion that ends."""

import logging

from outrider.engine.step_loop import Delivery

logger = logging.getLogger("outrider")


def log_ending(delivery: Delivery, now: float) -> None:
    request = delivery.request
    if not request.finish_reason:
        return
    line = f"{request.prompt_length} prompt tokens, {request.num_cached_tokens or 0} cached"
    line += f"; {request.num_generated} new"
    if request.num_generated:
        first = delivery.first_token_at or now
        line += f", the first in {first - delivery.arrived_at:.2f} s"
        line += f", {(request.num_generated - 1) / (now - first):.1f} tok/s" if now > first else ""
    if request.num_drafted:
        line += f"; accepted {len(request.drafted)} of {request.num_drafted} drafts"
    logger.info("%s (%s)", line, request.finish_reason)
