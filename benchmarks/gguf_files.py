"""GGUF files of every type beside llama.cpp: speed, load, memory, paging and perplexity."""

import argparse
import gc
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from contestants import FILES, THREADS, LlamaCpp, Outrider, gguf_file, model_name
from footprint import perplexity_of, sample_passages
from hybrid_gguf import SHAPES
from moe_gguf import VOCAB
from outrider import SamplingParams
from outrider.core.spans import Span
from outrider.layers.weights import bytes_read
from outrider.ops import pages

K_TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
IQ_TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS", "IQ4_NL"]
TYPES = {
    "experts": [*K_TYPES, *IQ_TYPES, "MXFP4"],
    "granite": ["Q2_K", "Q4_K_M", "IQ3_S", "IQ4_XS"],
    "1.7B": ["Q4_0", "Q4_K_M"],
    **dict.fromkeys(SHAPES, ("Q4_0", "Q4_K_M", "Q8_0")),
}
PROMPT_TOKENS, PREFILLS, NEW_TOKENS, ROUNDS = 512, 3, 48, 5
BUFFER_BYTES = 100 << 20
SMALL_CACHE = {"max_model_len": 1024, "kv_cache_memory_bytes": 256 << 20}
CHAT = [
    {"role": "user", "content": "What's 1234 + 56?  Answer in français, 中文 and code: f(x)\n"},
    {"role": "assistant", "content": "1290"},
    {"role": "user", "content": "Thanks! 🙂"},
]
# Run in a process of their own, they print the seconds and the bytes that opening a file takes.
OPENERS = {
    "outrider": (
        "import gguf; from outrider import LLM",
        f"LLM(path, num_threads={THREADS}, device='cpu', max_model_len=1024)",
    ),
    "llama.cpp": (
        "from llama_cpp import Llama",
        f"Llama(path, n_threads={THREADS}, n_ctx=1024, use_mmap=False, verbose=False)",
    ),
}
OPENING = """{}; import psutil, sys, time
print(flush=True), input()
path, process = sys.argv[1], psutil.Process()
before, started = process.memory_info().rss, time.perf_counter()
model = {}
print([time.perf_counter() - started, process.memory_info().rss - before])
"""


def tokens(count: int) -> list[int]:
    """Random ones, since a token decides which experts it wakes."""
    return [random.randrange(1000, VOCAB - 1000) for _ in range(count)]


def decode_rate(contestant: Outrider | LlamaCpp, count: int = NEW_TOKENS) -> float:
    if isinstance(contestant, Outrider):
        return contestant.decode_rate([tokens(8)], count, temperature=100, seed=None)
    return contestant.feed_rate(tokens(count))


def speed(model: str, kind: str) -> str:
    return _speeds([Outrider(gguf_file(model, kind), None, **SMALL_CACHE), LlamaCpp(model, kind)])


def _speeds(pair: list[Outrider | LlamaCpp]) -> str:
    def compared(rate: Callable[[Outrider | LlamaCpp], float], count: int) -> str:
        rounds = [[rate(each) for each in pair] for _ in range(count)]
        (ours, theirs), ratios = map(median, zip(*rounds)), [a / b for a, b in rounds]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        return f"{ours:.1f} / {theirs:.1f} = {median(ratios):.2f} {spread}"

    prefill = compared(lambda each: each.prefill_rate(tokens(PROMPT_TOKENS)), PREFILLS)
    return f"decode {compared(decode_rate, ROUNDS)}; prefill {prefill}"


def ceiling(model: str, kind: str) -> str:
    """The share of the memory's bandwidth that decoding uses."""
    pair = Outrider(gguf_file(model, kind), None, **SMALL_CACHE), LlamaCpp(model, kind)
    runner = pair[0].llm._engine.executor.first.runner
    weights = [x for scope in runner.model.scopes for x in scope.weights]
    size = bytes_read([*weights, runner.model.lm_head.shard], runner.source.precision)
    size += sum(cache.traffic for cache in runner.caches) // 2
    rounds, read = [], runner.ops._reader(1 << 30)
    for _ in range(3 * ROUNDS):
        most = (1 << 30) / _seconds(read) / size
        rounds.append([decode_rate(each, 32) / most for each in pair])
    return "outrider {:.0%}, llama.cpp {:.0%}".format(*map(median, zip(*rounds)))


def verify(model: str, kind: str) -> str:
    """A step of 4 rows whose last draft always misses, against a plain step. A hybrid replays the
    two drafts that were right."""
    drafter = {"method": "ngram", "num_speculative_tokens": 3}
    ours = Outrider(gguf_file(model, kind), None, speculative_config=drafter, **SMALL_CACHE)
    runner, blocks, start = ours.llm._engine.executor.first.runner, list(range(64)), 0

    def step(rows: int) -> float:
        nonlocal start
        span = Span(0, start, tokens(rows), rows, 0, blocks, unsettled=rows - 1)
        start += max(1, rows - 1)
        return _seconds(lambda: runner.run([span], {}))

    rounds = [[median(step(rows) for _ in range(5)) for rows in (4, 1)] for _ in range(3 * ROUNDS)]
    four, one = map(median, zip(*rounds))
    return f"{four * 1e3:.1f} / {one * 1e3:.1f} ms = {median(a / b for a, b in rounds):.2f}"


