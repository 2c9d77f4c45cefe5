"""An LLM inference engine in which speculative decoding survives pipeline parallelism."""

from typing import TYPE_CHECKING, Any

from outrider.errors import StageError
from outrider.outputs import CompletionOutput, Logprob, RequestOutput, Stats
from outrider.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from outrider.engine.async_llm import AsyncLLM
    from outrider.engine.llm import LLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StageError",
    "Stats",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    # Importing the engine takes seconds, which `--help` and stage processes should not pay.
    if name == "LLM":
        from outrider.engine.llm import LLM

        return LLM
    if name == "AsyncLLM":
        from outrider.engine.async_llm import AsyncLLM

        return AsyncLLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
