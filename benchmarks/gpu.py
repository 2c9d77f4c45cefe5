"""The GPU targets, on random weights in the shape of Llama 3.1 8B. Exits with 1 if one is missed.

Times are wall-clock around `LLM.generate`, so they include scheduling and sampling. The ceilings
are measured on the same card in the same run.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from outrider import LLM, SamplingParams

CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    tie_word_embeddings=False,
    dtype="bfloat16",
)
SHORT_PROMPT, DECODED, LONG_PROMPT = 128, 128, 2048

# Generates from (requests, prompt length, new tokens).
Generate = Callable[[int, int, int], object]


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, per second."""
    source, target = torch.randn(2, 2**29, device="cuda")
    return 10 * 2 * source.nbytes / seconds(lambda: [target.copy_(source) for _ in range(10)])


def matrix_rate(size: int = 8192) -> float:
    a, b = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    return 10 * 2 * size**3 / seconds(lambda: [a @ b.T for _ in range(10)])


def layer_weights() -> int:
    width = CONFIG.hidden_size
    attention = 2 * width * (width + CONFIG.num_key_value_heads * CONFIG.head_dim)
    return CONFIG.num_hidden_layers * (attention + 3 * width * CONFIG.intermediate_size)


def step_seconds(generate: Generate, requests: int, repeats: int = 3) -> float:
    """The difference between two lengths of reply leaves out the prompt."""
    whole = seconds(lambda: generate(requests, SHORT_PROMPT, 1 + DECODED), repeats)
    return (whole - seconds(lambda: generate(requests, SHORT_PROMPT, 1))) / DECODED


def measure(generate: Generate, repeats: int) -> dict[str, float]:
    return {
        "1 row": step_seconds(generate, 1, repeats),
        "4 rows": step_seconds(generate, 4, repeats),
        "prefill": seconds(lambda: generate(1, LONG_PROMPT, 1)),
    }


def measure_outrider(**options: Any) -> dict[str, float]:
    def generate(requests: int, length: int, new_tokens: int) -> object:
        ids = torch.randint(CONFIG.vocab_size, (requests, length)).tolist()
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        return llm.generate([{"prompt_token_ids": each} for each in ids], params, use_tqdm=False)

    with tempfile.TemporaryDirectory() as folder:
        CONFIG.save_pretrained(folder)
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, device="cuda", **options)
    with llm:
        return measure(generate, repeats=3)


def measure_transformers() -> dict[str, float]:
    """As it comes: SDPA, a dynamic cache, and no torch.compile."""

    def generate(requests: int, length: int, new_tokens: int) -> object:
        ids = torch.randint(CONFIG.vocab_size, (requests, length), device="cuda")
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        mask = torch.ones_like(ids)
        return model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG).eval()
    return measure(generate, repeats=1)


def show(name: str, times: dict[str, float]) -> dict[str, float]:
    steps = f"{times['1 row'] * 1e3:11.2f} ms {times['4 rows'] * 1e3:11.2f} ms"
    print(f"{name:34}{steps} {LONG_PROMPT / times['prefill']:11,.0f} tokens/s", flush=True)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantized", action="store_true", help="also time int8 and int4")
    quantizations = ("int8", "int4") if parser.parse_args().quantized else ()
    bandwidth, rate = copy_bandwidth(), matrix_rate()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"copy {bandwidth / 1e9:,.0f} GB/s, bfloat16 product {rate / 1e12:.0f} TFLOP/s\n")
    print(f"{'':34}{'1-row step':>14} {'4-row step':>14} {'prefill':>20}")
    show("transformers", measure_transformers())
    ours = show("Outrider", measure_outrider())
    name = f"Outrider, steps of {LONG_PROMPT} tokens"
    show(name, measure_outrider(max_num_batched_tokens=LONG_PROMPT))
    for quantization in quantizations:
        show(f"Outrider, {quantization}", measure_outrider(quantization=quantization))

    # Only the weights count as useful work: no cache reads, and none of attention's arithmetic.
    step_bytes = 2 * (layer_weights() + CONFIG.vocab_size * CONFIG.hidden_size)
    decode = step_bytes / ours["1 row"] / bandwidth
    prefill = 2 * layer_weights() * LONG_PROMPT / ours["prefill"] / rate
    ratio = ours["4 rows"] / ours["1 row"]
    targets = {
        f"decode at {decode:.1%} of the copy bandwidth (at least 75%)": decode >= 0.75,
        f"4 rows take {ratio:.3f}x the time of 1 (at most 1.15x)": ratio <= 1.15,
        f"prefill at {prefill:.1%} of the matrix rate (at least 55%)": prefill >= 0.55,
    }
    print("\nWith default options:")
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED':8}{target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
