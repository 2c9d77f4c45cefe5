"""A mixed load on a tiny model with two stages and a drafter, checked answer by answer.

A tenth of the clients hang up midway, and a twentieth send something malformed. Every other answer
has to equal the one that a one-stage server with no drafter gives to that request alone.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from server_client import Server, events, serving

FLAGS = [
    "--pipeline-parallel-size=2",
    '--speculative-config={"method": "ngram", "num_speculative_tokens": 4, "adaptive": false}',
    "--max-model-len=512",
    "--kv-cache-memory-bytes=1600000",  # 512 tokens, so that requests are preempted
]
WAVES = 5
MOST_GROWTH = 0.02  # of resident memory, from the end of the first wave to the end of the last

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCHEMA = {
    "type": "object",
    "properties": {"flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 3}},
    "required": ["flags"],
    "additionalProperties": False,
}
EXTRAS: list[dict[str, Any]] = [
    {},
    {"n": 2},
    {"stop": ["e", "th"]},
    {"top_k": 5, "repetition_penalty": 1.2},
    {"structured_outputs": {"regex": "(alpha beta ){2,9}"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
FAULTS: list[dict[str, Any]] = [
    {"temperature": -1},
    {"max_tokens": "many"},
    {"logit_bias": {"99999": 1}},
    {"structured_outputs": {"regex": "("}},
    {"prompt": [], "messages": []},
]


class Job(NamedTuple):
    fate: str
    path: str
    body: dict[str, Any]


def make_job(number: int) -> Job:
    draw = random.Random(number)
    text = "alpha beta gamma delta " * draw.randint(1, 8) + str(draw.randrange(50))
    body = {"seed": number, "temperature": draw.choice([0, 1]), "stream": draw.random() < 0.5}
    if (path := draw.choice([CHAT, COMPLETIONS])) == CHAT:
        body |= {"messages": [{"role": "user", "content": text}], "logprobs": draw.random() < 0.3}
    else:
        body |= {"prompt": text, "logprobs": draw.choice([None, 2]), "echo": draw.random() < 0.3}
    if number % 10 == 3:
        return Job("dropped", path, body | {"max_tokens": 300, "ignore_eos": True})
    if number % 20 == 7:
        return Job("refused", path, body | draw.choice(FAULTS))
    extras = {"max_tokens": draw.randint(1, 32), "return_token_ids": True, **draw.choice(EXTRAS)}
    return Job("finished", path, body | extras)


def perform(server: Server, job: Job) -> tuple[int | None, Any]:
    """The status, and each choice's text, tokens, logprobs and finish reason."""
    if job.fate == "dropped" and not job.body["stream"]:
        with closing(server.send(job.path, job.body)):
            time.sleep(0.05)
        return None, None
    if not job.body["stream"]:
        status, reply = server.call(job.path, job.body)
        return status, gather([reply]) if status == 200 else None
    with server.open(job.path, job.body) as response:
        chunks = list(islice(events(response), 2 if job.fate == "dropped" else None))
        return response.status, gather(chunks)


def gather(chunks: list[Any]) -> dict[int, dict[str, Any]]:
    answers: dict[int, dict[str, Any]] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        answer = answers.setdefault(choice["index"], {"text": "", "tokens": [], "logprobs": []})
        message, scores = choice.get("message") or choice.get("delta") or {}, choice["logprobs"]
        answer["text"] += choice.get("text") or message.get("content") or ""
        answer["tokens"] += choice.get("token_ids", [])
        answer["logprobs"] += scores.get("content", scores.get("top_logprobs")) if scores else []
        answer["finish_reason"] = choice["finish_reason"]
    return answers


def resident_megabytes(server: Server) -> float:
    assert server.process
    parent = psutil.Process(server.process.pid)
    return sum(each.memory_info().rss for each in [parent, *parent.children()]) / 1e6


def run_load(server: Server, reference: Server, requests: int, clients: int) -> dict[str, Any]:
    jobs, results, memory = list(map(make_job, range(requests))), [], []
    with ThreadPoolExecutor(clients) as pool:
        for wave in range(WAVES):
            share = jobs[wave * requests // WAVES : (wave + 1) * requests // WAVES]
            results += pool.map(partial(perform, server), share)
            memory.append(round(resident_megabytes(server), 1))
    for gauge in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"):
        server.wait_for(f"vllm:{gauge}", 0)
    allowed = {"finished": [200], "dropped": [200, None], "refused": [400]}
    pairs = list(zip(jobs, results))
    return {
        "requests": dict(Counter(job.fate for job in jobs)),
        "wrong statuses": [status for job, (status, _) in pairs if status not in allowed[job.fate]],
        "wrong answers": [
            job for job, got in pairs if job.fate == "finished" and got != perform(reference, job)
        ],
        "aborted": server.metric("vllm:request_success_total", finished_reason="abort"),
        "preemptions": server.metric("vllm:num_preemptions_total"),
        "accepted drafts": server.metric("vllm:spec_decode_num_accepted_tokens_total"),
        "cache use": server.metric("vllm:kv_cache_usage_perc"),
        "MB after each wave": memory,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=64)
    args = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import tiny_models

    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.add_tokenizer(tiny_models.make("llama", folder))
        with serving(model, *FLAGS) as server, serving(model, "-t=1", "-sc=none") as reference:
            report = run_load(server, reference, args.requests, args.clients)
    for name, value in report.items():
        print(f"{name}: {value}")
    first, *_, last = report["MB after each wave"]
    failed = report["wrong statuses"] or report["wrong answers"] or not report["accepted drafts"]
    if failed or last > first * (1 + MOST_GROWTH):
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
