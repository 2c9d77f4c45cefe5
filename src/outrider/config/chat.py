"""How a model converses, where its own files should not decide."""

from dataclasses import dataclass, field
from typing import Any, Literal

# vLLM has a name for each family, where several write alike.
TOOL_ALIASES = {
    **dict.fromkeys(("qwen3_xml", "step3p5", "mimo"), "qwen3_coder"),
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "granite4": "hermes",
}
ToolFormatName = Literal[
    "hermes", "llama3_json", "llama4_json", "pythonic", "llama4_pythonic", "mistral", "granite",
    "granite4", "nemotron_json", "olmo3", "qwen3_coder", "qwen3_xml", "step3p5", "mimo", "glm45",
    "glm47", "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "kimi_k2", "kimi_k3",
    "minimax_m2", "minimax_m3", "openai", "gemma4", "muse_glimmer",
]  # fmt: skip
# Those after the first line all mean <think> tags.
ReasoningFormatName = Literal[
    "none", "openai_gptoss", "gemma4", "mistral", "minimax_m3", "kimi_k3", "muse_glimmer",
    "deepseek_r1", "deepseek_v3", "deepseek_v4", "qwen3", "glm45", "glm47", "kimi_k2", "minimax_m2",
    "olmo3", "step3p5", "mimo", "nemotron_v3",
]  # fmt: skip


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = None
    tool_format: ToolFormatName | None = None
    reasoning_format: ReasoningFormatName | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # defaults for the template
