"""Records how a draft model ranks what its target writes: `python benchmarks/traces.py [int4]`.

projection.py replays the record. The costs are of an idle machine, with `--threads` threads.
"""

import argparse
import json
import math
from dataclasses import asdict
from pathlib import Path

from outrider import LLM, SamplingParams
from outrider.benchmark.measure import step_seconds
from simulated import Text

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("1.7B", "135M"))
COMMON = {"quantization": "int8", "device": "cpu", "max_model_len": 4096}
GREEDY = SamplingParams(temperature=0, max_tokens=192)
RECORD = Path(__file__).parent.parent / "build" / "benchmarks" / "traces.json"
# None of these is in workloads.jsonl, on which speeds are measured.
QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "Give me a plan for learning to swim as an adult.",
    "Write a letter to a neighbour about a broken fence.",
    "Compare trains and planes for a journey of 600 km.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell a story about a baker who cannot sleep.",
    "How does compound interest work? Give an example.",
    "What were the main causes of the French Revolution?",
]


def trace(draft: LLM, prompt: list[int], reply: list[int]) -> Text:
    tokens, scoring = prompt + reply, SamplingParams(max_tokens=1, prompt_logprobs=2)
    text = Text(tokens, len(prompt), [False], [0.0], [(0.0, False)])
    rows = draft.generate({"prompt_token_ids": tokens}, scoring)[0].prompt_logprobs
    for token, row in zip(tokens[1:], rows[1:]):
        first, second, *_ = sorted((math.exp(x.logprob) for x in row.values()), reverse=True)
        text.agrees.append(row[token].rank == 1)
        text.confidences.append(first)
        text.seconds.append((second, row[token].rank == 2))
    return text


def main(quantization: str, threads: int) -> None:
    options = COMMON | {"num_threads": threads}
    with (
        LLM(TARGET, **options) as target,
        LLM(DRAFT, **options | {"quantization": quantization}) as draft,
    ):
        results = target.chat([[{"role": "user", "content": x}] for x in QUESTIONS], GREEDY)
        texts = [trace(draft, x.prompt_token_ids, x.outputs[0].token_ids) for x in results]
        record = {
            "texts": list(map(asdict, texts)),
            "step_seconds": step_seconds(target._engine, repeats=5),
            "draft_seconds": step_seconds(draft._engine, repeats=15),
        }
    RECORD.parent.mkdir(parents=True, exist_ok=True)
    RECORD.write_text(json.dumps(record))
    ranks = [
        (x.agrees[at], x.seconds[at][1])
        for x in texts
        for at in range(x.prompt_length, len(x.tokens))
    ]
    first, second = (sum(column) / len(ranks) for column in zip(*ranks))
    print(f"Of {len(ranks)} tokens, {first:.1%} are its first choice and {second:.1%} its second")
    for name in ("step_seconds", "draft_seconds"):
        print(name, {rows: round(seconds, 4) for rows, seconds in record[name].items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quantization", nargs="?", default="int8", help="of the draft model")
    parser.add_argument("--threads", type=int, default=2)
    main(**vars(parser.parse_args()))
