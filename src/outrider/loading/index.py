"""What a checkpoint stores, and where. It holds no data, and can be sent to another machine."""

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from outrider.loading.origin import Origin
from outrider.quant.schemes import Scheme

Shape = tuple[int, ...]

FLOAT_TYPES = ("float32", "bfloat16", "float16", "float64")
# What a quantised module may store in place of its "weight", and beside it
CODE_NAMES = ("weight", "qweight", "weight_packed")
COMPANION_NAMES = (
    *("scale", "weight_scale_inv", "weight_scale", "weight_zero_point", "weight_g_idx"),
    *("scales", "qzeros", "g_idx", "weight_shape", "input_scale", "input_zero_point"),
    *("keys", "values"),  # GGUF's halves of a latent's expansion
)


class StoredTensor(msgspec.Struct, array_like=True):
    file: str  # relative to the origin
    key: str
    shape: Shape = ()
    dtype: str | None = None  # None while its file is on another machine
    offset: int | None = None  # None in a pickle
    paired_heads: int = 0  # heads whose rows GGUF has interleaved for its RoPE


class FileMark(msgspec.Struct, array_like=True):
    """Tells whether a file is the one that was listed, and whole."""

    header_bytes: int
    header_checksum: int
    size: int

    def check(self, path: Path) -> None:
        with path.open("rb") as file:
            if zlib.crc32(file.read(self.header_bytes)) != self.header_checksum:
                raise ValueError(f"{path} differs from the file of that name that node 0 has")
        if (size := path.stat().st_size) < self.size:
            raise ValueError(
                f"{path} is damaged or incomplete: it has {size:,} bytes of {self.size:,}; "
                "download it again"
            )


class Index(msgspec.Struct):
    origin: Origin
    tensors: dict[str, StoredTensor]
    marks: dict[str, FileMark]  # by file
    scheme: Scheme = msgspec.field(default_factory=Scheme)

    def __contains__(self, name: str) -> bool:
        words = self.parts(name).keys()
        return bool(words & set(CODE_NAMES)) or words >= {"keys", "values"}

    def parts(self, name: str) -> dict[str, str]:
        """The names of the tensors that a declared one is stored as, by their last word."""
        if not name.endswith(".weight"):
            return {"weight": name} if name in self.tensors else {}
        stem = name.removesuffix("weight")
        words = (*CODE_NAMES, *COMPANION_NAMES)
        return {word: stem + word for word in words if stem + word in self.tensors}

    def files(self, names: Iterable[str]) -> list[str]:
        stored = (self.tensors[part] for name in names for part in self.parts(name).values())
        return sorted({each.file for each in stored})

    def renamed(self, rename: Callable[[str], str | None]) -> "Index":
        """Without the tensors that get no name."""
        tensors = {new: each for name, each in self.tensors.items() if (new := rename(name))}
        return msgspec.structs.replace(self, tensors=tensors)
