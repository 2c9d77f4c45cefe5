"""What each quantisation costs in perplexity, and what calibrating costs in time and memory.

The model calibrates on text of its own, so it has seen none of the texts that are scored.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

import contestants
import texts
from contestants import FILES, LlamaCpp, Outrider, gguf_file, model_name

FORMATS = ("int8", "Q8_0", "int4", "Q4_0", "calibrated")
# These do not change with Outrider's quantisers, and are slow to score.
REFERENCES = ("float32", "Q8_0", "Q4_0")

Passages = dict[str, list[list[int]]]  # by kind of text
Losses = dict[str, float]  # the mean negative log-probability of each kind


def calibrated(size: str) -> Path:
    """Packs the model, unless an earlier run has."""
    folder = FILES / f"{size}-calibrated"
    if (folder / "packed.json").exists():
        return folder
    command = [sys.executable, "-m", "outrider", "pack", model_name(size), "--output", str(folder)]
    command += ["--quantization", "int4", "--calibrate", "--num-threads", str(contestants.THREADS)]
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit("outrider pack failed")
    print(
        f"Calibrated in {time.perf_counter() - started:.0f} s, with "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of processor time and a peak of "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    )
    return folder


def open_format(size: str, format: str) -> Outrider | LlamaCpp:
    small = {"max_model_len": 512, "kv_cache_memory_bytes": 256 << 20}
    match format:
        case "float32":
            return Outrider(size, None, dtype="float32", **small)
        case "int8" | "int4":
            return Outrider(size, format, **small)
        case "calibrated":
            return Outrider(calibrated(size), None, **small)
    return LlamaCpp(size, format, logits_all=True)


def score(size: str, format: str, passages: Passages) -> tuple[Losses, int]:
    """Also returns the bytes of the weights, or of llama.cpp's file."""
    model = open_format(size, format)
    losses = {
        kind: -fmean(value for ids in each for value in model.logprobs(ids))
        for kind, each in passages.items()
    }
    if isinstance(model, LlamaCpp):
        return losses, gguf_file(size, format).stat().st_size
    with model.llm as llm:
        return losses, llm._engine.executor.first.runner.weight_bytes


def remembered(size: str, format: str, passages: Passages) -> tuple[Losses, int]:
    path = FILES / f"{size}-{format}-{sum(map(len, passages.values()))}-passages.json"
    if not path.exists():
        path.write_text(json.dumps(score(size, format, passages)))
    return tuple(json.loads(path.read_text()))


def compare(size: str, formats: list[str], count: int) -> None:
    passages = texts.passages(AutoTokenizer.from_pretrained(model_name(size)), count)
    exact, _ = remembered(size, "float32", passages)
    print(f"| {size} | MB | {' | '.join(exact)} | all |")
    perplexities = [math.exp(loss) for loss in (*exact.values(), fmean(exact.values()))]
    print(f"| float32 | | {' | '.join(f'{each:.2f}' for each in perplexities)} |", flush=True)
    for format in formats:
        losses, weight = (remembered if format in REFERENCES else score)(size, format, passages)
        gaps = [losses[kind] - exact[kind] for kind in exact]
        rises = " | ".join(f"{math.expm1(gap):+.2%}" for gap in (*gaps, fmean(gaps)))
        print(f"| {format} | {weight / 1e6:.1f} | {rises} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["360M", "granite"], help="or 135M, 1.7B")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--passages", type=int, default=4, help="of each kind of text")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    contestants.THREADS = arguments.threads
    FILES.mkdir(parents=True, exist_ok=True)
    for size in arguments.sizes:
        compare(size, arguments.formats, arguments.passages)


if __name__ == "__main__":
    main()
