"""A PEFT LoRA adapter, which is merged into each matrix as that is read."""

import logging
import math
import re
from collections.abc import Callable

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

logger = logging.getLogger("outrider")

PART = re.compile(r"(.*)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")
ROWS_AT_A_TIME = 1024  # bounds the temporaries
# Each makes the adapter something other than a sum that can be added once.
CANNOT_MERGE = (
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config", "lora_bias"),
    *("fan_in_fan_out", "trainable_token_indices", "target_parameters", "use_bdlora"),
)
# Values of init_lora_weights. The others, such as PiSSA, also change the model's own weights.
LEAVE_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# Keys that concern only training, or that the tensors repeat
HARMLESS = """task_type peft_type auto_mapping peft_version base_model_name_or_path revision r bias
    inference_mode target_modules exclude_modules lora_dropout modules_to_save init_lora_weights
    layers_to_transform layers_pattern rank_pattern megatron_config megatron_core eva_config
    use_dora qalora_group_size ensure_weight_tying runtime_config corda_config loftq_config"""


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
    settings = read_settings(adapter)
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
        if not (stored.shape and all(stored.shape)):
            raise ValueError(
                f"{key} is empty, as when a sharded model is saved without gathering it"
            )
        if part and part[2].endswith("A"):
            module = key.removeprefix("base_model.model.").partition(".lora_")[0]
            stored = replace(stored, factor=settings.factor(module, stored.shape[0]))
        tensors[f"{part[1]}.{part[2]}" if part else name] = stored
    if not any(each.file == file for each in tensors.values()):
        raise ValueError(f"{file} has no tensor of the text model")
    return replace(index, tensors=tensors, marks=index.marks | {file: mark}, adapter=adapter.origin)


def read_settings(adapter: Repository) -> LoraSettings:
    given = adapter.read_json(ADAPTER_CONFIG) or {}
    if (kind := given.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"its peft_type is {kind}, and only LORA can be merged")
    if (task := given.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ValueError(f"its task_type is {task}, not CAUSAL_LM")
    for key in filter(given.get, CANNOT_MERGE):
        raise ValueError(f"an adapter with {key} cannot be merged")
    if str(start := given.get("init_lora_weights", True)).lower() not in LEAVE_THE_BASE:
        raise ValueError(
            f"init_lora_weights {start!r} changed the model's own weights; have peft convert it"
        )
    known = {*HARMLESS.split(), *LoraSettings.__struct_fields__}
    if unknown := [key for key in given if given[key] and key not in known]:
        logger.warning(
            "%s has settings that are not known, and are ignored: %s",
            adapter.name,
            ", ".join(unknown),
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
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(
                f"the adapter is damaged: {self._a.key} or its pair has a NaN or an infinity"
            )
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
