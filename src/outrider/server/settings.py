"""What the operator chooses, and the limits that every request is held to."""

from dataclasses import dataclass, field
from typing import Literal

ToolFormatName = Literal["hermes", "llama3_json", "deepseek_v3", "deepseek_v31"]
ReasoningFormatName = Literal["deepseek_r1", "qwen3", "none"]

MAX_BODY_BYTES = 8 * 2**20
MAX_CHOICES = 256  # prompts x n
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20
MAX_GRAMMAR_LENGTH = 256 * 2**10


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: list[str] = field(default_factory=list, repr=False)
    served_model_names: list[str] = field(default_factory=list)
    chat_template: str | None = None
    tool_call_parser: ToolFormatName | None = None
    reasoning_parser: ReasoningFormatName | None = None
    allowed_origins: list[str] = field(default_factory=list)
    max_waiting_requests: int = 1024
    shutdown_timeout: int = 60
    access_log: bool = True
