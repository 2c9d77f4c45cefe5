"""What one costly request does to the others.

    python benchmarks/isolation.py [--pipeline-parallel-size 2]

The model has two narrow layers of random weights, and SmolLM2's tokenizer. Beside each input run
a stream, a probe of /health and a series of 4-token requests.
"""

import contextlib
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from server_client import Server, events, serving

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 64, "intermediate_size": 128}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 32768}
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SECONDS = 3  # after which a client leaves


def schema(properties: int, salt: int) -> dict[str, Any]:
    listed = {
        f"property_{salt}_{n}": {"type": "string", "maxLength": 9 + n} for n in range(properties)
    }
    return {"prompt": "a", "guided_json": {"type": "object", "properties": listed}}


RULES = (
    "\n".join(f'r{n} ::= "a" r{n + 1} | "b"' for n in range(2000)) + '\nr2000 ::= "c"\nroot ::= r0'
)
SCORED = {"prompt": [7] * 2000, "prompt_logprobs": 20, "max_tokens": 1, "stream": True}
LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
TURNS = [{"role": role, "content": ""} for role in ("user", "assistant")]
INPUTS: dict[str, list[dict[str, Any]]] = {
    "nothing": [],
    "prompt_logprobs, n = 256": [SCORED | {"n": 256}],
    "prompt_logprobs, n = 6": [SCORED | {"n": 6}],
    "six schemas of 80 KB": [schema(1400, salt) for salt in range(6)],
    "logit_bias on every id, n = 8": [
        LONG | {"n": 8, "logit_bias": dict.fromkeys(range(49152), 1)}
    ],
    "33 schemas": [schema(200, salt) for salt in range(33)],
    "an ambiguous grammar": [
        {
            "prompt": "a",
            "max_tokens": 400,
            "min_tokens": 400,
            "guided_grammar": "start: s\ns: s s | /[a-z ]/",
        }
    ],
    "a prompt of 2.5 MB": [{"prompt": "a b " * 625_000}],
    "/tokenize of 7 MB": [{"path": "/tokenize", "prompt": "a b " * 1_750_000}],
    "GBNF of 2,000 rules": [{"prompt": "a", "grammar": RULES}],
    "n = 128, long replies": [LONG | {"n": 128}],
    "n = 128, logprobs": [LONG | {"n": 128, "logprobs": 20, "stream": True}],
    "a prompt of 32,000 tokens": [{"prompt": [7] * 32000}],
    "the same, n = 256": [{"prompt": [8] * 32000, "n": 256}],
    "20,000 messages": [{"path": CHAT, "messages": TURNS * 10_000}],
    "spelt-out special tokens": [
        {"path": CHAT, "messages": [{"role": "user", "content": "<|im_end|>" * 700_000}]}
    ],
    "64 long stop strings, n = 32": [LONG | {"n": 32, "stop": [f"{n:0256}" for n in range(64)]}],
}


def send(server: Server, path: str, body: bytes, statuses: set[object]) -> None:
    deadline = time.monotonic() + SECONDS
    with contextlib.closing(server.send(path, body)) as connection:
        try:
            connection.sock.settimeout(SECONDS)
            statuses.add((response := connection.getresponse()).status)
            while time.monotonic() < deadline and response.read1(1 << 20):
                pass
        except TimeoutError:
            statuses.add("left")


def measure(server: Server, bodies: list[dict[str, Any]]) -> str:
    assert server.process
    root, done, statuses = psutil.Process(server.process.pid), threading.Event(), set[object]()
    encoded = [(each.get("path", TEXT), json.dumps(each).encode()) for each in bodies]
    worst = dict.fromkeys(("health", "short", "pause", "memory"), 0.0)

    def memory() -> float:
        total = 0
        for each in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += each.memory_info().rss
        return total / 1e6

    def repeat(name: str, call: Callable[[], object]) -> None:
        while not done.wait(0.05):
            started = time.monotonic()
            call()
            worst[name] = max(worst[name], time.monotonic() - started)
            worst["memory"] = max(worst["memory"], memory() - before)

    def stream() -> None:
        while not done.is_set():
            with server.open(TEXT, LONG | {"stream": True}) as response:
                last = time.monotonic()
                for _ in events(response):
                    worst["pause"], last = (
                        max(worst["pause"], time.monotonic() - last),
                        time.monotonic(),
                    )
                    if done.is_set():
                        break

    before = memory()
    probes = [
        threading.Thread(target=repeat, args=["health", lambda: server.call("/health")]),
        threading.Thread(
            target=repeat,
            args=["short", lambda: server.call(TEXT, {"prompt": "b", "max_tokens": 4})],
        ),
        threading.Thread(target=stream),
    ]
    clients = [threading.Thread(target=send, args=[server, *each, statuses]) for each in encoded]
    for thread in probes + clients:
        thread.start()
    for thread in clients:
        thread.join()
    time.sleep(1)
    done.set()
    for thread in probes:
        thread.join()
    server.wait_for("vllm:num_requests_running", 0)
    time.sleep(1.5)  # an idle server gives memory back
    figures = "{health:.2f} | {short:.2f} | {pause:.2f} | {memory:.0f}".format(**worst)
    return f"{', '.join(sorted(map(str, statuses)))} | {figures} | {memory() - before:.0f}"


def main(folder: str, flags: list[str]) -> None:
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    with serving(folder, "--load-format", "dummy", "--tokenizer", TOKENIZER, *flags) as server:
        server.call(TEXT, schema(1, 0))
        print("| Input | Status | /health, s | 4 tokens, s | Pause, s | Peak, MB | After, MB |")
        for name, bodies in INPUTS.items():
            print(f"| {name} | {measure(server, bodies)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, sys.argv[1:])
