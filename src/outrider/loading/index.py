"""What a checkpoint stores, and where. It holds no data, and can be sent to another machine."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from itertools import accumulate
from pathlib import Path

import msgspec
from msgspec.structs import replace

from outrider.loading.origin import Origin
from outrider.loading.views import (
    AnyChange,
    Offset,
    RowsOfGroups,
    Shape,
    SomeRows,
    Transposed,
    View,
)
from outrider.quant.layouts import Layout
from outrider.quant.schemes import Scheme

FLOAT_TYPES = ("float32", "bfloat16", "float16", "float64")
# What a quantised module may store in place of its "weight", and beside it
CODE_NAMES = ("weight", "qweight", "weight_packed")
COMPANION_NAMES = (
    *("scale", "weight_scale_inv", "weight_scale", "weight_zero_point", "weight_g_idx"),
    *("scales", "qzeros", "g_idx", "weight_shape", "input_scale", "input_zero_point"),
    *("weight_scale_2", "weight_global_scale", "input_global_scale", "activation_scale"),
    *("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"),
    *("keys", "values"),  # GGUF's halves of a latent's expansion
    *("order", "gains"),  # of a packed matrix's columns and rows
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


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
    factor: float = 1.0  # of a LoRA's product

    def unstacked(self, item: int, count: int) -> "StoredTensor":
        if self.shape in ((), (1,)) and count > 1:  # a scale that serves them all
            return self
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
    adapter: Origin | None = None

    def __contains__(self, name: str) -> bool:
        words = self.parts(name).keys()
        return bool(words & set(CODE_NAMES)) or words >= {"keys", "values"}

    def origin_of(self, file: str) -> Origin:
        return self.adapter if self.adapter and file in ADAPTER_FILES else self.origin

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

    def replaced(self, parts_of_names: dict[str, str]) -> "Index":
        """Each key is a regular expression, and the first that a name has is replaced."""
        any_of = re.compile("|".join(f"({each})" for each in parts_of_names))
        new = list(parts_of_names.values())
        return self.renamed(lambda name: any_of.sub(lambda x: new[(x.lastindex or 0) - 1], name, 1))

    def changed(self, module: str, change: AnyChange) -> "Index":
        return self._with(
            {f"{stem}{module}.{kind}": view.then(change) for stem, kind, view in self._find(module)}
        )

    def split(self, module: str, groups: int = 1, /, **rows: int) -> "Index":
        """Into modules beside it, which have so many of its rows each, in each of its groups."""
        total, firsts = sum(rows.values()), accumulate(rows.values(), initial=0)
        parts = [
            RowsOfGroups(groups, x, total) if groups > 1 else SomeRows(x, total) for x in firsts
        ]
        return self.derived(module, dict(zip(rows, parts)))

    def derived(self, module: str, changes: Mapping[str, AnyChange]) -> "Index":
        """Modules beside it, each by its own change."""
        beside = module[: module.rfind(".") + 1]
        return self._with(
            {
                f"{stem}{beside}{name}.{kind}": view.then(change)
                for stem, kind, view in self._find(module)
                for name, change in changes.items()
            }
        )

    def unstacked(self, module: str, into: str, count: int, *changes: AnyChange) -> "Index":
        """Along its first dimension, before any other change. `into` has {} for the number."""
        return self._with(
            {
                f"{stem}{into.format(item)}.{kind}": View(view.source, (item, count), changes)
                for stem, kind, view in self._find(module)
                for item in range(count)
            }
        )

    def with_experts_apart(self, count: int, inner: int, groups: int = 1) -> "Index":
        """If they are stacked as transformers keeps them, either way round, with gate and up in one
        tensor. Its rows alternate between the two in so many `groups`."""
        stacked = r"(?:(?<=\.experts\.gate_up_proj)|(?<=\.experts\.down_proj))"
        if not any(re.search(r"\.experts\.down_proj(_blocks)?$", name) for name in self.tensors):
            return self
        gate_up, down = (
            {x.shape[1:] for name, x in self.tensors.items() if x.dtype and name.endswith(end)}
            for end in (".experts.gate_up_proj", ".experts.down_proj")
        )
        fits = [x[:1] == (2 * inner,) for x in gate_up] + [x[1:] == (inner,) for x in down]
        changes = () if all(fits) else (Transposed(),)
        endings = {"": "weight", "_blocks": "weight_packed", "_scales": "weight_scale"}
        endings |= {"_bias": "bias", "_scale_inv": "weight_scale_inv"}
        return (
            self.replaced({f"{stacked}{old}$": f".{new}" for old, new in endings.items()})
            .unstacked("experts.gate_up_proj", "experts.{}.gate_up_proj", count, *changes)
            .unstacked("experts.down_proj", "experts.{}.down_proj", count, *changes)
            .split("gate_up_proj", groups, gate_proj=inner // groups, up_proj=inner // groups)
        )

    def centered(self, *norms: str) -> "Index":
        """These store their weight less one."""
        return reduce(lambda index, norm: index.changed(norm, Offset(1)), norms, self)

    def _find(self, module: str) -> Iterator[tuple[str, str, View]]:
        endings = tuple(f"{module}.{word}" for word in (*CODE_NAMES, "bias"))
        for name in [each for each in (*self.tensors, *self.views) if each.endswith(endings)]:
            path, _, word = name.rpartition(".")
            if f".{path}".endswith(f".{module}"):
                kind = "bias" if word == "bias" else "weight"
                yield path.removesuffix(module), kind, self.view(f"{path}.{kind}")

    def _with(self, views: dict[str, View]) -> "Index":
        return replace(self, views=self.views | views)
