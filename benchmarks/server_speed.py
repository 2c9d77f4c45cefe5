"""Tokens per second over HTTP, as a share of the offline figure, for one stream and for 16.

The two take turns, so that a drifting machine slows both alike. Each figure covers the whole call,
prompts included, and the client shares the machine with the server.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from outrider import LLM, SamplingParams
from server_client import Server, events, serving

TOPICS = ["tides", "bread", "comets", "bridges"]
STYLES = ["an essay", "a story", "a lecture", "a letter"]
PROMPTS = [f"Write {style} about {topic}." for topic in TOPICS for style in STYLES]
TOKENS_BY_STREAMS = {1: 96, 16: 32}


def offline(llm: LLM, prompts: list[str], tokens: int) -> list[str]:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return [result.outputs[0].text for result in llm.chat(chats, params, use_tqdm=False)]


def over_http(server: Server, prompts: list[str], tokens: int) -> list[str]:
    def stream(prompt: str) -> str:
        body = {"messages": [{"role": "user", "content": prompt}], "stream": True}
        params = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True}
        with server.open("/v1/chat/completions", body | params) as response:
            deltas = (event["choices"][0]["delta"] for event in events(response))
            return "".join(delta.get("content", "") for delta in deltas)

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(stream, prompts))


def compare(ways: dict[str, Callable[..., list[str]]], streams: int, rounds: int) -> None:
    prompts, tokens = PROMPTS[:streams], TOKENS_BY_STREAMS[streams]
    for way in ways.values():
        way(prompts, 2)  # records the forward pass, and caches the prompts for both alike
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for turn in range(rounds):
        texts = []
        for name in sorted(ways, reverse=turn % 2 == 1):
            started = time.perf_counter()
            texts.append(ways[name](prompts, tokens))
            rates[name].append(streams * tokens / (time.perf_counter() - started))
        if texts[0] != texts[1]:
            raise SystemExit("the server's text differs from the offline text")
    ratios = [http / own for http, own in zip(rates["HTTP"], rates["offline"])]
    speeds = ", ".join(f"{name} {statistics.median(rates[name]):.1f} tok/s" for name in ways)
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{streams:2} at once: {speeds}; ratio {statistics.median(ratios):.3f} ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with (
        serving(args.model, "--quantization=int8") as server,
        LLM(args.model, quantization="int8") as llm,
    ):
        ways = {"offline": partial(offline, llm), "HTTP": partial(over_http, server)}
        for streams in TOKENS_BY_STREAMS:
            compare(ways, streams, args.rounds)


if __name__ == "__main__":
    main()
