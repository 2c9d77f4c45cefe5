"""What is not tokens per second: accuracy, memory, start-up, and the scheduler's own time."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, median

from contestants import GGUF_TYPES, THREADS, LlamaCpp, Outrider, model_name
from outrider import SamplingParams
from outrider.config.options import EngineOptions
from outrider.engine.engine import Engine
from outrider.executor.plan import make_plan
from outrider.loading.repository import Repository
from outrider.runner.source import open_model

PASSAGES, PASSAGE_TOKENS = 16, 384


def perplexity(sizes: tuple[str, ...] = ("360M",)) -> None:
    for size in sizes:
        exact = Outrider(size, None, dtype="float32")
        passages = sample_passages(exact)
        base = perplexity_of(exact, passages)
        del exact
        print(f"perplexity, {size}, float32: {base:.3f}")
        for quantization, kind in GGUF_TYPES.items():
            ours, theirs = (
                Outrider(size, quantization),
                LlamaCpp(size, quantization, logits_all=True),
            )
            a, b = (perplexity_of(each, passages) / base - 1 for each in (ours, theirs))
            ratio = _weight_bytes(size, quantization) / theirs.path.stat().st_size
            print(f"  {quantization} {a:+.2%}, {kind} {b:+.2%}; {ratio:.3f}x its bytes", flush=True)


def sample_passages(contestant: Outrider) -> list[list[int]]:
    tokenizer = contestant.llm.get_tokenizer()
    encoded = (tokenizer.encode(text[:9000]) for _, text in sorted(topics.items()))
    return [ids[:PASSAGE_TOKENS] for ids in encoded if len(ids) >= PASSAGE_TOKENS][:PASSAGES]


def perplexity_of(contestant: Outrider | LlamaCpp, passages: list[list[int]]) -> float:
    return math.exp(-fmean(value for ids in passages for value in contestant.logprobs(ids)))


def _weight_bytes(size: str, quantization: str) -> int:
    options = EngineOptions(model=model_name(size), quantization=quantization)
    plan = make_plan(open_model(Repository(options.model), options), options)
    return plan.rank_models()[0].weight_bytes


def launch() -> None:
    for size, quantization, repeats in (
        ("360M", "int8", 3),
        ("1.7B", "int8", 1),
        ("1.7B", "int4", 1),
    ):
        runs = [_first_token(size, quantization) for _ in range(repeats)]
        seconds, peak = map(median, zip(*runs))
        weights = _weight_bytes(size, quantization)
        print(
            f"launch, {size} {quantization}: first token in {seconds:.1f} s; "
            f"peak memory is the weights' {weights / 1e6:.0f} MB + {(peak - weights) / 1e6:.0f} MB",
            flush=True,
        )


def _first_token(size: str, quantization: str) -> tuple[float, int]:
    flags = ["--quantization", quantization, "--device", "cpu", "--num-threads", str(THREADS)]
    command = [sys.executable, "-m", "outrider", "generate", model_name(size), "Tell a story."]
    started = time.perf_counter()
    with subprocess.Popen([*command, *flags, "--seed", "0"], stdout=subprocess.PIPE) as process:
        os.read(process.stdout.fileno(), 1)
        seconds = time.perf_counter() - started
        status = Path(f"/proc/{process.pid}/status").read_text()
        process.kill()
    return seconds, int(status.split("VmHWM:")[1].split()[0]) * 1024


def scheduling() -> None:
    """The time of a decode step that no stage accounts for, with the n-gram drafter on."""
    config = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "vocab_size": 4096}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16384}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = EngineOptions(
            model=folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            device="cpu",
            max_num_seqs=250,
            speculative_config={"method": "ngram"},
        )
        for requests in (25, 250):
            short, long = (_step_overhead(Engine(options), requests, n) for n in (1000, 10_000))
            print(
                f"scheduling, {requests} requests: {short * 1e3:.2f} ms a step at 1,000 tokens, "
                f"{long * 1e3:.2f} ms at 10,000",
                flush=True,
            )


def _step_overhead(engine: Engine, count: int, length: int) -> float:
    params = SamplingParams(n=count, max_tokens=64, seed=0)
    requests = engine.make_requests([token % 997 for token in range(length)], params)
    busy, marks = engine.scheduler.stats.stage_busy_seconds, []
    for grown in engine.run(requests):
        if len(grown) == count:
            marks.append(time.perf_counter() - busy[0])
    return median(after - before for before, after in pairwise(marks))
