"""What an unfinished run keeps beside its output, so that it can be resumed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

VERSION = 1
FOLDER, STATE = "unfinished", "state.json"


class State(msgspec.Struct):
    version: int
    run: dict[str, Any]  # what has to be the same for the saved work to be of use
    seconds: float = 0.0
    held_out: list[list[int]] = []
    fitting_since: float | None = None


def check_output(output: Path) -> None:
    if not (output / FOLDER / STATE).exists() and output.exists() and any(output.iterdir()):
        raise ValueError(f"--output: {output} is not empty; choose a new folder")


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields where to write a file, which then appears whole or not at all."""
    partial = path.with_suffix(".partial")
    try:
        yield partial
        partial.replace(path)
    except Exception as error:  # each library has its own for a full disk
        with suppress(OSError):
            partial.unlink()
        raise OSError(
            f"{path} could not be written: {error}. If the disk is full, make room or lower "
            "--max-disk-gb; the same command then resumes"
        ) from None


class Workspace:
    """`seconds` runs on across resumed runs, but leaves out time whose work was not saved."""

    def __init__(self, output: Path, run: dict[str, Any], spent: float) -> None:
        check_output(output)
        self.folder = output / FOLDER
        self.checkpoint = self.folder / "checkpoint.pt"
        self._path = self.folder / STATE
        self.state = State(VERSION, run)
        if self._path.exists():
            self.state = msgspec.json.decode(self._path.read_bytes(), type=State)
            if (self.state.version, self.state.run) != (VERSION, run):
                raise ValueError(
                    f"--output: {output} holds an unfinished run for another model or other "
                    "prompts; repeat that command, or choose another folder"
                )
        self._origin = monotonic() - spent - self.state.seconds

    @property
    def seconds(self) -> float:
        return monotonic() - self._origin

    def save(self) -> None:
        self.state.seconds = self.seconds
        self.folder.mkdir(parents=True, exist_ok=True)
        with writing(self._path) as partial:
            partial.write_bytes(msgspec.json.encode(self.state))
