"""Two ranks against one, with a thread each, in int8. It needs two idle cores.

Machines drift, so the two sides of a ratio run in alternation.
"""

import argparse
from collections.abc import Callable
from contextlib import closing
from random import Random
from statistics import median

from outrider import SamplingParams
from outrider.benchmark.measure import random_prompt, time_requests
from outrider.config.options import EngineOptions
from outrider.engine.engine import Engine

ONE_LAYER = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 1}}
random = Random(0)


def prefill_rate(engine: Engine, tokens: int) -> float:
    prompt, params = random_prompt(engine, tokens, random), SamplingParams(max_tokens=1)
    return tokens / time_requests(engine, [prompt], params).first_token_seconds


def decode_rate(engine: Engine, tokens: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return time_requests(engine, [random_prompt(engine, 8, random)], params).decode_rate


def compare(
    options: EngineOptions,
    split: str,
    rate: Callable[[Engine, int], float],
    tokens: int,
    rounds: int,
) -> str:
    with (
        closing(Engine(options)) as one,
        closing(Engine(options.replace(num_threads=2, **{split: 2}))) as two,
    ):
        for engine in (one, two):
            rate(engine, min(tokens, 64))  # warms up
        pairs = [(rate(two, tokens), rate(one, tokens)) for _ in range(rounds)]
    ours, alone = map(median, zip(*pairs))
    ratios = [a / b for a, b in pairs]
    return (
        f"{split}=2, {tokens:,} tokens: {ours:.1f} / {alone:.1f} tok/s = "
        f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of the prefill; a minute each")
    parser.add_argument("--quick", action="store_true", help="one layer, to check that it runs")
    given = parser.parse_args()
    small, large = (
        EngineOptions(
            model=f"HuggingFaceTB/SmolLM2-{size}-Instruct",
            quantization="int8",
            device="cpu",
            num_threads=1,
            **(ONE_LAYER if given.quick else {}),
        )
        for size in ("360M", "1.7B")
    )
    line = compare(small, "prefill_context_parallel_size", prefill_rate, 4096, given.rounds)
    print(f"prefill, 360M, {line}, target 1.6x", flush=True)
    line = compare(large, "tensor_parallel_size", decode_rate, 24, 5)
    print(f"decode, 1.7B, {line}, target 1.25x")


if __name__ == "__main__":
    main()
