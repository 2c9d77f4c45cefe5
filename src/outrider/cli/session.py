"""What `generate` and `chat` share: an engine that prints as it goes."""

import sys
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

from outrider.config.options import EngineOptions
from outrider.core.request import Request
from outrider.engine.engine import Engine
from outrider.sampling_params import SamplingParams


class Session:
    def __init__(self, options: EngineOptions) -> None:
        self.engine = Engine(options)
        self.close = self.engine.close

    def params(self, given: dict[str, Any]) -> SamplingParams:
        """Unlike a script, a person at a terminal expects the reply to run to its end."""
        generation = self.engine.generation
        unset = {"max_tokens": generation.max_new_tokens}
        return generation.sampling_params().replace(**unset | given)

    def stream(self, request: Request) -> None:
        with closing(self.run([request])) as steps:
            for _ in steps:
                if request.transcript:
                    print(request.transcript.read(), end="", flush=True)
                if request.finish_reason:
                    print(flush=True)

    def run(self, requests: list[Request]) -> Generator[list[Request], None, None]:
        """Yields after each step, and ends by reporting the speed on stderr."""
        stats = self.engine.scheduler.stats
        drafted, accepted = stats.draft_tokens, stats.accepted_tokens
        started, first_token = time.perf_counter(), None
        with closing(self.engine.run(requests)) as steps:
            for grown in steps:
                if grown and first_token is None:
                    first_token = time.perf_counter()
                yield grown
        for request in requests:
            if request.finish_reason == "error":
                print(f"warning: a reply was cut short: {request.stop_reason}", file=sys.stderr)
            elif request.length == self.engine.capacity.context:
                print("warning: a reply was cut short by max_model_len", file=sys.stderr)
        ended, tokens = time.perf_counter(), sum(each.num_generated for each in requests)
        assert first_token is not None
        if len(requests) == 1 and tokens > 1:
            rate = (tokens - 1) / (ended - first_token)
        else:
            rate = tokens / (ended - started)
        summary = f"{tokens} tokens, {rate:.1f} tok/s; first token in {first_token - started:.2f} s"
        if self.engine.options.speculative_config:
            drafted, accepted = stats.draft_tokens - drafted, stats.accepted_tokens - accepted
            summary += f"; accepted {accepted} of {drafted} drafts"
        print(f"[{summary}]", file=sys.stderr)
