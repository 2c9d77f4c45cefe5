"""The int8 cache against the 16-bit one: perplexity, and decoding far into a context."""

import argparse
from functools import partial

from contestants import Outrider
from footprint import PASSAGES, perplexity_of, sample_passages
from targets import alternate, random_prompts, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="360M", help="of SmolLM2")
    parser.add_argument("--passages", type=int, default=PASSAGES)
    parser.add_argument("--context", type=int, default=4096)
    arguments = parser.parse_args()
    sides = [
        Outrider(arguments.size, kv_cache_dtype=dtype, kv_cache_memory_bytes=2 << 30)
        for dtype in ("int8", "float16")
    ]
    passages = sample_passages(sides[0])[: arguments.passages]
    small, large = (perplexity_of(side, passages) for side in sides)
    print(f"perplexity {small:.3f} against {large:.3f}: {small / large - 1:+.2%}, target 1%")
    rates = (partial(side.decode_rate, tokens=48) for side in sides)
    prompts = [random_prompts(1, arguments.context)] * 5
    report(f"decode at {arguments.context:,} tokens", *alternate(prompts, *rates), 1.0)


if __name__ == "__main__":
    main()
