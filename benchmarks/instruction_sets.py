"""Each build of the kernels that this processor runs, against AVX2 and in alternation."""

import os
from statistics import median

from busy import rate
from outrider import LLM
from outrider.ops.cpu import _native

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def main() -> None:
    for quantization in ("int8", "int4"):
        engines = {}
        for name in _native.instruction_sets()[:-1]:  # the last is the portable one
            os.environ["OUTRIDER_INSTRUCTION_SET"] = name
            engines[name] = LLM(MODEL, quantization=quantization, enable_prefix_caching=False)
        for work, sizes in {"prefill": (512, 1), "decode": (1, 24)}.items():
            runs = [{name: rate(llm, *sizes) for name, llm in engines.items()} for _ in range(5)]
            ratios = (f"{name} {median(x[name] / x['avx2'] for x in runs):.2f}" for name in engines)
            print(f"{work}, {quantization}: {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
