"""What each kind of drafting gains: `python benchmarks/drafting.py [SECTION ...]`.

The sides of a ratio run in alternation, in int8 on two threads, on the prompts of workloads.jsonl.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from outrider import LLM, SamplingParams
from outrider.benchmark.measure import step_seconds

LARGE, SMALL = (f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("1.7B", "135M"))
AUTO = {"method": "auto"}
ROWS = [*map(json.loads, Path(__file__).with_name("workloads.jsonl").read_text().splitlines())]
CHATS = [row["messages"] for row in ROWS if row["workload"] == "chat"]
EDITS = [row["messages"] for row in ROWS if row["workload"] == "edit"]


def engine(config: dict[str, Any] | None = None, model: str = LARGE) -> LLM:
    sizes = {"max_model_len": 4096, "kv_cache_memory_bytes": 1 << 30, "num_threads": 2}
    return LLM(model, quantization="int8", device="cpu", speculative_config=config, **sizes)


def decode(llm: LLM, chats: list[Any], tokens: int = 96, **params: Any) -> tuple[float, str]:
    """Tokens a second after the first, and the first chat's reply."""
    counts, seconds = [], []
    for most in (1, 1, tokens):  # the first run caches the prompts
        started = time.perf_counter()
        settings = SamplingParams(**{"temperature": 0, "max_tokens": most} | params)
        results = llm.chat(chats, settings, use_tqdm=False)
        seconds.append(time.perf_counter() - started)
        counts.append(sum(len(each.outputs[0].token_ids) for each in results))
    return (counts[2] - counts[1]) / (seconds[2] - seconds[1]), results[0].outputs[0].text


def report(name: str, pairs: Iterable[tuple[tuple[float, str], tuple[float, str]]]) -> None:
    pairs = list(pairs)
    assert all(ours[1] == theirs[1] for ours, theirs in pairs), "the texts differ"
    ours, theirs = (median(rate for rate, _ in side) for side in zip(*pairs))
    ratios = sorted(a[0] / b[0] for a, b in pairs)
    spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"| {name} | {ours:.1f} | {theirs:.1f} | {spread} |", flush=True)


def chat() -> None:
    configs = {bits: {"model": SMALL, "quantization": bits} for bits in ("int8", "int4")}
    sides = [*map(engine, configs.values()), engine()]
    runs = [[decode(side, [each]) for side in sides] for each in CHATS]
    for index, bits in enumerate(configs):
        report(f"chat, the 135M drafter in {bits}", ((run[index], run[-1]) for run in runs))


def repeats() -> None:
    plain, ngram, auto = engine(), engine({"method": "ngram"}), engine(AUTO)
    runs = []
    for each in CHATS:
        alone, new = decode(plain, [each]), decode(auto, [each])
        runs.append((new, decode(auto, [each]), decode(ngram, [each], prediction=alone[1]), alone))
    for index, name in enumerate(("auto on a new chat", "a repeated reply", "a right prediction")):
        report(name, ((run[index], run[-1]) for run in runs))


def misses() -> None:
    sides = engine(AUTO), engine()
    seeds = itertools.count()

    def both(chats: list[Any], tokens: int) -> tuple[Any, ...]:
        wild = {"temperature": 2, "presence_penalty": 2, "seed": next(seeds), "ignore_eos": True}
        order = 1 if wild["seed"] % 2 else -1
        return tuple(decode(side, chats, tokens, **wild) for side in sides[::order])[::order]

    report("auto on text that never repeats", (both([each], 32) for each in CHATS * 2))
    report("auto at 16 requests", (both((CHATS * 16)[:16], 16) for _ in range(6)))


def agent() -> None:
    """Code is edited, tested and summed up. Then each task comes again, in other words."""
    sides = engine(AUTO), engine({"method": "ngram"})
    follow_ups = ("Now write a test for it.", "Summarise your change in two sentences.", "")
    for name, opening in {
        "new tasks": "",
        "tasks that recur": "The last attempt was lost. ",
    }.items():
        tokens, seconds = 0, [0.0, 0.0]
        for task in EDITS[:2]:
            messages = [{"role": "user", "content": opening + task[-1]["content"]}]
            for question in follow_ups:
                runs = [decode(side, [messages]) for side in sides]
                tokens += (count := len(sides[0].get_tokenizer().encode(text := runs[0][1])))
                seconds = [spent + count / rate for spent, (rate, _) in zip(seconds, runs)]
                messages.append({"role": "assistant", "content": text})
                messages.append({"role": "user", "content": question})
        ours, theirs = ((tokens / spent, "") for spent in seconds)
        report(f"an agent's {name}, auto against ngram", [(ours, theirs)])


def head(model: str, folder: str) -> None:
    fixed = engine({"model": folder, "adaptive": False, "num_speculative_tokens": 3}, model)
    sides = fixed, engine({"model": folder}, model), engine(None, model)
    seconds = step_seconds(sides[-1]._engine, repeats=9)
    runs = [[decode(side, [each], 128) for side in sides] for each in CHATS * 2]
    for index, name in enumerate(("3 drafts", "adaptive")):
        report(f"a trained head, {name}", ((run[index], run[-1]) for run in runs))
    stats = fixed.stats()
    print(f"tokens per verification: {1 + stats.accepted_tokens / stats.draft_rounds:.2f}")
    print("cost by rows:", {rows: round(each / seconds[1], 2) for rows, each in seconds.items()})


if __name__ == "__main__":
    sections = {each.__name__: each for each in (chat, repeats, misses, agent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; unset: all")
    parser.add_argument("--head", nargs=2, metavar=("MODEL", "FOLDER"), help="time a trained head")
    arguments = parser.parse_args()
    if arguments.head:
        head(*arguments.head)
    for name in arguments.sections or ([] if arguments.head else sections):
        sections[name]()
