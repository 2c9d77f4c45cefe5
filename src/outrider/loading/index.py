"""What a checkpoint stores, and where. It holds no data, and can be sent to another machine."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import msgspec
from msgspec.structs import replace

from outrider.loading.origin import Origin
from outrider.loading.views import AnyChange, Shape, SomeRows, View
from outrider.quant.layouts import Layout
from outrider.quant.schemes import Scheme

FLOAT_TYPES = ("float32", "bfloat16", "float16", "float64")
# What a quantised module may store in place of its "weight", and beside it
CODE_NAMES = ("weight", "qweight", "weight_packed")
COMPANION_NAMES = (
    *("scale", "weight_scale_inv", "weight_scale", "weight_zero_point", "weight_g_idx"),
    *("scales", "qzeros", "g_idx", "weight_shape", "input_scale", "input_zero_point"),
    *("keys", "values"),  # GGUF's halves of a latent's expansion
    "order",  # of a packed matrix's columns
)


class Packing(msgspec.Struct, frozen=True, array_like=True):
    """How a packed model holds a tensor."""

    size: int
    checksum: int
    in_panels: bool = False
    layout: Layout | None = None  # or else floats


class StoredTensor(msgspec.Struct, array_like=True):
    file: str  # relative to the origin
    key: str
    shape: Shape = ()
    dtype: str | None = None  # None while its file is on another machine
    offset: int | None = None  # None in a pickle
    item: int = 0  # of a stack of tensors of this shape
    packing: Packing | None = None

    def unstacked(self, item: int, count: int) -> "StoredTensor":
        if self.shape[:1] != (count,):
            raise ValueError(
                f"{self.key} has shape {list(self.shape)}, not that of {count} experts"
            )
        return replace(self, shape=self.shape[1:], item=item)


class FileMark(msgspec.Struct, array_like=True):
    """Tells whether a file is the one that was listed, and whole."""

    header_bytes: int
    header_checksum: int
    size: int

    def check(self, path: Path) -> None:
        with path.open("rb") as file:
            if zlib.crc32(file.read(self.header_bytes)) != self.header_checksum:
                raise ValueError(
                    f"{path} differs from the file of that name that node 0 has or that was "
                    "packed; it is damaged, or another model's"
                )
        if (size := path.stat().st_size) < self.size:
            raise ValueError(
                f"{path} is damaged or incomplete: it has {size:,} bytes of {self.size:,}; "
                "download it again"
            )


class Index(msgspec.Struct):
    """A family makes it fit its declarations with the methods that return a new index. Those take
    the end of a module's name, and act on its weight and bias in every layer that has one."""

    origin: Origin
    tensors: dict[str, StoredTensor]
    marks: dict[str, FileMark]  # by file
    scheme: Scheme = msgspec.field(default_factory=Scheme)
    views: dict[str, View] = {}

    def __contains__(self, name: str) -> bool:
        words = self.parts(name).keys()
        return bool(words & set(CODE_NAMES)) or words >= {"keys", "values"}

    def view(self, name: str) -> View:
        return self.views.get(name) or View(name)

    def parts(self, name: str) -> dict[str, str]:
        """The names of the tensors that a declared one is stored as, by their last word."""
        name = self.view(name).source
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
        views = {
            new: replace(view, source=source)
            for name, view in self.views.items()
            if (new := rename(name)) and (source := rename(view.source))
        }
        return replace(self, tensors=tensors, views=views)

    def changed(self, module: str, change: AnyChange) -> "Index":
        return self._with(
            {f"{stem}{module}.{kind}": view.then(change) for stem, kind, view in self._find(module)}
        )

    def split(self, module: str, **rows: int) -> "Index":
        """Into modules beside it, which have so many of its rows each."""
        total, firsts = sum(rows.values()), dict(zip(rows, accumulate(rows.values(), initial=0)))
        return self._with(
            {
                f"{stem}{part}.{kind}": view.then(SomeRows(first, total))
                for stem, kind, view in self._find(module)
                for part, first in firsts.items()
            }
        )

    def unstacked(self, module: str, into: str, count: int) -> "Index":
        """Along its first dimension, before any other change. `into` has {} for the number."""
        return self._with(
            {
                f"{stem}{into.format(item)}.{kind}": View(view.source, (item, count))
                for stem, kind, view in self._find(module)
                for item in range(count)
            }
        )

    def _find(self, module: str) -> Iterator[tuple[str, str, View]]:
        for name in (*self.tensors, *self.views):
            path, _, word = name.rpartition(".")
            if f".{path}".endswith(f".{module}") and word in (*CODE_NAMES, "bias"):
                kind = "bias" if word == "bias" else "weight"
                yield path.removesuffix(module), kind, self.view(f"{path}.{kind}")

    def _with(self, views: dict[str, View]) -> "Index":
        return replace(self, views=self.views | views)
