"""Prompts from the command line or a JSON Lines file, and their tokens."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.config.kv_transfer import Salt
from outrider.config.options import EngineOptions
from outrider.sampling_params import SamplingParams
from outrider.server.fields import ALIASES, UNSUPPORTED, settled
from outrider.validation import Count, checked

if TYPE_CHECKING:
    from outrider.engine.chat.dialect import Dialect

CONTENT_KEYS = {"prompt": str, "messages": list[dict[str, Any]], "prompt_token_ids": list[Count]}
CHAT_FIELDS = {
    *("tool_choice", "parallel_tool_calls", "reasoning_effort", "response_format", "json_schema"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("add_generation_prompt", "continue_final_message", "grammar", "verbosity"),
}
IF_OBJECTS = ("thinking", "reasoning")  # as text, they are a dataset's columns
ONLY_IN_REQUESTS = {"truncate_prompt_tokens", "include_stop_str_in_output", "add_special_tokens"}
# Any other key is the user's own, and is copied. So are these, which datasets have too.
ORDINARY_WORDS = {
    *("audio", "background", "container", "conversation", "functions", "modalities", "suffix")
}
FIELDS = {
    *(*CONTENT_KEYS, *SamplingParams.__struct_fields__, *CHAT_FIELDS, *ALIASES, *UNSUPPORTED),
    *("system", "cache_salt", "tools", "chat_template_kwargs"),
    *("max_completion_tokens", "top_logprobs", *ONLY_IN_REQUESTS),
} - ORDINARY_WORDS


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
    chat: dict[str, Any] = field(default_factory=dict)  # read as the server reads them
    request: dict[str, Any] | None = None  # a row in OpenAI's batch format
    row: int = 0
    source: bytes = b""  # as it was given
    error: str | None = None

    def conversation(self, system: str | None) -> list[dict[str, Any]]:
        messages = (
            [{"role": "user", "content": self.prompt}] if self.messages is None else self.messages
        )
        system = system if self.system is None else self.system
        if system is not None and all(message.get("role") != "system" for message in messages):
            return [{"role": "system", "content": system}, *messages]
        return messages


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
        return dialect.encode(job.conversation(system), **job.variables).token_ids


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
    """Refuses the file if any row is bad."""
    jobs = list(each_job(path))
    for job in jobs:
        if job.error or job.request:
            raise ValueError(
                f"{job.origin}: {job.error or 'only `generate` takes a batch request'}"
            )
    return jobs


def each_job(path: Path) -> Iterator[Job]:
    """A row at a time. A bad one has its `error`."""
    job = None
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                job = Job(f"{path}, line {number}", row=number, source=line)
                try:
                    _parse(line, job)
                except (ValueError, RecursionError) as error:
                    job.error = str(error)
                yield job
    if job is None:
        raise ValueError(f"{path} holds no prompts")


def _parse(line: bytes, job: Job) -> None:
    try:
        row = json.loads(line.decode())
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not UTF-8 (see byte {error.start}); save the file as that"
        ) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg}, column {error.colno}); "
            'each line must be one object, such as {"prompt": "Hello"}'
        ) from None
    match row:
        case str():
            job.prompt = row
        case {"custom_id": _, "body": _} | {"url": str(), "body": dict()}:
            job.request = row
        case _:
            _read_object(row, job)


def _read_object(row: Any, job: Job) -> None:
    if isinstance(row, dict):
        job.extras = {k: v for k, v in row.items() if v is not None and k not in FIELDS}
    given = [key for key in CONTENT_KEYS if isinstance(row, dict) and row.get(key) is not None]
    if len(given) != 1:
        raise ValueError(f"expected an object with exactly one of {', '.join(CONTENT_KEYS)}")
    setattr(job, key := given[0], checked(key, row[key], CONTENT_KEYS[key]))
    fields = settled({name: value for name, value in row.items() if name in FIELDS})
    if refused := ONLY_IN_REQUESTS & fields.keys():
        raise ValueError(f"{min(refused)}: only a row in OpenAI's batch format can have it")
    job.chat = {
        name: job.extras.pop(name) for name in IF_OBJECTS if isinstance(row.get(name), dict)
    }
    if (budget := job.chat.get("thinking", {}).get("budget_tokens")) is not None:
        fields["thinking_token_budget"] = budget
    if isinstance(pairs := fields.get("logit_bias"), list):
        fields["logit_bias"] = dict(checked("logit_bias", pairs, list[tuple[Count, float]]))
    alternatives = fields.pop("top_logprobs", 0)
    if isinstance(wanted := fields.get("logprobs"), bool):  # as a chat request has it
        fields["logprobs"] = alternatives if wanted else None
    if (predicted := fields.pop("prediction", None)) is not None:  # which may be a dataset's column
        job.extras["prediction"] = predicted
        text = predicted.get("content") if isinstance(predicted, dict) else predicted
        fields |= {"prediction": text} if isinstance(text, str) else {}
    for name, value in fields.items():
        if name in SamplingParams.__struct_fields__ or name == "max_completion_tokens":
            job.sampling[name.replace("completion_", "")] = (
                None if value == -1 and name in ("max_tokens", "thinking_token_budget") else value
            )
        elif name in CHAT_FIELDS:
            job.chat[name] = value
        elif name == "system":
            job.system = checked(name, value, str)
        elif name == "cache_salt":
            job.cache_salt = checked(name, value, Salt)
        elif name == "tools":
            job.variables[name] = checked(name, value, list[dict[str, Any]])
        elif name == "chat_template_kwargs":
            job.variables |= checked(name, value, dict[str, Any])
    SamplingParams(max_tokens=None).replace(**job.sampling)
