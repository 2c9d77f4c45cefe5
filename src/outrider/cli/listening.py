"""The flags that `serve` and `route` share."""

import json
import os
from typing import Annotated

from typer import Option

from outrider.validation import checked

Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")]
ApiKeys = Annotated[
    list[str] | None,
    Option(help="Require this key. Repeatable. Unset: $OUTRIDER_API_KEY or $VLLM_API_KEY."),
]
Origins = Annotated[
    list[str] | None, Option(help="Let web pages from this origin call the API. Repeatable.")
]
ShutdownTimeout = Annotated[
    int, Option(min=0, help="Seconds that requests have to finish after SIGTERM.")
]
AccessLog = Annotated[bool, Option(help="Log a line for each request.")]


def read_api_keys(given: list[str] | None) -> list[str]:
    # Not left to Typer, which would make a key of each word of a passphrase.
    inherited = os.environ.get("OUTRIDER_API_KEY") or os.environ.get("VLLM_API_KEY")
    keys = given or ([inherited.strip()] if inherited else [])
    if "" in keys:
        raise ValueError("--api-key: it is empty; give a key, or leave the flag out")
    return keys


def read_origins(given: list[str] | None) -> list[str]:
    """Each is one origin, or vLLM's JSON list of them."""
    origins = []
    for each in given or ():
        try:
            origins += checked("--allowed-origins", json.loads(each), list[str])
        except json.JSONDecodeError:
            origins.append(each)
    return origins
