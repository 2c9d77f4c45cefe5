"""A PEFT LoRA adapter, which is merged into each matrix as that is read."""

import math
import re
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from outrider.loading.index import ADAPTER_FILES, FLOAT_TYPES, Index, StoredTensor
from outrider.loading.listing import list_file
from outrider.loading.origin import ADAPTER_CONFIG
from outrider.loading.quantized import Load, cut
from outrider.loading.repository import Repository
from outrider.loading.views import Shape
from outrider.quant.layouts import Layout
from outrider.validation import parse

PART = re.compile(r"(.*)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")
ROWS_AT_A_TIME = 1024  # bounds the temporaries
# Each makes the adapter something other than a sum that can be added once.
CANNOT_MERGE = (
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config", "lora_bias"),
    *("fan_in_fan_out", "trainable_token_indices", "target_parameters", "use_bdlora"),
)
CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # values of init_lora_weights


class LoraSettings(msgspec.Struct):
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False

    def factor(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        fitting = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(fitting, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def with_adapter(index: Index, adapter: Repository, rename: Callable[[str], str | None]) -> Index:
    """`rename` has been applied to the index. It drops what is not part of the text model."""
    settings = _read_settings(adapter.read_json(ADAPTER_CONFIG) or {})
    file = next((each for each in ADAPTER_FILES if adapter.origin.fetch(each)), None)
    if file is None or (listing := list_file(adapter.origin, file)) is None:
        raise ValueError(f"it has no {ADAPTER_FILES[0]}")
    tensors, (own, mark) = dict(index.tensors), listing
    touches_an_end = any(re.search(r"lm_head|embed_tokens", key) for key in own)
    if touches_an_end and (embedding := tensors.get("model.embed_tokens.weight")):
        tensors.setdefault("lm_head.weight", embedding)  # it was trained with the two apart
    for key, stored in own.items():
        name = rename(re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", key))
        if name is None or ".original_module." in name:  # which the saved module replaces
            continue
        part = PART.fullmatch(name)
        target = f"{part[1]}.weight" if part else name
        if target not in tensors:
            raise ValueError(f"{key} is for {target}, which the model's files do not have")
        if tensors[target].dtype not in (None, *FLOAT_TYPES):
            raise ValueError(
                f"{target} is quantised; give the model in 16 bits, and set quantization"
            )
        if part and part[2].endswith("A"):
            module = key.removeprefix("base_model.model.").partition(".lora_")[0]
            stored = replace(stored, factor=settings.factor(module, stored.shape[0]))
        tensors[f"{part[1]}.{part[2]}" if part else name] = stored
    return replace(index, tensors=tensors, marks=index.marks | {file: mark}, adapter=adapter.origin)


def _read_settings(given: dict[str, Any]) -> LoraSettings:
    if (kind := given.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"its peft_type is {kind}, and only LORA can be merged")
    if (task := given.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ValueError(f"its task_type is {task}, not CAUSAL_LM")
    for key in filter(given.get, CANNOT_MERGE):
        raise ValueError(f"an adapter with {key} cannot be merged")
    if str(start := given.get("init_lora_weights")).lower().startswith(CHANGES_THE_BASE):
        raise ValueError(
            f"init_lora_weights {start!r} changed the model's own weights; have peft convert it"
        )
    return parse(given, LoraSettings, ADAPTER_CONFIG)


class MergedMatrix:
    """weight + factor * B @ A. DoRA then gives each row a length of its own."""

    layout: Layout | None = None

    def __init__(self, parts: dict[str, StoredTensor], shape: Shape) -> None:
        self._weight, self._lengths = parts["weight"], parts.get("lora_magnitude_vector")
        self._is_embedding = "lora_embedding_A" in parts  # whose factors are transposed
        stem = "lora_embedding_" if self._is_embedding else "lora_"
        a, b = parts.get(f"{stem}A"), parts.get(f"{stem}B")
        outputs, inputs = shape[::-1] if self._is_embedding else shape
        if not (a and b) or (a.shape[1:], b.shape) != ((inputs,), (outputs, a.shape[0])):
            raise ValueError(
                f"the adapter's factors do not fit {self._weight.key}; is it another model's?"
            )
        if self._lengths and (self._is_embedding or self._lengths.shape != shape[:1]):
            raise ValueError(f"DoRA cannot be merged into {self._weight.key}")
        self._a, self._b = a, b

    def read(self, load: Load, rows: range, columns: range) -> Tensor:
        """In float64, so that no machine and no split rounds it otherwise."""
        a, b = load(self._a).double() * self._a.factor, load(self._b).double()
        left, right = (a.T, b.T) if self._is_embedding else (b, a)
        weight, merged = (
            load(self._weight),
            torch.empty(len(rows), len(columns), dtype=torch.float32),
        )
        lengths = load(self._lengths) if self._lengths else None
        for first, out in zip(rows[::ROWS_AT_A_TIME], merged.split(ROWS_AT_A_TIME)):
            some = range(first, first + len(out))
            whole = cut(weight, some).double().addmm(cut(left, some), right)
            if lengths is not None:
                whole *= (cut(lengths, some) / whole.norm(dim=1))[:, None]
            out[:] = whole[:, columns.start : columns.stop]
        return merged
