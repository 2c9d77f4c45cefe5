"""What the operator chooses, and the limits that every request is held to."""

from dataclasses import dataclass, field
from typing import Any

from outrider.config.chat import ChatSettings, ReasoningFormatName, ToolFormatName

MAX_BODY_BYTES = 8 * 2**20
MAX_CHOICES = 256  # prompts x n
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20
MAX_MESSAGES = 20_000
MAX_TOOLS = 2048
MAX_PROMPT_TOKENS = 2**23  # of all a request's choices
MAX_PROMPT_SCORES = 2**18  # or two for each token of the context, if that is more
MAX_PREPARING_SECONDS = 5  # of processor time
MAX_TOKENIZED = 2**18  # tokens, if the context is shorter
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
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    allowed_origins: list[str] = field(default_factory=list)
    max_waiting_requests: int = 1024
    shutdown_timeout: int = 60
    access_log: bool = True
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None

    @property
    def chat(self) -> ChatSettings:
        return ChatSettings(
            self.chat_template,
            self.tool_call_parser,
            self.reasoning_parser,
            self.chat_template_kwargs,
        )
