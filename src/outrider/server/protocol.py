"""Request bodies. A field that is neither here nor in fields.py does not change the answer."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from outrider.config.kv_transfer import Salt
from outrider.server.settings import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    MAX_MESSAGES,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_TOOLS,
)
from outrider.validation import Count, Positive

Json = dict[str, Any]
NO_LIMIT = -1  # as `max_tokens`, in llama.cpp
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
FunctionName = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]


class Body(Struct, kw_only=True):
    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    schema: Json


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Json | None = None  # where llama.cpp has it


class GenerationBody(Body, kw_only=True):
    """SamplingParams checks the ranges of the fields that it shares with this."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Meta(ge=NO_LIMIT)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | list[tuple[Count, float]] | None = None  # or llama.cpp's pairs
    prediction: "Prediction | None" = None
    response_format: ResponseFormat | None = None

    # vLLM's additions
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: Alternatives | None = None
    cache_salt: Salt | None = None
    priority: Annotated[int, Meta(gt=-(2**62), lt=2**62)] = 0
    thinking_token_budget: Annotated[int, Meta(ge=NO_LIMIT)] | None = None
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Positive | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    structured_outputs: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    # llama.cpp's
    json_schema: Json | None = None
    grammar: str | None = None


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | Annotated[list[str | Count | list[Count]], Meta(min_length=1)]
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class Function(Struct):
    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


class FunctionCall(Struct):
    name: str
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


Content = str | list[str | ContentPart]


class Prediction(Struct):
    content: Content


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] | None = None
    function: Function | None = None
    allowed_tools: Allowed | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    # vLLM's additions
    include_reasoning: bool = True
    documents: list[Json] | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    echo: bool = False
    add_special_tokens: bool = False

    # As OpenRouter, Anthropic and DeepSeek have them
    reasoning: "Reasoning | None" = None
    thinking: "Thinking | None" = None

    return_drafted: bool = False  # each token's bytes, and whether it was an accepted draft


class Reasoning(Struct):
    effort: str | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    max_tokens: Count | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class ResponsesBody(GenerationBody, kw_only=True):
    input: str | Annotated[list[Json], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = {}
    reasoning: Reasoning | None = None
    include: list[str] = []
    top_logprobs: Count = 0
    prompt: Json | None = None
    metadata: Json = {}
    include_reasoning: bool = True
    chat_template_kwargs: Json = {}


class MessagesBody(GenerationBody, kw_only=True):
    """Anthropic's."""

    messages: Annotated[list[Json], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Content | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Json = {}
    thinking: Thinking | None = None
    output_config: Json = {}
    output_format: Json | None = None
    context_management: Json = {}
    chat_template_kwargs: Json = {}


class TokenizeBody(Body, kw_only=True):
    """With `messages` in place of `prompt`, the body is read as a chat request's."""

    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Count]


Parsed = TypeVar("Parsed")


def parse(value: Any, kind: type[Parsed], path: str = "") -> Parsed:
    """Raises a ValueError that starts with the path of the field at fault."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).replace("`", "").partition(" - at $")
        if missing := re.fullmatch(r"Object missing required field (\w+)", reason):
            reason, place = "this field is required", f"{place}.{missing[1]}"
        reason = reason.replace("Invalid enum value", "unsupported value")
        field = (path + place).lstrip(".")
        raise ValueError(f"{field}: {reason[0].lower()}{reason[1:]:.200}") from None


def plain_text(content: Content | None, path: str, is_result: bool = False) -> str:
    """An image that a tool has returned becomes a note, or the conversation could never go on."""
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content or ()):
        if isinstance(part, str):
            texts.append(part)
        elif part.type.endswith("text") or part.type == "refusal":
            if (text := part.refusal if part.type == "refusal" else part.text) is None:
                raise ValueError(f"{path}[{index}].text: this field is required")
            texts.append(text)
        elif is_result:
            texts.append(f"[The tool also returned this, which the model cannot read: {part.type}]")
        elif "thinking" not in part.type:
            raise ValueError(f"{path}[{index}].type: only text is supported, not {part.type!r:.80}")
    return "\n".join(texts)
