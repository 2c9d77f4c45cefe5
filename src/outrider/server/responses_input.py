"""A /v1/responses body, put as the chat request that means the same."""

from typing import Literal

from msgspec import Struct

from outrider.server.protocol import (
    ChatBody,
    Content,
    FunctionCall,
    GenerationBody,
    Json,
    Message,
    ResponseFormat,
    ResponsesBody,
    ToolCall,
    parse,
    plain_text,
)
from outrider.server.responses_tools import OfferedTools, function_name, tool_choice


class Item(Struct):
    type: (
        Literal[
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
            "web_search_call",
        ]
        | None
    ) = None


class Reasoning(Struct):
    content: Content | None = None
    summary: Content | None = None


class Call(Struct):
    call_id: str
    name: str
    arguments: str = ""
    input: str | None = None
    namespace: str | None = None


class CallOutput(Struct):
    call_id: str
    output: Content


class Text(Struct):
    verbosity: Literal["low", "medium", "high"] | None = None


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None


def as_chat(body: ResponsesBody, offered: OfferedTools) -> ChatBody:
    if body.n != 1:
        raise ValueError("n: a response has one output")
    if body.prompt:
        raise ValueError("prompt: this server stores no prompts; send instructions and input")
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        raise ValueError("top_logprobs: a response has none here; use /v1/chat/completions")
    shared = {name: getattr(body, name) for name in GenerationBody.__struct_fields__}
    if wanted := body.text.get("format"):
        form = parse(wanted, TextFormat, "text.format")
        shared["response_format"] = ResponseFormat(form.type, schema=form.schema)
    choice = body.tool_choice
    return ChatBody(
        **shared,
        messages=_messages(body),
        max_completion_tokens=body.max_output_tokens,
        tools=offered.tools,
        tool_choice=tool_choice(choice) if isinstance(choice, dict) else choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning=body.reasoning,
        verbosity=parse(body.text, Text, "text").verbosity,
        chat_template_kwargs=body.chat_template_kwargs,
    )


def _messages(body: ResponsesBody) -> list[Message]:
    messages = [Message("system", body.instructions)] if body.instructions else []
    if isinstance(body.input, str):
        return [*messages, Message("user", body.input)]
    for index, item in enumerate(body.input):
        path = f"input[{index}]"
        match parse(item, Item, path).type or "message":
            case "reasoning":
                thought = parse(item, Reasoning, path)
                text, turn = (
                    plain_text(thought.content or thought.summary, f"{path}.content"),
                    _assistant_turn(messages),
                )
                turn.reasoning = "\n".join(filter(None, (turn.reasoning, text)))
            case "function_call" | "custom_tool_call":
                call, turn = parse(item, Call, path), _assistant_turn(messages)
                arguments = call.arguments if call.input is None else {"input": call.input}
                function = FunctionCall(function_name(call.name, call.namespace), arguments)
                turn.tool_calls = turn.tool_calls or []
                turn.tool_calls.append(ToolCall(function, call.call_id))
            case "function_call_output" | "custom_tool_call_output":
                result = parse(item, CallOutput, path)
                text = plain_text(result.output, f"{path}.output", is_result=True)
                messages.append(Message("tool", text, tool_call_id=result.call_id))
            case "message":
                message = parse(item, Message, path)
                text = plain_text(message.content, f"{path}.content")
                if message.role == "assistant":
                    turn = _assistant_turn(messages)
                    turn.content = "\n\n".join(filter(None, (plain_text(turn.content, path), text)))
                else:
                    messages.append(Message(message.role, text))
    if not messages:
        raise ValueError("input: it has no message")
    return messages


def _assistant_turn(messages: list[Message]) -> Message:
    """A turn's thought, text and calls are separate items, but one chat message."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]
