"""Names weights by their content. A file is read for that once, and not at every start."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from outrider.kv_transfer.entries import digest, seal, unseal
from outrider.loading.index import Index


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrider"


class WeightDigests:
    """A tensor stands for the files that it is in, so no partition changes its digest."""

    def __init__(self, index: Index | None) -> None:
        self._index = index
        self._files: dict[str, bytes] = {}

    def of(self, names: Iterable[str]) -> bytes:
        if (index := self._index) is None:
            return digest("random weights")
        files = index.files(names := list(names))
        for file in set(files) - self._files.keys():
            if (path := index.origin_of(file).fetch(file)) is None:
                raise ValueError(f"{index.origin.name} lacks {file}")
            self._files[file] = file_digest(path)
        found = digest(sorted(self._files[file] for file in files))
        if index.adapter is None:
            return found
        parts = sorted(part for name in names for part in index.parts(name).values())
        return digest(found, [index.tensors[part].factor for part in parts])


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        # Every copy or edit changes the ctime, even one that restores the size and the mtime.
        identity = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        key = digest(os.fsencode(path.resolve()), *identity).hex()
        note = cache_folder() / "digests" / key
        with suppress(OSError):
            if known := unseal(key, note.read_bytes()):
                return bytes(known)
        found = hashlib.file_digest(file, "sha256").digest()
    with suppress(OSError):  # without a note, the next start reads the file again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(seal(key, [found]))
    return found
