"""The folder that a model is packed into. It looks whole only once it is."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outrider.loading.origin import MANIFEST, UNFINISHED


def check_output(output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise ValueError(f"--output: {output} is a file; name a new folder")
    if output.exists() and any(path.name != UNFINISHED for path in output.iterdir()):
        raise ValueError(f"--output: {output} is not empty; choose a new folder")


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yields a folder to write to, whose files then move into `output`, the manifest last."""
    check_output(output)
    staging, is_new = output / UNFINISHED, not output.exists()
    staging.mkdir(parents=True, exist_ok=True)
    with _opened(output) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"--output: another process is packing into {output}") from None
        try:
            shutil.rmtree(staging)  # what a killed pack has left
            staging.mkdir()
            yield staging
        except BaseException:
            shutil.rmtree(staging)
            if is_new and not any(output.iterdir()):
                output.rmdir()
            raise
        for path in staging.rglob("*"):
            with _opened(path) as file:
                os.fsync(file)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST):
            path.replace(output / path.name)
        staging.rmdir()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
