"""The names that a checkpoint's text model has by itself, and what else is in its folder."""

import re
from pathlib import Path

from outrider.loading.index import Index

# What torch.compile, FSDP, activation checkpointing, data parallelism and PEFT put around a model
TRAINING = re.compile(r"\b(_orig_mod|_\w+_wrapped_module)\.|^(module\.|base_model\.model\.)+")
TEXT_MODEL = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
TOWERS = re.compile(
    r"(model\.)?(\w*(vision|visual|audio|image|video|sound)\w*|(mm|multi_modal)_projector|vit_\w+"
    r"|patch_merge\w*|connector|aligner|mlp1|merger|perception_emb_norm)(\.|$)"
)
WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth")
# Second copies of the weights, and what trainers and quantisers leave behind
HARMLESS_FILES = re.compile(
    r"\..*|(consolidated|model|pytorch_model)([-.]\d+(-of-\d+)?)?\.\w+|gptq_model.*|adapter_model.*"
    r"|(training_args|optimizer|scheduler|scaler|rng_state|quant_log|kv_cache_scales)[\w.]*"
)


def text_name(name: str) -> str | None:
    """None for a tensor that only images or sound pass through."""
    name = TRAINING.sub("", name)
    if TOWERS.match(name):
        return None
    if (prefix := TEXT_MODEL.match(name)) is None:
        return name
    inner = name[prefix.end() :]
    is_outside = inner.startswith(("lm_head.", "mtp.", "backbone."))
    return inner if is_outside else f"model.{inner}"


def spellings(name: str) -> list[str]:
    """Some names that `text_name` takes to this one, and Nemotron's."""
    prefixes = ("model.language_model.", "backbone.", "")
    return [name, f"language_model.{name}", *(re.sub(r"^model\.", x, name) for x in prefixes)]


def unread_files(folder: Path, index: Index) -> list[str]:
    """Files of weights that are no part of the checkpoint."""
    names = {path.name for pattern in WEIGHTS for path in folder.glob(pattern)}
    names -= {each.file for each in index.tensors.values()} | index.marks.keys()
    return sorted(name for name in names if not HARMLESS_FILES.fullmatch(name))
