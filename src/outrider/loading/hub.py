"""The Hugging Face hub. Its client is slow to import, so only a model that is there imports it."""

from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import (
    errors,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
)
from huggingface_hub.utils.tqdm import tqdm

SETTINGS_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
TIMEOUT_SECONDS = 60
BUSY = (429, 500, 502, 503, 504)


class _NoProgress(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})


def download_settings(name: str, revision: str | None, offline: bool = False) -> Path:
    """The folder in the cache, which is named after the commit."""
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=SETTINGS_FILES,
                ignore_patterns=["*/*"],
                tqdm_class=_NoProgress,
                local_files_only=offline,
            )
        )
    except errors.HFValidationError:
        raise ValueError(f"there is no folder {name!r}") from None
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        if not (offline or isinstance(error, OSError)):  # such as a proxy that it cannot use
            with suppress(ValueError):
                return download_settings(name, revision, offline=True)
        raise ValueError(
            f"{name!r} is not a folder, and the hub did not provide it: {error}"
        ) from error


def check_exists(name: str, revision: str | None) -> None:
    """The hub is asked only about a name that is not in the cache."""
    try:
        download_settings(name, revision, offline=True)
    except ValueError:
        download_settings(name, revision)


def list_files(name: str, revision: str | None) -> list[str]:
    try:
        return list_repo_files(name, revision=revision)
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        raise ValueError(f"the hub did not list {name}: {error}") from error


def find(name: str, revision: str, file: str) -> Path | None:
    cached = try_to_load_from_cache(name, file, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def download(name: str, revision: str, file: str) -> Path | None:
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        if isinstance(error, errors.LocalEntryNotFoundError) and not _was_refused(error):
            return None  # offline, which leaves only what the cache has
        cause = error.__cause__ or error
        raise ValueError(f"the hub did not provide {file} of {name}: {cause}") from error


def _was_refused(error: Exception) -> bool:
    return isinstance(error.__cause__, errors.HfHubHTTPError)


def read(name: str, revision: str, file: str, size: int, start: int) -> bytes | None:
    try:
        response = http_backoff(  # which tries again after a busy server's answer
            "GET",
            hf_hub_url(name, file, revision=revision),
            headers=build_hf_headers() | {"range": f"bytes={start}-{start + size - 1}"},
            timeout=TIMEOUT_SECONDS,
            follow_redirects=True,
            retry_on_status_codes=BUSY,
        )
        hf_raise_for_status(response)
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        raise ValueError(f"the hub did not provide {file} of {name}: {error}") from error
    is_whole = response.status_code != HTTPStatus.PARTIAL_CONTENT  # a server may ignore ranges
    return response.content[start : start + size] if is_whole else response.content
