"""A folder with a file for each entry, which several processes may share."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from outrider.config.kv_transfer import StoreSettings
from outrider.kv_transfer.connector import Connector
from outrider.kv_transfer.digests import cache_folder
from outrider.validation import Positive, user_path

ENTRY = re.compile(r"[0-9a-f]{64}\.kv")  # nothing else in the folder is counted or removed
FILE_BLOCK = 4096
KEPT_SHARE = 0.9  # eviction lists the whole folder, so it makes room for many entries at once


class DiskSettings(StoreSettings, kw_only=True):
    path: str | None = None
    max_bytes: Positive = 10 << 30


class DiskConnector(Connector):
    """A file's modification time is that of its last use. Readers take no lock. Writers take
    turns, and keep a running total that may be too high but never too low."""

    def __init__(self, config: dict[str, Any]) -> None:
        settings = DiskSettings.read(config)
        given = user_path(settings.path) if settings.path else cache_folder() / "kv"
        self._folder, self._cap = given.absolute(), settings.max_bytes
        self.max_bytes = self._cap * KEPT_SHARE  # what an eviction spares

    def has(self, keys: list[str]) -> list[bool]:
        return [_touch(self._path(key)) for key in keys]

    def get(self, keys: list[str]) -> list[bytes | None]:
        return [_read(self._path(key)) for key in keys]

    def put(self, entries: dict[str, bytes]) -> None:
        # One name serves all writers, so whatever a killed one left is overwritten by the next.
        incoming = self._folder / "outrider.incoming"
        with self._ledger() as ledger:
            total = _read_total(ledger)
            for key, entry in entries.items():
                if (size := _on_disk(len(entry))) > self._cap:
                    raise OSError(f"an entry of {size} bytes is over max_bytes")
                if total is None or total + size > self._cap:
                    total = self._make_room(size)
                total += size
                os.pwrite(ledger, _spell(total), 0)
                incoming.write_bytes(entry)
                incoming.replace(self._path(key))

    def delete(self, keys: list[str]) -> None:
        for key in keys:
            self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.kv"

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        """The file that holds the total, locked. The lock ends with its holder's process."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # entries give prompts away
        ledger = os.open(self._folder / "outrider.total", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # a fork may have a copy of the descriptor
            os.close(ledger)

    def _make_room(self, size: int) -> int:
        """Removes the least recently used entries. Returns the true total of the rest."""
        files = []
        for file in os.scandir(self._folder):
            if ENTRY.fullmatch(file.name):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    files.append((status.st_mtime_ns, _on_disk(status.st_size), file.name))
        total = sum(length for _, length, _ in files)
        for _, length, name in sorted(files):
            if total + size <= self._cap * KEPT_SHARE:
                break
            (self._folder / name).unlink(missing_ok=True)
            total -= length
        return total


def _touch(path: Path) -> bool:
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    except OSError:  # a consumer may have leave only to read
        path.stat()
    return True


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except FileNotFoundError:
        return None
    with suppress(OSError):
        os.utime(path)
    return entry


def _on_disk(size: int) -> int:
    return size + -size % FILE_BLOCK


def _spell(total: int) -> bytes:
    """Twice, so that damage shows."""
    return b"%020d\n" % total * 2


def _read_total(ledger: int) -> int | None:
    text = os.pread(ledger, len(_spell(0)), 0)
    digits = text.partition(b"\n")[0]
    return int(digits) if digits.isdigit() and text == _spell(int(digits)) else None
