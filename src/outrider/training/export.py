"""Saves a draft head in the layout of the `speculators` library, which vLLM reads too."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from outrider.speculation.eagle3 import AUX_LAYERS_KEY, FORMAT_VERSION
from outrider.training.student import Student
from outrider.training.teacher import Teacher
from outrider.training.workspace import writing

PLACES = {
    "": ["norm"],
    "layers.0.": ["input_layernorm", "hidden_norm", "post_attention_layernorm"],
    "layers.0.self_attn.": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "layers.0.mlp.": ["gate_proj", "up_proj", "down_proj"],
}


def save_head(
    folder: Path,
    student: Student,
    teacher: Teacher,
    layer: dict[str, Any],
    aux_layers: list[int],
    verifier: dict[str, Any],
) -> None:
    """The embedding is left out: whoever loads the head has the target's."""
    weights = {
        place + name: getattr(student, name).weight
        for place, names in PLACES.items()
        for name in names
    }
    weights |= {"fc": student.fc.weight * student.tap_scales, "lm_head": teacher.head}
    tensors = {f"{name}.weight": each.detach().bfloat16().cpu() for name, each in weights.items()}
    ids = teacher.target_ids.cpu()
    if len(ids) < layer["vocab_size"]:
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(layer["vocab_size"]), ids)
    with writing(folder / "model.safetensors") as partial:
        save_file(tensors, partial, metadata={"format": "pt"})
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "outrider_format": FORMAT_VERSION,
        "dtype": "bfloat16",
        "transformer_layer_config": layer,
        "draft_vocab_size": len(ids),
        "target_hidden_size": layer["hidden_size"],
        "norm_before_residual": False,
        AUX_LAYERS_KEY: aux_layers,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": verifier,
        },
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
