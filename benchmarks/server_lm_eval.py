"""Scores a small task with lm-eval, through a running server and through transformers.

It needs `lm-eval[api]` and accelerate, but not Outrider. docs/server.md has the commands.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate


def write_task(folder: Path) -> dict[str, Any]:
    """Forty sums, each with four answers to choose from."""
    draw, lines = random.Random(0), []
    for _ in range(40):
        a, b = draw.randint(1, 20), draw.randint(1, 20)
        answers = draw.sample([a + b + error for error in (0, 1, -1, 10)], k=4)
        sums = {"question": f"1 + 1 = 2\n{a} + {b} =", "choices": list(map(str, answers))}
        lines.append(json.dumps(sums | {"answer": answers.index(a + b)}))
    (folder / "sums.jsonl").write_text("\n".join(lines))
    return {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(folder / "sums.jsonl"), "cache_dir": str(folder)},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }


def score(task: dict[str, Any], kind: str, arguments: str) -> list[tuple[float, bool]]:
    """Each answer's log-likelihood, and whether it is the greedy one."""
    run = simple_evaluate(kind, arguments, [dict(task)], batch_size=16, device="cpu")
    print(f"{kind}: accuracy {run['results']['sums']['acc,none']:.3f}")
    return [answer for sample in run["samples"]["sums"] for answer in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    remote = f"model={args.model},base_url={args.url}/v1/completions,tokenizer_backend=remote"
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(Path(folder))
        served = score(task, "local-completions", remote)
        direct = score(task, "hf", f"pretrained={args.model},dtype=float32")
    pairs = list(zip(served, direct, strict=True))
    print(f"largest gap in log-likelihood: {max(abs(a[0] - b[0]) for a, b in pairs):.1e}")
    print(f"is_greedy agrees on {sum(a[1] == b[1] for a, b in pairs)} of {len(pairs)}")


if __name__ == "__main__":
    main()
