"""What `generate` and `chat` share: an engine, and a report of its speed."""

import logging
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
        self._warnings: dict[str, None] = {}
        self._summary = ""

    def params(self, given: dict[str, Any]) -> SamplingParams:
        """Unlike a script, a person at a terminal expects the reply to run to its end."""
        generation = self.engine.generation
        unset = {"max_tokens": generation.max_new_tokens}
        return generation.sampling_params().replace(**unset | given)

    def run(self, requests: list[Request]) -> Generator[list[Request], None, None]:
        """Yields after each step. `report` then tells of it."""
        stats = self.engine.scheduler.stats
        before = stats.generated_tokens, stats.draft_tokens, stats.accepted_tokens
        started, first_token, ended = time.perf_counter(), 0.0, 0
        self._warnings, self._summary = {}, ""
        with closing(self.engine.run(requests)) as steps:
            for grown in steps:
                first_token = first_token or (time.perf_counter() if grown else 0.0)
                for request in filter(lambda each: each.finish_reason, grown):
                    ended += 1
                    if request.finish_reason == "error":
                        self._warnings[f"a reply was cut short: {request.stop_reason}"] = None
                    elif request.length == self.engine.capacity.context:
                        self._warnings["a reply was cut short by max_model_len"] = None
                yield grown
        now = stats.generated_tokens, stats.draft_tokens, stats.accepted_tokens
        tokens, drafted, accepted = (a - b for a, b in zip(now, before))
        is_one = ended == 1 and tokens > 1
        rate = (tokens - is_one) / (time.perf_counter() - (first_token if is_one else started))
        if tokens:
            self._summary = (
                f"{tokens} tokens, {rate:.1f} tok/s; first token in {first_token - started:.2f} s"
            )
            self._summary += f"; accepted {accepted} of {drafted} drafts" * bool(drafted)

    def report(self) -> None:
        for each in self._warnings:
            print(f"warning: {each}", file=sys.stderr)
        if self._summary and logging.getLogger("outrider").level <= logging.INFO:
            print(f"[{self._summary}]", file=sys.stderr)
