"""`outrider serve`"""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from outrider.cli.flags import with_flags
from outrider.options import EngineOptions
from outrider.server.settings import ReasoningFormatName, ServerSettings, ToolFormatName
from outrider.validation import checked


@with_flags
def serve(
    options: EngineOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = ServerSettings.host,
    port: Annotated[
        int, Option(min=0, max=65535, help="0 picks a free one.")
    ] = ServerSettings.port,
    api_key: Annotated[
        list[str] | None,
        Option(help="Require this key. Repeatable. Unset: $OUTRIDER_API_KEY or $VLLM_API_KEY."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name in the API. Repeatable. Unset: MODEL.")
    ] = None,
    chat_template: Annotated[
        str | None, Option(help="A Jinja file, or its text, in place of the model's template.")
    ] = None,
    tool_call_parser: Annotated[
        ToolFormatName | None, Option(help="How tool calls are written. Unset: from the template.")
    ] = None,
    reasoning_parser: Annotated[
        ReasoningFormatName | None,
        Option(help="Whether <think> marks reasoning. Unset: if the template has it."),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, Option(help="Let web pages from this origin call the API. Repeatable.")
    ] = None,
    max_waiting_requests: Annotated[
        int, Option(min=0, help="Completions that may queue for a seat; more get a 429.")
    ] = ServerSettings.max_waiting_requests,
    shutdown_timeout: Annotated[
        int, Option(min=0, help="Seconds that requests have to finish after SIGTERM.")
    ] = ServerSettings.shutdown_timeout,
    access_log: Annotated[bool, Option(help="Log a line for each request.")] = True,
    # It is always on. The flag is here so that a command line written for vLLM runs.
    enable_auto_tool_choice: Annotated[bool, Option(hidden=True)] = True,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    api_keys = api_key or _key_in_environment()
    if "" in api_keys:
        raise ValueError("--api-key: it is empty; give a key, or leave the flag out")
    settings = ServerSettings(
        host=host,
        port=port,
        api_keys=api_keys,
        served_model_names=served_model_name or [],
        chat_template=chat_template and _read_template(chat_template),
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        allowed_origins=[origin for given in allowed_origins or () for origin in _origins(given)],
        max_waiting_requests=max_waiting_requests,
        shutdown_timeout=shutdown_timeout,
        access_log=access_log,
    )

    from outrider.server.run import run  # slow, so after the checks

    run(options, settings)


def _key_in_environment() -> list[str]:
    """Not left to Typer, which would make a key of each word of a passphrase."""
    key = os.environ.get("OUTRIDER_API_KEY") or os.environ.get("VLLM_API_KEY")
    return [key.strip()] if key else []


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8")
    except OSError as error:
        raise ValueError(f"--chat-template: cannot read {given}: {error.strerror}") from None


def _origins(given: str) -> list[str]:
    """One origin, or vLLM's JSON list of them."""
    try:
        return checked("--allowed-origins", json.loads(given), list[str])
    except json.JSONDecodeError:
        return [given]
