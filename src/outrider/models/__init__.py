"""The model families. Each knows its architecture and its tensors' names, and nothing else."""

from typing import Any

from outrider.modeling.decoder import DecoderConfig
from outrider.models.deepseek_v3 import DeepseekConfig
from outrider.models.deepseek_v4 import DeepseekV4Config
from outrider.models.llama import LlamaConfig, MiniMaxM2Config, Qwen3MoeConfig
from outrider.validation import parse

# architecture, model_type, config. Kimi-K2 names DeepSeek-V3's architecture.
FAMILIES: list[tuple[str, str, type[DecoderConfig]]] = [
    ("LlamaForCausalLM", "llama", LlamaConfig),
    ("MistralForCausalLM", "mistral", LlamaConfig),
    ("Qwen2ForCausalLM", "qwen2", LlamaConfig),
    ("Qwen3ForCausalLM", "qwen3", LlamaConfig),
    ("Qwen3MoeForCausalLM", "qwen3_moe", Qwen3MoeConfig),
    ("MiniMaxM2ForCausalLM", "minimax_m2", MiniMaxM2Config),
    ("DeepseekV2ForCausalLM", "deepseek_v2", DeepseekConfig),
    ("DeepseekV3ForCausalLM", "deepseek_v3", DeepseekConfig),
    ("DeepseekV32ForCausalLM", "deepseek_v32", DeepseekConfig),
    ("GlmMoeDsaForCausalLM", "glm_moe_dsa", DeepseekConfig),
    ("DeepseekV4ForCausalLM", "deepseek_v4", DeepseekV4Config),
]

MODEL_TYPES = {architecture: model_type for architecture, model_type, _ in FAMILIES}


def family_config(config: dict[str, Any]) -> DecoderConfig:
    [kind] = [kind for _, model_type, kind in FAMILIES if model_type == config["model_type"]]
    return parse(config, kind, "config.json")
