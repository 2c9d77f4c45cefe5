"""A file of results that a batch adds to, and resumes from."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import IO, Any

SYNC_SECONDS = 1.0  # so a power cut costs only that much
START = b'{"row": '


class ResultsFile:
    """Each line has a `key`: a digest of the command, and one of the row's text. So rows may be
    added, moved or mended between runs, and only those that are new, or had failed, are run."""

    def __init__(self, path: Path, command: object) -> None:
        self._command = _digest(json.dumps(command, sort_keys=True).encode())
        self._done: Counter[int] = Counter()
        self.num_skipped = 0
        self._file: IO[bytes] = path.open("a+b" if path.is_file() else "ab")
        self._synced_at = 0.0
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._file.readable() and self._read(path):
                self._drop_errors(path.resolve())
        except BlockingIOError:
            self._file.close()
            raise ValueError(f"--output: another run is writing to {path}") from None
        except ValueError:
            self._file.close()
            raise

    def has(self, source: bytes) -> bool:
        """Asked once for each row, so rows that are alike are each run once."""
        if not self._done[key := int(_digest(source), 16)]:
            return False
        self._done[key] -= 1
        self.num_skipped += 1
        return True

    def write(self, row: int, source: bytes, result: dict[str, Any]) -> None:
        line = {"row": row, "key": f"{self._command}-{_digest(source)}"} | result
        self._file.write(as_line(line).encode() + b"\n")
        self._file.flush()
        if time.monotonic() > self._synced_at + SYNC_SECONDS:
            self._sync()

    def close(self) -> None:
        self._sync()
        self._file.close()

    def _sync(self) -> None:
        self._synced_at = time.monotonic()
        if self._file.seekable() and self._file.tell():
            os.fsync(self._file.fileno())

    def _drop_errors(self, path: Path) -> None:
        """Those rows are tried again, as the user may have followed the advice."""
        kept = (partial := path.with_name(f".{path.name}.partial")).open("wb")
        fcntl.flock(kept, fcntl.LOCK_EX)
        self._file.seek(0)
        kept.writelines(x for x in self._file if x.strip() and not json.loads(x).get("error"))
        kept.flush()
        os.fsync(kept.fileno())
        shutil.copymode(path, partial)
        partial.replace(path)
        self._file.close()
        self._file = kept

    def _read(self, path: Path) -> bool:
        """Returns whether any row has failed."""
        has_errors = False
        self._file.seek(whole := 0)
        for line in self._file:
            result = None
            try:
                result = json.loads(line)
                command, row = result["key"].split("-")
                key = int(row, 16)
            except (ValueError, TypeError, LookupError, AttributeError):
                if line.endswith(b"\n") and not line.strip():
                    whole += len(line)
                    continue
                is_cut = result is None and not line.endswith(b"\n")
                if not (is_cut and START.startswith(line.rstrip(b"\0")[: len(START)])):
                    raise ValueError(
                        f"--output: {path} holds something else; choose a new file"
                    ) from None
                self._file.truncate(whole)  # the run was killed in the middle of a line
                break
            if command != self._command:
                raise ValueError(
                    f"--output: {path} holds results for another model or other settings; repeat "
                    "that command, or choose a new file"
                )
            whole += len(line)
            self._done[key] += not result.get("error")
            has_errors |= bool(result.get("error"))
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
                break
        return has_errors


def as_line(result: dict[str, Any]) -> str:
    """Half a character, which a row's own keys may hold, stays an escape. NaN becomes null."""
    plain = json.loads(json.dumps(result), parse_constant=lambda _: None)
    return json.dumps(plain, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
