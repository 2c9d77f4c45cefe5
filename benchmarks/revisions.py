"""This checkout against another installation: `python benchmarks/revisions.py OTHER/bin/python`.

Both engines stay loaded, each in a process of its own, and run in alternation, since machines
drift. It uses only the public interface, so any release can be the other side.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

NGRAM = {"method": "ngram", "num_speculative_tokens": 7, "adaptive": False}
DRAFT = {"method": "draft_model", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# The model, its options, and what is timed
CASES: list[tuple[str, dict[str, Any], list[str]]] = [
    ("360M", {"quantization": "int8"}, ["decode", "prefill", "decode at 4096", "16 requests"]),
    ("360M", {"quantization": "int4"}, ["decode", "prefill"]),
    ("360M", {"quantization": "int8", "speculative_config": NGRAM}, ["edit"]),
    ("360M", {"quantization": "int8", "pipeline_parallel_size": 2}, ["decode", "prefill"]),
    ("1.7B", {"quantization": "int8"}, ["decode", "prefill"]),
    ("1.7B", {"quantization": "int8", "speculative_config": DRAFT}, ["chat"]),
]


def job(name: str, turn: int) -> tuple[list[Any], int]:
    """Its prompts, and how many tokens each is continued by."""
    random = Random(0 if name == "decode at 4096" else turn)  # a repeated prompt is a prefix hit
    if name in ("edit", "chat"):
        lines = Path(__file__).with_name("workloads.jsonl").read_text().splitlines()
        chats = [x["messages"] for x in map(json.loads, lines) if x["workload"] == name]
        return [chats[turn % len(chats) * (name == "chat")]], 96
    count, length, tokens = {
        "decode": (1, 4, 48),
        "prefill": (1, 256, 1),
        "decode at 4096": (1, 4097, 48),
        "16 requests": (16, 4, 16),
    }[name]
    prompts = (random.choices(range(100, 40_000), k=length) for _ in range(count))
    return [{"prompt_token_ids": each} for each in prompts], tokens


def serve(model: str, options: dict[str, Any]) -> None:
    """Answers each job on standard input with its tokens a second, and its logprobs."""
    from outrider import LLM, SamplingParams

    with LLM(model, max_model_len=4400, kv_cache_memory_bytes=1 << 30, **options) as llm:
        print(flush=True)
        for name, turn in map(json.loads, sys.stdin):
            prompts, tokens = job(name, turn)
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
            started = time.perf_counter()
            results = (llm.chat if name in ("edit", "chat") else llm.generate)(
                prompts, params, use_tqdm=False
            )
            seconds = time.perf_counter() - started
            done = len(results[0].prompt_token_ids) if name == "prefill" else tokens * len(prompts)
            logprobs = [each.outputs[0].cumulative_logprob for each in results]
            print(json.dumps([done / seconds, logprobs]), flush=True)


def ask(side: subprocess.Popen[str], name: str, turn: int) -> tuple[float, list[float]]:
    print(json.dumps([name, turn]), file=side.stdin, flush=True)
    return json.loads(side.stdout.readline())


def compare(other: str, size: str, options: dict[str, Any], names: list[str], turns: int) -> None:
    model, sides = f"HuggingFaceTB/SmolLM2-{size}-Instruct", []
    for python in (sys.executable, other):
        command = [python, __file__, "--serve", json.dumps([model, options])]
        sides.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        sides[-1].stdout.readline()
    for name in names:
        pairs = []
        for turn in range(turns + 1):  # the first warms up, and each side leads in turn
            order = 1 if turn % 2 else -1
            pairs.append([ask(side, name, turn) for side in sides[::order]][::order])
        ours, theirs = ([rate for rate, _ in side] for side in zip(*pairs[1:]))
        ratios = [a / b for a, b in zip(ours, theirs)]
        bits = "same bits" if all(a[1] == b[1] for a, b in pairs) else "OTHER BITS"
        label = (
            f"{size} {options['quantization']}, {options.get('pipeline_parallel_size', 1)} stages"
        )
        print(
            f"{label}, {name:15} {median(ours):6.1f} / {median(theirs):6.1f} tok/s = "
            f"{median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f}), {bits}",
            flush=True,
        )
    for side in sides:
        side.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", help="the other installation's Python")
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--only", help="the cases that time this, such as chat")
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(*args.serve)
    elif args.other is None:
        parser.error("give the other installation's Python")
    else:
        for case in CASES:
            if args.only in (None, *case[2]):
                compare(args.other, *case, args.turns)
