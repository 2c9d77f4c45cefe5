"""Where a model's files are: in a folder, or on the Hugging Face hub."""

import difflib
import hashlib
import re
from pathlib import Path

import msgspec

from outrider.validation import user_path

# The end of the name of one part of a split GGUF file
PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
MANIFEST, UNFINISHED = "packed.json", "unfinished-pack"  # of a packed model
ADAPTER_CONFIG = "adapter_config.json"
MARKS_OF_A_MODEL = ("config.json", ADAPTER_CONFIG, "*.gguf", "*/*.gguf", MANIFEST, UNFINISHED)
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
            from outrider.loading import hub

            return hub.find(self.name, self.revision, file)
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
        from outrider.loading import hub

        return hub.download(self.name, self.revision, file)

    def read(self, file: str, size: int, start: int = 0) -> bytes | None:
        """Up to `size` bytes. A file on the hub is not downloaded for that."""
        if path := self.find(file):
            with path.open("rb") as opened:
                opened.seek(start)
                return opened.read(size)
        if not self.revision:
            return None
        from outrider.loading import hub

        return hub.read(self.name, self.revision, file, size, start)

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


def is_on_disk(model: str) -> bool:
    """If not, it may be on the hub. What can be neither is refused."""
    if not model:  # which would mean the current folder
        raise ValueError("a model's name is empty; give a hub name, a folder or a .gguf file")
    name, _ = split_tag(model)
    if user_path(name).exists():
        return True
    if name.endswith(".gguf"):
        advice = _near_miss(name) or "; for one on the hub, give NAME:Q4_K_M"
        raise ValueError(f"there is no file {model!r}{advice}")
    is_slip = ".gg" in name and "/" not in name and _near_miss(name)
    if is_slip or not HUB_NAME.fullmatch(name):
        raise ValueError(f"there is no folder {model!r}{_near_miss(name)}")
    return False


def _near_miss(name: str) -> str:
    path = user_path(name)
    try:
        close = difflib.get_close_matches(
            path.name, [x.name for x in path.parent.iterdir()], 1, 0.7
        )
    except OSError:
        return ""
    return (
        f"; did you mean {name.rstrip('/').removesuffix(path.name) + close[0]!r}?" if close else ""
    )


def check_exists(model: str, revision: str | None = None) -> None:
    if not is_on_disk(model):
        from outrider.loading import hub

        hub.check_exists(split_tag(model)[0], revision)


def check_is_model(model: str, revision: str | None = None) -> None:
    """Only as far as the names of its files show."""
    check_exists(model, revision)
    folder = user_path(split_tag(model)[0])
    if folder.is_dir() and not any(any(folder.glob(mark)) for mark in MARKS_OF_A_MODEL):
        raise ValueError(f"{model} has no config.json and no GGUF file")


def split_tag(model: str) -> tuple[str, str | None]:
    """NAME:Q4_K_M names one of a repository's GGUF files."""
    name, _, tag = model.rpartition(":")
    return (name, tag) if name and tag and not user_path(model).exists() else (model, None)
