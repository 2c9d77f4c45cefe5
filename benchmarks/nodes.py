"""Two nodes in network namespaces, with one thread each: `python benchmarks/nodes.py [PART...]`.

The two sides of every ratio run in alternation.
"""

import argparse
import contextlib
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from checkpoints import download
from network import ADDRESSES, Network
from outrider import LLM, SamplingParams
from outrider.benchmark.measure import (
    Timing,
    overall_rate,
    random_prompt,
    time_requests,
)

TARGET, SMALL, DRAFT = (f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("1.7B", "360M", "135M"))
COMMON = {"quantization": "int8", "device": "cpu", "num_threads": 1, "max_model_len": 4096}
GREEDY = SamplingParams(temperature=0, max_tokens=128)


def start_second_node(network: Network, model: str, **options: Any) -> subprocess.Popen[bytes]:
    flags = []
    for name, value in options.items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        flags += [f"--{name.replace('_', '-')}", text]
    with network.on(1):
        command = [sys.executable, "-m", "outrider", "serve", model, "--node-rank", "1", *flags]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def cluster_options() -> dict[str, Any]:
    os.environ.setdefault("OUTRIDER_CLUSTER_SECRET", secrets.token_hex())
    return COMMON | {"nnodes": 2, "master_addr": ADDRESSES[0]}


@contextlib.contextmanager
def two_nodes(model: str, delay: float = 0, **options: Any) -> Iterator[LLM]:
    for name in (model, DRAFT):  # a namespace reaches only the other node
        download(name)
    options = cluster_options() | options
    with (
        contextlib.closing(Network(delay)) as network,
        start_second_node(network, model, **options),
        network.on(0),
        LLM(model, **options) as llm,
    ):
        yield llm


def workload(llm: LLM, kind: str) -> list[list[int]]:
    rows = map(json.loads, Path(__file__).with_name("workloads.jsonl").read_text().splitlines())
    encode = llm._engine.dialect().encode
    return [encode(row["messages"]).token_ids for row in rows if row["workload"] == kind]


def compare(name: str, pairs: list[tuple[Timing, Timing]], target: float) -> list[float]:
    rates = [overall_rate(side) for side in zip(*pairs)]
    ratios = [ours.decode_rate / theirs.decode_rate for ours, theirs in pairs]
    print(
        f"{name:44} {rates[0]:6.1f} / {rates[1]:5.1f} tok/s = {rates[0] / rates[1]:.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f}), target {target}x",
        flush=True,
    )
    return rates


def race(ours: LLM, theirs: LLM, kind: str) -> list[tuple[Timing, Timing]]:
    return [
        tuple(time_requests(llm._engine, [prompt], GREEDY) for llm in (ours, theirs))
        for prompt in workload(ours, kind)
    ]


def run_ahead() -> None:
    with (
        two_nodes(TARGET, speculative_config={"model": DRAFT}) as on,
        two_nodes(TARGET, speculative_config={"model": DRAFT, "run_ahead": False}) as off,
    ):
        for kind, target in (("chat", 0.97), ("edit", 1.4)):
            compare(f"run-ahead on against off, {kind}", race(on, off, kind), target)
        print("layers:", *(llm._engine.plan.layer_counts for llm in (on, off)))


def latency() -> None:
    with (
        two_nodes(TARGET, 0.01, speculative_config={"model": DRAFT}) as drafted,
        two_nodes(TARGET, 0.01) as plain,
    ):
        for kind, target in (("chat", 1.8), ("edit", 3.0)):
            compare(
                f"10 ms each way, drafter against none, {kind}", race(drafted, plain, kind), target
            )


def one_and_two(model: str, count: int, length: int, tokens: int, rounds: int) -> list[Any]:
    random, params = Random(0), GREEDY.replace(max_tokens=tokens, ignore_eos=True)
    with two_nodes(model) as two, LLM(model, **COMMON) as one:
        print("layers:", two._engine.plan.layer_counts)
        return [
            tuple(time_requests(llm._engine, prompts, params) for llm in (two, one))
            for _ in range(rounds)
            for prompts in [[random_prompt(one._engine, length, random) for _ in range(count)]]
        ]


def crowd() -> None:
    compare("16 requests, 2 stages against 1, 360M", one_and_two(SMALL, 16, 8, 32, 5), 1.7)
    compare("16 requests, 2 stages against 1, 1.7B", one_and_two(TARGET, 16, 4, 16, 5), 1.7)


def prefill() -> None:
    pairs = one_and_two(SMALL, 1, 2048, 1, 5)
    as_rates = [tuple(Timing(0, 2048, each.first_token_seconds) for each in pair) for pair in pairs]
    compare("2,048-token prefill, 2 stages against 1", as_rates, 1.7)


PARTS = {part.__name__: part for part in (run_ahead, latency, crowd, prefill)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    for name in parser.parse_args().parts or PARTS:
        PARTS[name]()
