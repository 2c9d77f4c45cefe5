"""Prompts from the command line or a JSON Lines file, and their tokens."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.config.kv_transfer import Salt
from outrider.config.options import EngineOptions
from outrider.sampling_params import SamplingParams
from outrider.validation import Count, checked

if TYPE_CHECKING:
    from outrider.engine.chat.dialect import Dialect

CONTENT_KEYS = {"prompt": str, "messages": list[dict[str, Any]], "prompt_token_ids": list[Count]}


@dataclass
class Job:
    origin: str  # where it came from, for errors
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_token_ids: list[int] | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    system: str | None = None
    cache_salt: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template
    extras: dict[str, Any] = field(default_factory=dict)  # copied to the output


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def encode_job(
    job: Job, dialect: "Dialect | None", raw: bool, system: str | None = None
) -> list[int]:
    if job.prompt_token_ids is not None:
        return job.prompt_token_ids
    with blaming(job.origin):
        if dialect is None:
            raise ValueError("text needs a tokenizer, but skip_tokenizer_init is set")
        if raw and job.prompt is not None:
            return dialect.tokenizer.encode(job.prompt)
        messages = job.messages if job.prompt is None else [{"role": "user", "content": job.prompt}]
        assert messages is not None
        system = system if job.system is None else job.system
        if system is not None and all(message.get("role") != "system" for message in messages):
            messages = [{"role": "system", "content": system}, *messages]
        return dialect.encode(messages, **job.variables).token_ids


def encode_jobs(jobs: list[Job], options: EngineOptions) -> list[list[int]]:
    """With no engine. A model that cannot chat takes them raw."""
    from outrider.engine.chat.dialect import Dialect  # slow
    from outrider.engine.tokenizer import open_tokenizer
    from outrider.loading.repository import Repository
    from outrider.runner.families import resolve_config

    tokenizer = open_tokenizer(repository := Repository.of(options), options)
    model_type = resolve_config(repository, options.hf_overrides or {})["model_type"]
    dialect = Dialect(tokenizer, model_type) if tokenizer else None
    return [encode_job(job, dialect, raw=not (dialect and dialect.can_chat)) for job in jobs]


def read_jobs(path: Path) -> list[Job]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (see byte {error.start}); save it as that") from None
    # Not splitlines(), which would also cut at separators that JSON strings may hold.
    lines = enumerate(text.split("\n"), start=1)
    jobs = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not jobs:
        raise ValueError(f"{path} holds no prompts")
    return jobs


def _parse(line: str, origin: str) -> Job:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{origin}: not valid JSON ({error.msg}, column {error.colno}); "
            'each line must be one object, such as {"prompt": "Hello"}'
        ) from None
    with blaming(origin):
        return Job(origin, prompt=row) if isinstance(row, str) else _from_object(row, origin)


def _from_object(row: Any, origin: str) -> Job:
    given = [key for key in CONTENT_KEYS if isinstance(row, dict) and row.get(key) is not None]
    if len(given) != 1:
        raise ValueError(f"expected an object with exactly one of {', '.join(CONTENT_KEYS)}")
    [key] = given
    job = Job(origin, **{key: checked(key, row[key], CONTENT_KEYS[key])})
    for name, value in row.items():
        if value is None or name in CONTENT_KEYS:
            continue
        if name in SamplingParams.__struct_fields__ or name == "max_completion_tokens":
            job.sampling[name.replace("completion_", "")] = value
        elif name == "system":
            job.system = checked(name, value, str)
        elif name == "cache_salt":
            job.cache_salt = checked(name, value, Salt)
        elif name == "tools":
            job.variables[name] = checked(name, value, list[dict[str, Any]])
        elif name == "chat_template_kwargs":
            job.variables |= checked(name, value, dict[str, Any])
        else:
            job.extras[name] = value
    SamplingParams(max_tokens=None).replace(**job.sampling)
    return job
