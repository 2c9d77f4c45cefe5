"""DeepSeek-V4-Flash's attention at its real size, on random weights, against transformers.

Three layers, one of each kind, with few small experts and a small vocabulary. transformers runs
in float32, its faster type on a processor without bfloat16 arithmetic.
"""

import json
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from outrider import SamplingParams
from outrider.benchmark.measure import random_prompt, time_requests
from outrider.config.options import EngineOptions
from outrider.core.spans import NewRequest, Span, Step
from outrider.engine.engine import Engine

THREADS, SHORT, LONG, CHUNK = 2, 4096, 32_768, 512
CONFIG = {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "n_routed_experts": 8,
    "moe_intermediate_size": 256,
    "vocab_size": 4096,
}
# A 16-bit entry of 512 for every 4 tokens and for every 128, and an indexer key of 128 for every 4
FORMULA_BYTES_PER_TOKEN = 2 * (512 / 4 + 512 / 128 + 128 / 4)


def open_engine(**options: object) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | {"model_type": "deepseek_v4"}))
        common = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu"}
        return Engine(
            EngineOptions(
                model=folder, num_threads=THREADS, max_model_len=2 * LONG, **common | options
            )
        )


def ours(engine: Engine) -> tuple[float, float]:
    params = SamplingParams(temperature=0, max_tokens=17, ignore_eos=True)
    timing = time_requests(engine, [random_prompt(engine, SHORT, Random(0))], params)
    return SHORT / timing.first_token_seconds, timing.decode_rate


@torch.no_grad()
def transformers() -> tuple[float, float]:
    torch.set_num_threads(THREADS)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v4", **CONFIG)).eval()
    cache, seconds = None, []
    # In chunks: whole, its attention scores alone would take 5 GB a layer.
    for size in [CHUNK] * (SHORT // CHUNK) + [1] * 8:
        started = time.perf_counter()
        ids = torch.randint(CONFIG["vocab_size"], (1, size))
        cache = model(ids, cache=cache, use_cache=True, logits_to_keep=1).cache
        seconds.append(time.perf_counter() - started)
    return SHORT / sum(seconds[:-8]), 1 / median(seconds[-8:])


def step(engine: Engine, position: int, blocks: list[int]) -> float:
    new_request = NewRequest(SamplingParams(temperature=0), 0, [0], 1, [])
    engine.executor.submit(Step(0, [Span(0, position, [1], 1, 0, blocks, new_request)]))
    return engine.executor.result()[0].busy_seconds[0]


def long_context(engine: Engine) -> None:
    """Random entries cost what real ones do, and spare a long prefill."""
    runner, size = engine.executor.first.runner, engine.capacity.block_size
    blocks, before = list(range(2 * LONG // size)), psutil.Process().memory_info().rss
    for cache in runner.caches:
        if cache.group == "paged":
            cache.storage.data[: 2 * LONG // cache.tokens_per_row].normal_()
    grown = (psutil.Process().memory_info().rss - before) / (2 * LONG)
    ratios = [step(engine, LONG, blocks) / step(engine, SHORT, blocks) for _ in range(15)]
    print(
        f"  a step at {LONG:,} tokens takes {median(ratios):.2f}x one at {SHORT:,} (at most 1.5x)"
    )
    print(
        f"  cache per token: {runner.footprint.per_token:.0f} bytes, {grown:.0f} resident; "
        f"the formula gives {FORMULA_BYTES_PER_TOKEN:.0f}"
    )


def main() -> None:
    their_prefill, their_decode = transformers()
    print(
        f"transformers: prefill {their_prefill:.1f} tok/s, decode {their_decode:.2f} tok/s",
        flush=True,
    )
    for name, options in {"bfloat16": {}, "int8": {"quantization": "int8"}}.items():
        engine = open_engine(**options)
        print(f"Outrider, {name}:")
        long_context(engine)
        prefill, decode = ours(engine)
        print(f"  prefill {prefill:.1f} tok/s, {prefill / their_prefill:.2f}x (at least 3x)")
        print(
            f"  decode {decode:.1f} tok/s, {decode / their_decode:.2f}x (at least 5x)", flush=True
        )


if __name__ == "__main__":
    main()
