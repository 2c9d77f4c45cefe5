"""The model families. Each knows its architecture and its tensors' names, and nothing else."""

from typing import Any

from outrider.models.decoder import Decoder
from outrider.models.llama import LlamaConfig
from outrider.validation import parse

# architecture, model_type, config
FAMILIES = [
    ("LlamaForCausalLM", "llama", LlamaConfig),
    ("MistralForCausalLM", "mistral", LlamaConfig),
    ("Qwen2ForCausalLM", "qwen2", LlamaConfig),
    ("Qwen3ForCausalLM", "qwen3", LlamaConfig),
]

MODEL_TYPES = {architecture: model_type for architecture, model_type, _ in FAMILIES}


def declare(config: dict[str, Any]) -> Decoder:
    [kind] = [kind for _, model_type, kind in FAMILIES if model_type == config["model_type"]]
    return parse(config, kind, "config.json").declare()
