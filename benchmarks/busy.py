"""The engine on a machine that other programs keep busy.

    python benchmarks/busy.py [STARTS]

It times decoding with one thread and with all, idle and beside two busy loops for each core, and
then starts four stages so many times beside those.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from outrider import LLM, SamplingParams

MODEL, CORES = "HuggingFaceTB/SmolLM2-135M-Instruct", len(os.sched_getaffinity(0))


@contextmanager
def busy(loops: int) -> Iterator[None]:
    processes = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(loops)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def rate(llm: LLM, prompt: int, tokens: int) -> float:
    started = time.perf_counter()
    llm.generate(
        {"prompt_token_ids": [9] * prompt}, SamplingParams(max_tokens=tokens, ignore_eos=True)
    )
    return max(prompt, tokens) / (time.perf_counter() - started)


def main(starts: int) -> None:
    options = {"quantization": "int8", "enable_prefix_caching": False}
    with (
        LLM(MODEL, num_threads=1, **options) as one,
        LLM(MODEL, num_threads=CORES, **options) as all_,
    ):
        for loops in (0, 2 * CORES):
            for work, sizes in {"decode": (1, 96), "prefill": (256, 1)}.items():
                with busy(loops):
                    runs = [(rate(one, *sizes), rate(all_, *sizes)) for _ in range(5)]
                alone, team = map(statistics.median, zip(*runs))
                print(
                    f"{loops} loops, {work}: {alone:.0f} and {team:.0f} tok/s, {team / alone:.2f}x"
                )
    with busy(2 * CORES):
        for number in range(1, starts + 1):
            with LLM(MODEL, pipeline_parallel_size=4) as llm:
                print(f"start {number}: {rate(llm, 1, 4):.0f} tok/s", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
