"""`outrider serve`"""

import json
from typing import Annotated, Any

from typer import Option

from outrider.cli import listening
from outrider.cli.flags import starting, with_flags
from outrider.config.chat import ReasoningFormatName, ToolFormatName
from outrider.config.options import EngineOptions
from outrider.server.settings import ServerSettings
from outrider.validation import checked, choices_of, user_path


def _parser(what: str, names: object) -> Any:
    listed = ", ".join(choices_of(names))
    return Option(help=f"{what} Unset: from the template. One of: {listed}.", metavar="NAME")


@with_flags
def serve(
    options: EngineOptions,
    host: listening.Host = ServerSettings.host,
    port: listening.Port = ServerSettings.port,
    api_key: listening.ApiKeys = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name in the API. Repeatable. Unset: MODEL.")
    ] = None,
    chat_template: Annotated[
        str | None, Option(help="A Jinja file, or its text, in place of the model's template.")
    ] = None,
    tool_call_parser: Annotated[
        ToolFormatName | None, _parser("How calls are written.", ToolFormatName)
    ] = None,
    reasoning_parser: Annotated[
        ReasoningFormatName | None, _parser("How thoughts are marked.", ReasoningFormatName)
    ] = None,
    default_chat_template_kwargs: Annotated[
        str,
        Option(
            metavar="JSON",
            show_default=False,
            help="Template variables, unless a request sets them.",
        ),
    ] = "{}",
    ssl_keyfile: Annotated[str | None, Option(metavar="PATH", help="For HTTPS.")] = None,
    ssl_certfile: Annotated[str | None, Option(metavar="PATH", help="For HTTPS.")] = None,
    allowed_origins: listening.Origins = None,
    max_waiting_requests: Annotated[
        int, Option(min=0, help="Completions that may queue for a slot; more get a 429.")
    ] = ServerSettings.max_waiting_requests,
    shutdown_timeout: listening.ShutdownTimeout = ServerSettings.shutdown_timeout,
    access_log: listening.AccessLog = True,
    # It is always on. The flag is here so that a command line written for vLLM runs.
    enable_auto_tool_choice: Annotated[bool, Option(hidden=True)] = True,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs, with a chat page."""
    settings = ServerSettings(
        host=host,
        port=port,
        api_keys=listening.read_api_keys(api_key),
        served_model_names=served_model_name or [],
        chat_template=chat_template and _read_template(chat_template),
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        allowed_origins=listening.read_origins(allowed_origins),
        max_waiting_requests=max_waiting_requests,
        shutdown_timeout=shutdown_timeout,
        access_log=access_log,
        chat_template_kwargs=_read_variables(default_chat_template_kwargs),
        ssl_keyfile=ssl_keyfile and str(user_path(ssl_keyfile)),
        ssl_certfile=ssl_certfile and str(user_path(ssl_certfile)),
    )

    from outrider.server.run import run  # slow, so after the checks

    run(starting(options), settings)


def _read_variables(given: str) -> dict[str, object]:
    try:
        return checked("--default-chat-template-kwargs", json.loads(given), dict)
    except json.JSONDecodeError as error:
        raise ValueError(f"--default-chat-template-kwargs: it is not JSON: {error}") from None


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return user_path(given).read_text(encoding="utf-8")
    except OSError as error:
        raise ValueError(f"--chat-template: cannot read {given}: {error.strerror}") from None
