"""Request bodies. Fields that are not listed are ignored, since clients send many of their own."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from outrider.config.kv_transfer import Salt
from outrider.server.settings import MAX_CHOICES, MAX_LOGPROBS, MAX_STOP_LENGTH, MAX_STOP_STRINGS
from outrider.validation import Count, Positive

Json = dict[str, Any]
NO_LIMIT = -1  # as `max_tokens`, in llama.cpp
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
FunctionName = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]

# Ignoring these would change the answer, so each is refused unless it has the value given here.
UNSUPPORTED: Json = {
    "allowed_token_ids": None,
    "audio": None,
    "background": False,
    "bad_words": [],
    "best_of": 1,
    "chat_template": None,
    "conversation": None,
    "functions": [],
    "previous_response_id": None,
    "suffix": "",
    "use_beam_search": False,
}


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
    logit_bias: dict[str, float] | None = None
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


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


class FunctionCall(Struct):
    name: str
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class TextPart(Struct):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[str | TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools or []


class ResponsesBody(GenerationBody, kw_only=True):
    input: str | Annotated[list[Json], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = {}
    reasoning: Json = {}
    metadata: Json = {}
    chat_template_kwargs: Json = {}


class TokenizeBody(Body, kw_only=True):
    """With `messages` in place of `prompt`, the body is read as a chat request's."""

    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Count]


def read_fields(raw: bytes) -> Json:
    """The body's fields. A null is as good as an absent field."""
    try:
        fields = msgspec.json.decode(raw, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"the request body is not a JSON object: {error}") from None
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields.keys() & UNSUPPORTED.keys():
        if fields[name] != UNSUPPORTED[name]:
            raise ValueError(f"{name}: this server does not support it; leave it out")
    return fields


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


def plain_text(content: Sequence[str | TextPart] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part if isinstance(part, str) else part.text for part in content or ())
