"""Outrider against llama.cpp on the same GGUF files, which llama.cpp's quantiser makes.

SmolLM2-1.7B has real K-quants. The smaller models' rows are no multiple of 256, so their Q4_K_M
files are mostly Q5_0 and Q8_0.
"""

import argparse
import time

from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from contestants import LlamaCpp, Outrider, gguf_file
from footprint import perplexity_of, sample_passages
from targets import alternate, decoder, random_prompts, report

CHAT = [
    {"role": "user", "content": "What's 1234 + 56?  Answer in français, 中文 and code: f(x)\n"},
    {"role": "assistant", "content": "1290"},
    {"role": "user", "content": "Thanks! 🙂"},
]


def same_chat_ids(ours: Outrider, theirs: LlamaCpp) -> bool:
    template = theirs.llama.metadata["tokenizer.chat_template"]
    prompt = Jinja2ChatFormatter(template, "", "")(messages=CHAT).prompt
    expected = theirs.llama.tokenize(prompt.encode(), add_bos=False, special=True)
    return ours.llm._engine.tokenizer.encode_chat(CHAT).token_ids == expected


def compare(size: str, kind: str, rounds: int, passages: int) -> None:
    path = gguf_file(size, kind)
    started = time.perf_counter()
    ours = Outrider(path, None)
    seconds, theirs = time.perf_counter() - started, LlamaCpp(size, kind)
    memory = ours.llm._engine.executor.first.runner.weight_bytes / path.stat().st_size
    print(
        f"{size} {kind}: loaded in {seconds:.1f} s; weights are {memory:.3f}x the file, target "
        f"1.15x or less; same ids for a chat: {same_chat_ids(ours, theirs)}",
        flush=True,
    )
    if rounds:
        prompts = random_prompts(1, 8) * 2 * rounds
        report("  decode", *alternate(prompts, decoder(ours, 24), decoder(theirs, 24)), 1.2)
        prompts = random_prompts(rounds, 256)
        report("  prefill", *alternate(prompts, ours.prefill_rate, theirs.prefill_rate), 1.5)
    if passages:
        texts, theirs = sample_passages(ours)[:passages], LlamaCpp(size, kind, logits_all=True)
        a, b = (perplexity_of(each, texts) for each in (ours, theirs))
        print(f"  perplexity {a:.3f} / {b:.3f} = {a / b - 1:+.2%}, target within 1%", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["360M"], help="135M, 360M or 1.7B")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_K_M"])
    parser.add_argument("--rounds", type=int, default=3, help="of timings")
    parser.add_argument("--passages", type=int, default=2, help="for perplexity")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        for kind in arguments.types:
            compare(size, kind, arguments.rounds, arguments.passages)


if __name__ == "__main__":
    main()
