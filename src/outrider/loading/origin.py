"""Where a model's files are: in a folder, or on the Hugging Face hub."""

import hashlib
import re
from http import HTTPStatus
from pathlib import Path

import msgspec
from huggingface_hub import errors, get_session, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)

from outrider.validation import user_path

# The end of the name of one part of a split GGUF file
PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
HUB_TIMEOUT_SECONDS = 60
READS_AT_A_TIME = 8  # of headers
LFS_POINTER = b"version https://git-lfs"
SAMPLES, SAMPLE_BYTES = 64, 1 << 18  # of a weight file; hashing it whole would take minutes


class Origin(msgspec.Struct, frozen=True):
    """Files are named relative to it, so each machine can find them in its own way."""

    name: str  # a hub name, or the path of a folder or a GGUF file
    revision: str | None = None  # the hub's commit; None for a path

    def on_this_machine(self, model: str) -> "Origin":
        """`model` is what this machine was given. A hub name keeps the commit, if there is one."""
        name, _ = split_tag(model)
        if (path := user_path(name)).exists():
            return Origin(str(path.absolute()))
        if self.revision is None:
            raise ValueError(
                f"there is no folder {name!r}; node 0 reads the model from its disk, so every "
                "node needs a copy of the files that it runs"
            )
        return Origin(name, self.revision)

    def find(self, file: str) -> Path | None:
        """Downloads nothing."""
        if self.revision:
            cached = try_to_load_from_cache(self.name, file, revision=self.revision)
            return Path(cached) if isinstance(cached, str) else None
        root = Path(self.name)
        if root.is_file():  # whose name may differ from node 0's
            part = PART.search(file)
            path = root.with_name(PART.sub(part[0], root.name)) if part else root
        else:
            path = root / file
        return path if path.is_file() else None

    def fetch(self, file: str) -> Path | None:
        if (path := self.find(file)) or not self.revision:
            return path
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.EntryNotFoundError:
            return None

    def read(self, file: str, size: int, start: int = 0) -> bytes | None:
        """Up to `size` bytes. A file on the hub is not downloaded for that."""
        if path := self.find(file):
            with path.open("rb") as opened:
                opened.seek(start)
                return opened.read(size)
        if not self.revision:
            return None
        try:
            response = get_session().get(
                hf_hub_url(self.name, file, revision=self.revision),
                headers=build_hf_headers() | {"range": f"bytes={start}-{start + size - 1}"},
                timeout=HUB_TIMEOUT_SECONDS,
            )
            hf_raise_for_status(response)
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            raise ValueError(f"the hub did not provide {file} of {self.name}: {error}") from error
        is_whole = response.status_code != HTTPStatus.PARTIAL_CONTENT  # a server may ignore ranges
        return response.content[start : start + size] if is_whole else response.content

    def describe(self, file: str) -> str:
        return str(self.find(file) or f"{self.name}/{file}")


def sampled_digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            file.seek(offset)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def refuse_pointer(start: bytes, path: str) -> None:
    if start.startswith(LFS_POINTER):
        raise ValueError(f"{path} is only a Git LFS pointer; run `git lfs pull` there")


def split_tag(model: str) -> tuple[str, str | None]:
    """NAME:Q4_K_M names one of a repository's GGUF files."""
    name, _, tag = model.rpartition(":")
    return (name, tag) if name and tag and not user_path(model).exists() else (model, None)
