"""Outrider and llama.cpp behind one interface. Both are driven through their Python APIs."""

import ctypes
import itertools
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from hybrid_gguf import SHAPES, write_hybrid
from moe_gguf import write_experts
from outrider import LLM, SamplingParams
from to_gguf import write_gguf

THREADS = 2
FILES = Path(__file__).parent.parent / "build" / "benchmarks"
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERT_LAYERS = 4


def model_name(size: str) -> str:
    return GRANITE if size == "granite" else f"HuggingFaceTB/SmolLM2-{size}-Instruct"


class Outrider:
    def __init__(self, size: str | Path, quantization: str | None = "int8", **options: Any) -> None:
        """`size` may be a GGUF file instead."""
        self.llm = LLM(
            size if isinstance(size, Path) else model_name(size),
            quantization=quantization,
            device="cpu",
            num_threads=THREADS,
            **options,
        )

    def _run(self, prompts: list[list[int]], **params: Any) -> tuple[int, float]:
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        settings = SamplingParams(**{"temperature": 0, "seed": 0} | params)
        started = time.perf_counter()
        results = self.llm.generate(given, settings, use_tqdm=False)
        seconds = time.perf_counter() - started
        return sum(len(result.outputs[0].token_ids) for result in results), seconds

    def prefill_rate(self, prompt: list[int]) -> float:
        """The prompt must be new to it."""
        return len(prompt) / self._run([prompt], max_tokens=1)[1]

    def decode_rate(self, prompts: list[list[int]], tokens: int, **params: Any) -> float:
        """With the prompts cached, a run to the first token is taken from a run to the last."""
        self._run(prompts, max_tokens=1)
        first_tokens, first_seconds = self._run(prompts, max_tokens=1)
        count, seconds = self._run(prompts, max_tokens=tokens, **{"ignore_eos": True} | params)
        return (count - first_tokens) / (seconds - first_seconds)

    def logprobs(self, tokens: list[int]) -> list[float]:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [result] = self.llm.generate({"prompt_token_ids": tokens}, params)
        return [row[token].logprob for token, row in zip(tokens, result.prompt_logprobs) if row]


def gguf_file(size: str, quantization: str) -> Path:
    """`size` may be "granite", or, for random weights, "experts" or a hybrid. `quantization` is
    Outrider's name or llama.cpp's."""
    FILES.mkdir(parents=True, exist_ok=True)
    kind = GGUF_TYPES.get(quantization, quantization)
    half, path = (FILES / f"{size}-{each}.gguf" for each in ("F16", kind))
    partial = path.with_suffix(".partial")
    if path.exists():
        return path
    if size == "experts":
        write_experts(partial, kind, EXPERT_LAYERS)
        return partial.rename(path)
    if size in SHAPES:
        write_hybrid(partial, SHAPES[size], kind)
        return partial.rename(path)
    if not half.exists():
        write_gguf(model_name(size), partial)
        partial.rename(half)
    if not path.exists():
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if kind.startswith(("IQ1", "IQ2", "IQ3_X")):
            params.imatrix = _even_importance(half)
        llama_cpp._logger.set_verbose(False)
        if llama_cpp.llama_model_quantize(bytes(half), bytes(partial), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantise {half}")
        partial.rename(path)
    return path


def _even_importance(path: Path) -> Any:
    """llama.cpp makes its smallest types only with an importance matrix. This one says nothing."""
    tensors = [each for each in gguf.GGUFReader(path).tensors if len(each.shape) > 1]
    entries = (llama_cpp.llama_model_imatrix_data * (len(tensors) + 1))()
    for entry, tensor in zip(entries, tensors):
        count = int(tensor.n_elements // tensor.shape[1])
        entry.name, entry.size = tensor.name.encode(), count
        entry.data = (ctypes.c_float * count)(*[1] * count)
    return entries


class LlamaCpp:
    def __init__(
        self, size: str, quantization: str = "int8", lookup: bool = False, **options: Any
    ) -> None:
        self.path = gguf_file(size, quantization)
        settings = {"n_ctx": 1024, "flash_attn": True, "use_mmap": False} | options
        if lookup:
            settings["draft_model"] = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=7)
        self.llama = llama_cpp.Llama(
            str(self.path), n_threads=THREADS, n_threads_batch=THREADS, verbose=False, **settings
        )

    def prefill_rate(self, prompt: list[int]) -> float:
        self.llama.reset()
        started = time.perf_counter()
        self.llama.eval(prompt)
        return len(prompt) / (time.perf_counter() - started)

    def decode_rate(self, prompts: list[list[int]], tokens: int, ignore_eos: bool = True) -> float:
        """Greedy. Its prompt stays cached from one call to the next."""
        [prompt] = prompts
        stream = self.llama.generate(prompt, temp=0, repeat_penalty=1.0)
        next(stream)
        started, count = time.perf_counter(), 0
        for token in itertools.islice(stream, tokens - 1):
            count += 1
            if token == self.llama.token_eos() and not ignore_eos:
                break
        return count / (time.perf_counter() - started)

    def feed_rate(self, tokens: list[int]) -> float:
        """Decoding with no sampling: it is given one token at a time."""
        self.llama.reset()
        started = time.perf_counter()
        for token in tokens:
            self.llama.eval([token])
        return len(tokens) / (time.perf_counter() - started)

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Needs `logits_all`."""
        self.llama.reset()
        self.llama.eval(tokens)
        rows = self.llama.logits_to_logprobs(self.llama.scores[: len(tokens) - 1])
        return rows[np.arange(len(tokens) - 1), tokens[1:]].tolist()
