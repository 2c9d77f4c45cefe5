"""The measurements. Each figure is the median of its repeats."""

import secrets
import time
from dataclasses import dataclass
from random import Random
from statistics import median
from typing import Any

from outrider.core.spans import NewRequest, Span, Step
from outrider.engine.engine import Engine
from outrider.engine.summary import weight_format
from outrider.layers.weights import bytes_read
from outrider.sampling_params import SamplingParams

ROWS = (1, 2, 3, 4, 6, 8, 16)


@dataclass
class Timing:
    first_token_seconds: float  # until every request has one
    decode_tokens: int  # the tokens after that
    decode_seconds: float

    @property
    def decode_rate(self) -> float:
        return self.decode_tokens / self.decode_seconds if self.decode_tokens else 0.0


def time_requests(
    engine: Engine, prompts: list[list[int]], params: SamplingParams, salt: str | None = None
) -> Timing:
    """With a new `salt`, it finds no prefix cached and no reply to repeat."""
    requests = [
        request
        for prompt in prompts
        for request in engine.make_requests(prompt, params, cache_salt=salt)
    ]
    started, all_begun, early_tokens = time.perf_counter(), 0.0, 0
    for _ in engine.run(requests):
        if not all_begun and all(request.num_generated for request in requests):
            all_begun = time.perf_counter()
            early_tokens = sum(request.num_generated for request in requests)
    tokens = sum(request.num_generated for request in requests) - early_tokens
    return Timing(all_begun - started, tokens, time.perf_counter() - all_begun)


def step_seconds(engine: Engine, repeats: int) -> dict[int, float]:
    """The time to verify each number of rows, through all stages. It writes to the first cache
    blocks behind the scheduler's back, so the engine must not have served a request yet."""
    capacity, random = engine.capacity, Random(0)
    sizes = [rows for rows in ROWS if rows <= min(capacity.outputs, capacity.context - 1)]
    times: dict[int, list[float]] = {rows: [] for rows in sizes}
    for _ in range(repeats + 1):
        for rows in sizes:  # in turn, so that a slow moment does not fall on one size
            blocks = list(range(-(-rows // capacity.block_size)))
            tokens = random_prompt(engine, rows, random)  # like ones would wake the same experts
            new_request = NewRequest(SamplingParams(temperature=0), 0, tokens[:1], 1, [])
            span = Span(0, 0, tokens, rows, 0, blocks, new_request)
            span.new_window_blocks = [block % (capacity.window_blocks or 1) for block in blocks]
            started = time.perf_counter()
            engine.executor.submit(Step(-1, [span]))
            engine.executor.result()
            times[rows].append(time.perf_counter() - started)
    return {rows: median(seconds[1:]) for rows, seconds in times.items()}


def random_prompt(engine: Engine, length: int, random: Random) -> list[int]:
    """Prefill costs the same whatever the tokens, and these never hit the prefix cache."""
    return random.choices(range(engine.source.config["vocab_size"]), k=length)


def bytes_per_step(engine: Engine) -> int:
    """The weights that a step reads. The embedding counts only if it is the output head too."""
    model = engine.source.declare()
    weights = [each for scope in model.scopes for each in scope.weights]
    return bytes_read([*weights, model.lm_head.whole], engine.source.precision)


@dataclass
class Workload:
    prompts: list[list[int]]
    params: SamplingParams
    prefill_tokens: int
    concurrency: int
    repeats: int


def measure(engine: Engine, work: Workload) -> dict[str, Any]:
    steps = step_seconds(engine, 3 * work.repeats)
    random, one_token = Random(0), SamplingParams(temperature=0, max_tokens=1)
    length = min(work.prefill_tokens, engine.capacity.context - 1)
    prompts = (random_prompt(engine, length, random) for _ in range(work.repeats))
    prefills = [time_requests(engine, [prompt], one_token) for prompt in prompts]
    first_token = median(timing.first_token_seconds for timing in prefills)
    stats, ceiling = engine.scheduler.stats, engine.executor.first.ops.read_bandwidth()
    read = (
        bytes_per_step(engine) / engine.options.tensor_parallel_size
    )  # per rank, as the ceiling is
    decode = _phase(engine, [[prompt] for prompt in work.prompts], work)
    by_position = zip(stats.accepted_tokens_by_position, stats.draft_tokens_by_position)
    acceptance = [accepted / drafted for accepted, drafted in by_position if drafted]
    rounds = stats.draft_rounds
    tokens_per_round = 1 + stats.accepted_tokens / rounds if rounds else None
    return {
        "model": engine.options.model,
        "options": _chosen_options(engine),
        "devices": [spec.device for spec in engine.ranks if spec.rank == 0],
        "threads": [spec.threads for spec in engine.ranks if spec.rank == 0],
        "ranks_per_stage": engine.options.ranks_per_stage,
        "layers": list(engine.plan.layer_counts),
        "prefill": {
            "prompt_tokens": length,
            "tokens_per_second": length / first_token,
            "first_token_seconds": first_token,
        },
        "decode": decode,
        "concurrent": _crowd(engine, work),
        "bandwidth": {
            "achieved_gb_per_second": read / steps[1] / 1e9,
            "ceiling_gb_per_second": ceiling / 1e9,
        },
        "step_seconds_by_rows": steps,
        "acceptance_by_position": acceptance,
        "tokens_per_verification": tokens_per_round,
    }


def decoding(engine: Engine, work: Workload) -> dict[str, Any]:
    """Only the figures that a drafter changes."""
    decode = _phase(engine, [[prompt] for prompt in work.prompts], work)
    return {"decode": decode, "concurrent": _crowd(engine, work)}


def _chosen_options(engine: Engine) -> dict[str, Any]:
    options = engine.options
    chosen = {"weights": weight_format(engine.plan)}
    chosen |= {"drafter": method} if (method := engine.plan.method) else {}
    return chosen | ({} if options.kv_cache_dtype == "auto" else {"cache": options.kv_cache_dtype})


def _crowd(engine: Engine, work: Workload) -> dict[str, Any]:
    # A different first token keeps them from sharing their cache, as real requests would not.
    crowd = [[n, *work.prompts[n % len(work.prompts)]] for n in range(work.concurrency)]
    return {"requests": work.concurrency} | _phase(engine, [crowd], work)


def _phase(engine: Engine, batches: list[list[list[int]]], work: Workload) -> dict[str, Any]:
    """Runs the batches one after another, and takes the rate over them all."""
    busy = engine.scheduler.stats.stage_busy_seconds
    busy_before, started = list(busy), time.perf_counter()
    rounds = [
        [time_requests(engine, batch, work.params, secrets.token_hex()) for batch in batches]
        for _ in range(work.repeats)
    ]
    elapsed = time.perf_counter() - started
    return {
        "tokens_per_second": median(overall_rate(timings) for timings in rounds),
        "first_token_seconds": median(timing.first_token_seconds for timing in rounds[0]),
        "stage_busy_share": [(now - before) / elapsed for now, before in zip(busy, busy_before)],
    }


def overall_rate(timings: list[Timing]) -> float:
    tokens = sum(each.decode_tokens for each in timings)
    return tokens / sum(each.decode_seconds for each in timings)
