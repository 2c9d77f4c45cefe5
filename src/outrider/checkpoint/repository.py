"""A model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from outrider.checkpoint.origin import Origin

SETTINGS_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]


class _NoProgress(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})


class Repository:
    """Fetches the small files at once, and others only by name: a repository may hold several
    copies of the weights."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        if self.folder.is_file():
            raise ValueError(f"{name} is a file; give the folder that holds config.json")
        if not self.is_local:
            self.folder = self._download_settings(revision)
        self.origin = (
            Origin(str(self.folder.absolute())) if self.is_local else Origin(name, self.folder.name)
        )

    def _download_settings(self, revision: str | None) -> Path:
        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=revision,
                    allow_patterns=SETTINGS_FILES,
                    ignore_patterns=["*/*"],
                    tqdm_class=_NoProgress,
                )
            )
        except errors.HFValidationError:
            raise ValueError(f"there is no folder {self.name!r}") from None
        except OSError as error:
            raise ValueError(
                f"{self.name!r} is not a folder, and the hub did not provide it: {error}"
            ) from error

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content
