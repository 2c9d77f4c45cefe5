"""A model in one GGUF file, or in the parts of a split one."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from outrider.loading.gguf import blocks
from outrider.loading.gguf.header import read_header
from outrider.loading.gguf.metadata import GgufMetadata, sampling_defaults
from outrider.loading.gguf.names import GgufNames, declared_tensors
from outrider.loading.gguf.vocabulary import chat_template, read_vocabulary
from outrider.loading.index import Index, StoredTensor
from outrider.loading.origin import PART, READS_AT_A_TIME, Origin

logger = logging.getLogger("outrider")

DRAFTER = re.compile(r"(^|/)mtp-[^/]*$", re.IGNORECASE)  # as llama.cpp's converter names one
HEAD = re.compile(r"(^|/)(eagle3|dflash|dspark)-[^/]*$", re.IGNORECASE)  # kept beside its model


class GgufModel:
    """Reads the headers, once, and no weights."""

    def __init__(self, origin: Origin, file: str) -> None:
        self._origin = origin
        self.files = files = _parts(file)
        self.name = origin.describe(files[0])
        with ThreadPoolExecutor(READS_AT_A_TIME) as pool:
            headers = list(pool.map(lambda each: read_header(origin, each), files))
        metadata = headers[0].metadata
        if (count := metadata.get("split.count") or 1) != len(files):
            raise ValueError(
                f"{self.name} is one of {count} parts; their names must end in "
                f"-00001-of-{count:05}.gguf and so on"
            )
        self._marks = {file: header.mark for file, header in zip(files, headers)}
        self._tensors = {key: each for header in headers for key, each in header.tensors.items()}
        self.vocabulary = read_vocabulary(metadata, self.name)
        self.chat_template = chat_template(metadata)
        self.metadata = GgufMetadata(metadata, self._tensors, self._read_floats)
        generation = sampling_defaults(metadata) | {"eos_token_id": self.vocabulary.end_ids}
        self.settings = {"generation_config.json": generation}

    @property
    def dtype(self) -> str:
        """For what is not quantised. Norms and routers are float32 in every file."""
        types = {each.dtype for each in self._tensors.values()}
        if "bfloat16" in types:
            return "bfloat16"
        return "float32" if types <= {"float32", "float64", "int32", "int64"} else "float16"

    def index(self, names: GgufNames) -> Index:
        tensors, views = declared_tensors(self._tensors, names)
        return Index(self._origin, tensors, dict(self._marks), views=views)

    def note_requantized(self) -> None:
        types = Counter(str(each.dtype) for each in self._tensors.values())
        changes = [
            f"{count} tensors of {dtype} become {blocks.nearest_layout(dtype).bits}-bit"
            for dtype, count in sorted(types.items())
            if blocks.is_block_type(dtype) and dtype not in blocks.NATIVE
        ]
        if changes:
            logger.warning(
                "%s has types with no kernel, so %s. That takes more memory and adds a little "
                "error; the K and IQ types run as they are stored",
                self.name,
                ", ".join(changes),
            )

    def _read_floats(self, stored: StoredTensor) -> list[float]:
        if stored.dtype not in ("float32", "float16"):
            raise ValueError(f"{stored.key} has the unsupported type {stored.dtype}")
        size = blocks.stored_bytes(stored.dtype, stored.shape)
        data = self._origin.read(stored.file, size, stored.offset or 0)
        return np.frombuffer(data or b"", stored.dtype).tolist()


def _parts(file: str) -> list[str]:
    """Any part of a split file stands for them all."""
    if not (part := PART.search(file)):
        return [file]
    stem, count = file[: part.start()], max(int(part[2]), 1)
    return [f"{stem}-{number:05}-of-{part[2]}.gguf" for number in range(1, count + 1)]


def models_among(files: Iterable[str], drafters: bool = False) -> dict[str, str]:
    """A file of each GGUF model, or else of each MTP layer that comes apart from its model, by its
    name without the ending. A whole one goes before parts."""
    found = (name for name in files if name.endswith(".gguf") and not _is_accessory(name))
    found = (name for name in found if bool(DRAFTER.search(name)) == drafters)
    by_length = sorted(found, key=lambda name: (-len(name), name))
    return {PART.sub("", name).removesuffix(".gguf"): name for name in by_length}


def _is_accessory(file: str) -> bool:
    """Vision towers and importance matrices are published beside models, and macOS leaves a
    hidden twin of each file on foreign disks."""
    return bool(re.search(r"mmproj|(^|/)\._|(^|[./])imatrix[^/-]*\.gguf$", file, re.IGNORECASE))


def with_tag(models: dict[str, str], tag: str, loosely: bool = True) -> list[str]:
    """The tag is the end of a name, in any case: Q4_K_M, or as much more as tells models apart."""
    ending = re.escape(PART.sub("", tag).removesuffix(".gguf"))
    # Unsloth's UD-Q4_K_M is not the Q4_K_M beside it.
    for pattern in (rf"(^|(?<!-UD)[-./_]){ending}$", rf"[-./_]{ending}($|[-./])")[: 1 + loosely]:
        if found := [f for stem, f in models.items() if re.search(pattern, stem, re.IGNORECASE)]:
            return sorted([each for each in found if not HEAD.search(each)] or found)
    return []
