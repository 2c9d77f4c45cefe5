"""Decoding with the experts in RAM, against their own time: `python benchmarks/gpu_experts.py`.

The model is twelve layers of Qwen3-30B-A3B's shape, with random weights in int4.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from outrider import LLM, SamplingParams
from outrider.layers.routed_experts import RoutedExperts

CONFIG = {"model_type": "qwen3_moe", "vocab_size": 32000, "hidden_size": 2048, "head_dim": 128}
CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 4, "intermediate_size": 6144}
CONFIG |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def main(folder: str, layers: int, backend: str, tokens: int) -> None:
    Path(folder, "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 512}
    spent, multiply = [], RoutedExperts._sum

    def timed(*arguments: Any) -> Any:
        started, total = time.perf_counter(), multiply(*arguments)
        spent.append(time.perf_counter() - started)
        return total

    with LLM(folder, quantization="int4", cpu_moe=True, backend=backend, **options) as llm:
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=0)
        llm.generate({"prompt_token_ids": [1]}, params)
        with patch.object(RoutedExperts, "_sum", timed):
            started = time.perf_counter()
            llm.generate({"prompt_token_ids": [2]}, params)
            seconds = time.perf_counter() - started
    print(
        f"{tokens / seconds:.1f} tok/s, in {seconds / sum(spent):.2f} times the experts' own time"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--tokens", type=int, default=128)
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, **vars(parser.parse_args()))
