"""Prompts from a JSON Lines file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.sampling_params import SamplingParams
from outrider.validation import Count, checked

CONTENT_KEYS = {"prompt": str, "messages": list[dict[str, Any]], "prompt_token_ids": list[Count]}


@dataclass
class Job:
    origin: str  # where it came from, for errors
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_token_ids: list[int] | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # copied to the output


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
        return Job(origin, prompt=row) if isinstance(row, str) else _from_object(row, origin)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{origin}: not valid JSON ({error.msg}, column {error.colno}); "
            'each line must be one object, such as {"prompt": "Hello"}'
        ) from None
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def _from_object(row: Any, origin: str) -> Job:
    given = [key for key in CONTENT_KEYS if isinstance(row, dict) and row.get(key) is not None]
    if len(given) != 1:
        raise ValueError(f"expected an object with exactly one of {', '.join(CONTENT_KEYS)}")
    [key] = given
    job = Job(origin, **{key: checked(key, row[key], CONTENT_KEYS[key])})
    for name, value in row.items():
        if name in SamplingParams.__struct_fields__:
            job.sampling |= {} if value is None else {name: value}
        elif name not in CONTENT_KEYS:
            job.extras[name] = value
    SamplingParams(max_tokens=None).replace(**job.sampling)
    return job
