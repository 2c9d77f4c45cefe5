"""Speed by thread count, on random int8 weights in the shape of Llama 3.1 8B's first 8 layers."""

import json
import tempfile
from pathlib import Path
from random import Random

from outrider import SamplingParams, resources
from outrider.benchmark.measure import bytes_per_step, random_prompt, time_requests
from outrider.config.options import EngineOptions
from outrider.engine.engine import Engine

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}


def main(folder: str) -> None:
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    common = EngineOptions(
        model=folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        device="cpu",
        quantization="int8",
    )
    params = SamplingParams(temperature=0, max_tokens=17, ignore_eos=True)
    for threads in (n for n in (1, 2, 4, 8, 16, 32, 64) if n <= resources.usable_cores()):
        engine = Engine(common.replace(num_threads=threads))
        prompts = [random_prompt(engine, 512, Random(seed)) for seed in range(2)]
        _, timing = (
            time_requests(engine, [prompt], params) for prompt in prompts
        )  # one to warm up
        rate, ceiling = timing.decode_rate, engine.executor.first.ops.read_bandwidth()
        print(
            f"{threads} threads: prefill {512 / timing.first_token_seconds:.0f} tok/s, decode "
            f"{rate:.1f} tok/s, {rate * bytes_per_step(engine) / ceiling:.0%} of the bandwidth",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