def load(model: str, kind: str) -> str:
    path, copy = gguf_file(model, kind), FILES / "copy"

    def copy_once() -> float:
        _warm_pages()
        seconds = _seconds(lambda: shutil.copyfile(path, copy))
        copy.unlink()
        return seconds

    size, copying, found = path.stat().st_size, min(copy_once() for _ in range(3)), []
    for name, steps in OPENERS.items():
        seconds, memory = min(_open_alone(OPENING.format(*steps), path) for _ in range(3))
        found.append(f"{name} {seconds:.2f} s, {memory / size:.3f}x the file")
    return f"{size / 1e9:.2f} GB; copying {copying:.2f} s; {'; '.join(found)}"


def _open_alone(script: str, path: Path) -> list[float]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as process:
        process.stdout.readline()
        _warm_pages()
        return json.loads(process.communicate(b"\n")[0])


def _warm_pages() -> None:
    """A virtual machine gives idle pages back to its host, and waits to get them again."""
    pages.populate(pages.untouched_zeros(3 << 30, huge=True))


def perplexity(model: str, kind: str) -> str:
    ours = Outrider(gguf_file(model, kind), None, **SMALL_CACHE)
    passages = sample_passages(ours)[:8]
    a, b = (perplexity_of(x, passages) for x in (ours, LlamaCpp(model, kind, logits_all=True)))
    return f"{a:.3f} / {b:.3f} = {a / b - 1:+.2%}"


def chat(model: str, kind: str) -> str:
    ours, theirs = Outrider(gguf_file(model, kind), None).llm, LlamaCpp(model, kind).llama
    template = theirs.metadata["tokenizer.chat_template"]
    prompt = Jinja2ChatFormatter(template, "", "")(messages=CHAT).prompt
    expected = theirs.tokenize(prompt.encode(), add_bos=False, special=True)
    return f"same token ids: {ours._engine.dialect().encode(CHAT).token_ids == expected}"


def mapped(model: str, kind: str) -> str:
    """A packed model, which lies in the file's small pages, against its source."""
    path = gguf_file(model, kind)
    pair = [Outrider(each, None, **SMALL_CACHE) for each in (packed(path, path.stem), path)]
    return _speeds(pair)


def paging(model: str, kind: str) -> str:
    """This process holds all memory but for half the file, and a little for buffers."""
    path = gguf_file(model, kind)
    folder, prompt = packed(path, path.stem), tokens(8)

    def said(ours: Outrider) -> tuple[list[int], float]:
        params = SamplingParams(temperature=100, seed=0, max_tokens=NEW_TOKENS, logprobs=0)
        [reply] = ours.llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
        return reply.token_ids, reply.cumulative_logprob

    def evict() -> None:
        gc.collect()
        for each in (path, *folder.iterdir()):
            with each.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def measured(contestant: Outrider | LlamaCpp) -> str:
        decode_rate(contestant)
        before = psutil.Process().io_counters().read_bytes
        rate = median(decode_rate(contestant) for _ in range(ROUNDS))
        read = (psutil.Process().io_counters().read_bytes - before) / ROUNDS / NEW_TOKENS
        return f"{rate:.1f} tok/s, reading {read / 1e6:.0f} MB a token"

    expected, held = said(Outrider(path, None, **SMALL_CACHE)), []
    evict()
    while psutil.virtual_memory().available > path.stat().st_size / 2 + BUFFER_BYTES:
        held.append(pages.untouched_zeros(32 << 20, huge=True))
        pages.populate(held[-1])
    ours = Outrider(folder, None, max_model_len=1024, kv_cache_memory_bytes=16 << 20)
    found = f"outrider {measured(ours)}, same bits: {said(ours) == expected}"
    del ours
    evict()
    return f"{found}; llama.cpp {measured(LlamaCpp(model, kind, use_mmap=True))}"


def launch() -> None:
    folder = packed(model_name("1.7B"), "1.7B-int8", "--quantization", "int8")
    generate = ["-m", "outrider", "generate", folder, "Hi", "--num-threads", str(THREADS)]

    def first_output(*arguments: str | Path) -> float:
        with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
            seconds = _seconds(lambda: os.read(process.stdout.fileno(), 1))
            process.kill()
        return seconds

    importing = ["-c", "import torch; print(flush=True)"]
    rounds = [(first_output(*generate), first_output(*importing)) for _ in range(ROUNDS)]
    ours, least = map(median, zip(*rounds))
    print(f"launch, packed 1.7B int8: first token in {ours:.2f} s; `import torch` {least:.2f} s")


def packed(model: str | Path, name: str, *flags: str) -> Path:
    if not (folder := FILES / name).exists():
        command = [sys.executable, "-m", "outrider", "pack", model, "--output", folder, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    by_file = {
        each.__name__: each
        for each in (speed, ceiling, verify, load, perplexity, chat, mapped, paging)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=[*by_file, "launch"])
    parser.add_argument("--model", choices=TYPES, default="experts")
    parser.add_argument("--types", nargs="+", help="ggml's for the experts, or else llama.cpp's")
    arguments = parser.parse_args()
    random.seed(0)
    for name in arguments.checks:
        if name == "launch":
            launch()
            continue
        for kind in arguments.types or TYPES[arguments.model]:
            found = by_file[name](arguments.model, kind)
            print(f"{name}, {arguments.model} {kind}: {found}", flush=True)


if __name__ == "__main__":
    main()
