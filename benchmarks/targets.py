"""Outrider against llama.cpp, and against itself: `make bench`, or `make bench ARGS="plain"`.

Machines drift, so the two sides of every ratio run in alternation. Each line gives both medians,
the median ratio, and the lowest and highest ratio.
"""

import argparse
import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import llama_cpp
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import footprint
from contestants import FILES, GGUF_TYPES, LlamaCpp, Outrider, model_name
from outrider.benchmark.measure import step_seconds

SAMPLED = {"temperature": 0.7, "top_p": 0.9}
DRAFT_MODEL = {"method": "draft_model", "model": model_name("135M")}
random = Random(0)
results: dict[str, dict[str, float]] = {}


def alternate(inputs: Iterable[Any], *sides: Callable[[Any], float]) -> list[tuple[float, ...]]:
    """Each side's figures, one for each input."""
    return list(zip(*([side(each) for side in sides] for each in inputs)))


def report(
    name: str, ours: tuple[float, ...], theirs: tuple[float, ...], target: float | None
) -> None:
    ratios = [a / b for a, b in zip(ours, theirs)]
    results[name] = {"ours": median(ours), "theirs": median(theirs), "ratio": median(ratios)}
    print(
        f"{name:58} {median(ours):6.1f} / {median(theirs):5.1f} tok/s = {median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f})" + (f", target {target}x" if target else ""),
        flush=True,
    )


def random_prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(100, 40_000), k=length) for _ in range(count)]


def workload(outrider: Outrider, kind: str) -> list[list[int]]:
    """The prompts are model-written."""
    rows = map(json.loads, Path(__file__).with_name("workloads.jsonl").read_text().splitlines())
    template = partial(outrider.llm.get_tokenizer().apply_chat_template, add_generation_prompt=True)
    return [template(row["messages"])["input_ids"] for row in rows if row["workload"] == kind]


def decoder(contestant: Outrider | LlamaCpp, tokens: int, **params: Any) -> Callable[[Any], float]:
    return lambda prompt: contestant.decode_rate([prompt], tokens, **params)


def plain() -> None:
    prefill_targets = {"360M": {"int8": 2.2, "int4": 1.5}, "1.7B": {"int8": 2.8, "int4": 2.0}}
    for size, tokens in (("360M", 64), ("1.7B", 24)):
        for quantization in GGUF_TYPES:
            ours, theirs = Outrider(size, quantization), LlamaCpp(size, quantization)
            rates = alternate(
                random_prompts(1, 8) * 7, decoder(ours, tokens), decoder(theirs, tokens)
            )
            report(f"decode, {size} {quantization}", *rates, 1.3)
            rates = alternate(random_prompts(3, 512), ours.prefill_rate, theirs.prefill_rate)
            report(f"prefill, {size} {quantization}", *rates, prefill_targets[size][quantization])


def long_context() -> None:
    ours, theirs = Outrider("360M"), LlamaCpp("360M", n_ctx=4352)
    rates = alternate(random_prompts(1, 4096) * 5, decoder(ours, 32), decoder(theirs, 32))
    report("decode at 4,096 tokens, 360M int8", *rates, 1.3)


def rows() -> None:
    seconds = step_seconds(Outrider("1.7B").llm._engine, repeats=9)
    costs = ", ".join(f"{count} rows {each / seconds[1]:.2f}x" for count, each in seconds.items())
    print(f"step cost, 1.7B int8: {costs}; target for 4 rows 1.5x or less", flush=True)


def drafting() -> None:
    ours, theirs = Outrider("1.7B", speculative_config=DRAFT_MODEL), LlamaCpp("1.7B")
    for kind, target in (("chat", 2.0), ("edit", 3.5)):
        sides = [decoder(ours, 128, ignore_eos=False, **manner) for manner in ({}, SAMPLED)]
        sides.append(decoder(theirs, 32))
        if kind == "edit":
            sides.append(decoder(LlamaCpp("1.7B", lookup=True), 128, ignore_eos=False))
        greedy, sampled, baseline, *lookup = alternate(workload(ours, kind), *sides)
        report(f"{kind}, 1.7B int8 with the 135M drafter", greedy, baseline, target)
        report(f"{kind}, the same, sampled", sampled, baseline, None)
        for rates in lookup:
            report(f"{kind}, greedy, against llama.cpp's prompt lookup", greedy, rates, None)


def sampling_and_load() -> None:
    ours = Outrider("360M")
    chats = workload(ours, "chat")
    rates = alternate(chats * 3, decoder(ours, 48, **SAMPLED), decoder(ours, 48))
    report("sampled against greedy, 360M int8", *rates, 0.95)
    crowds = [random_prompts(16, 17) for _ in range(3)]
    rates = alternate(
        crowds, partial(ours.decode_rate, tokens=48), lambda crowd: decoder(ours, 48)(crowd[0])
    )
    report("16 requests against 1, 360M int8", *rates, 3.5)


def missing() -> None:
    """A drafter with random weights always misses, and a penalty on repeats foils n-grams."""
    useless = FILES / "random-135M"
    if not useless.exists():
        config = AutoConfig.from_pretrained(model_name("135M"), tie_word_embeddings=False)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(useless)
    alone = Outrider("360M")
    chats = workload(alone, "chat")
    crowd = [[100 + number, *chats[number % len(chats)]] for number in range(16)]
    for name, for_misses, for_load in (
        ("n-grams", {"method": "ngram"}, {"method": "ngram"}),
        ("a draft model", {"model": str(useless)}, DRAFT_MODEL),
    ):
        sides = (Outrider("360M", speculative_config=for_misses), alone)
        rates = alternate(chats * 3, *(decoder(side, 64, presence_penalty=2) for side in sides))
        report(f"{name} that keep missing, against no drafter", *rates, 0.97)
        sides = (Outrider("360M", speculative_config=for_load), alone)
        rates = alternate([crowd] * 7, *(partial(side.decode_rate, tokens=32) for side in sides))
        report(f"{name} at 16 requests, against no drafter", *rates, 0.97)


def draw_chart(path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {
        name: result
        for name, result in results.items()
        if name.startswith(("decode", "prefill")) or "135M drafter" in name
    }
    names = sorted(shown, key=lambda name: (not name.startswith("decode"), "drafter" in name))
    figure = Figure(figsize=(8.5, 0.34 * len(shown) + 0.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [shown[name]["ratio"] for name in names], color="#2f6f9f", height=0.65)
    labels = ["{ratio:.1f}x  ({ours:.0f} tok/s)".format(**shown[name]) for name in names]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="#222222", linestyle="--", linewidth=1)
    axes.set(
        xlabel="speed, where llama.cpp without a drafter is 1 (SmolLM2, two cores)", xmargin=0.25
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    speed = (plain, long_context, rows, drafting, sampling_and_load, missing)
    others = (footprint.scheduling, footprint.launch, footprint.perplexity)
    sections = {section.__name__: section for section in (*speed, *others)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; unset: all")
    parser.add_argument("--chart", type=Path, help="draw the ratios to llama.cpp, as SVG")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    print("llama.cpp:", llama_cpp.llama_print_system_info().decode(), flush=True)
    for name in arguments.sections or sections:
        sections[name]()
    if arguments.chart:
        draw_chart(arguments.chart)


if __name__ == "__main__":
    main()
