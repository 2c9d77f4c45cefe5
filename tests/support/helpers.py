"""Shorthands that the tests share."""

import itertools
import json
import time

from typer.testing import CliRunner

from outrider import LLM
from outrider.cli import app
from outrider.engine.scheduler import Scheduler

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}


def draft_model(folder, **settings):
    defaults = {"method": "draft_model", "num_speculative_tokens": 3, "adaptive": False}
    return defaults | {"model": str(folder)} | settings


def cpu_llm(folder, **options):
    """On one thread unless told otherwise: more would spin against the other test process."""
    defaults = {"device": "cpu", "kv_cache_memory_bytes": 64 << 20, "num_threads": 1}
    return LLM(folder, **defaults | options)


def as_prompts(*token_lists):
    return [{"prompt_token_ids": tokens} for tokens in token_lists]


def complete(llm, tokens, params):
    return llm.generate(as_prompts(tokens), params)[0].outputs[0]


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in remove} | changes))


def eagle3(folder, **settings):
    fixed = {"num_speculative_tokens": 3, "adaptive": False, "run_ahead": False}
    return {"method": "eagle3", "model": str(folder)} | fixed | settings


def on_results(monkeypatch, actions):
    """Calls each action just before the scheduler takes in that many more results."""
    apply, seen = Scheduler.apply, itertools.count(1)

    def act_first(*arguments):
        actions.get(next(seen), lambda: None)()
        return apply(*arguments)

    monkeypatch.setattr(Scheduler, "apply", act_first)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return outcome


def plan(folder, *arguments):
    return CliRunner().invoke(app, ["plan", str(folder), *arguments], catch_exceptions=False).stdout
