"""Time to the first token of a long prompt: with no store, while saving, and from a store.

python benchmarks/stores.py [--size 360M] [--tokens 2048] [--rounds 6] [--threads 2]
"""

import argparse
import random
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

from outrider import LLM, SamplingParams

FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1, logprobs=0)


@contextmanager
def redis_server(folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = shutil.which("valkey-server") or "redis-server"
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept" in line for line in process.stdout), "it did not start"
            yield f"valkey://127.0.0.1:{port}"
        finally:
            process.kill()


def start(options: argparse.Namespace, store: dict[str, Any] | None) -> LLM:
    llm = LLM(
        f"HuggingFaceTB/SmolLM2-{options.size}-Instruct",
        quantization="int8",
        device="cpu",
        num_threads=options.threads,
        kv_transfer_config=store,
    )
    first_token(llm, [1, 2, 3])
    return llm


def first_token(llm: LLM, prompt: list[int]) -> tuple[float, Any]:
    started = time.perf_counter()
    [result] = llm.generate({"prompt_token_ids": prompt}, FIRST_TOKEN)
    return time.perf_counter() - started, result


def compare(options: argparse.Namespace, stores: dict[str, dict[str, Any]]) -> None:
    draw = random.Random(0)
    prompts = [draw.choices(range(100, 40_000), k=options.tokens) for _ in range(options.rounds)]
    engines = {name: start(options, store) for name, store in ({"cold": None} | stores).items()}
    # In turns, so that a drift in the machine's speed falls on all alike.
    rounds = [{name: first_token(llm, each) for name, llm in engines.items()} for each in prompts]
    for llm in engines.values():
        llm.close()
    cold = [each["cold"] for each in rounds]
    print(f"cold: {spread([seconds for seconds, _ in cold])} s", flush=True)
    for name, store in stores.items():
        with start(options, store) as llm:
            hits = [first_token(llm, prompt) for prompt in prompts]
        assert not llm.stats().store_errors
        assert all(hit.num_cached_tokens >= options.tokens - 16 for _, hit in hits)
        assert [hit.outputs for _, hit in hits] == [result.outputs for _, result in cold]
        saving = [each[name][0] / each["cold"][0] for each in rounds]
        gains = [slow / fast for (slow, _), (fast, _) in zip(cold, hits)]
        print(f"{name}: saving takes {spread(saving)} times cold (target 1.10 at most)")
        print(f"{name}: a hit after a restart takes {spread([seconds for seconds, _ in hits])} s")
        print(f"{name}: which is {spread(gains)} times shorter (target 20)", flush=True)


def spread(values: list[float]) -> str:
    return f"{median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="360M")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, redis_server(folder) as url:
        places = {"disk": {"path": f"{folder}/kv"}, "valkey": {"url": url}}
        stores = {
            name: {"kv_connector": name, "kv_connector_extra_config": place}
            for name, place in places.items()
        }
        compare(options, stores)


if __name__ == "__main__":
    main()
