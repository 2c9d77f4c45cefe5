"""A /v1/responses body, put as the chat request that means the same."""

from typing import Literal

from msgspec import Struct

from outrider.server.protocol import (
    ChatBody,
    Function,
    FunctionCall,
    GenerationBody,
    Json,
    Message,
    ResponseFormat,
    ResponsesBody,
    TextPart,
    Tool,
    ToolCall,
    parse,
    plain_text,
)


class Item(Struct):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] | None = None


class Reasoning(Struct):
    content: list[TextPart] | None = None
    summary: list[TextPart] | None = None


class Call(Struct):
    call_id: str
    name: str
    arguments: str


class CallOutput(Struct):
    call_id: str
    output: str | list[str | TextPart]


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None


def as_chat(body: ResponsesBody) -> ChatBody:
    if body.n != 1:
        raise ValueError("n: a response has one output")
    shared = {name: getattr(body, name) for name in GenerationBody.__struct_fields__}
    if wanted := body.text.get("format"):
        form = parse(wanted, TextFormat, "text.format")
        shared["response_format"] = ResponseFormat(form.type, schema=form.schema)
    choice, effort = body.tool_choice, body.reasoning.get("effort")
    return ChatBody(
        **shared,
        messages=_messages(body),
        max_completion_tokens=body.max_output_tokens,
        # The other kinds, such as web search, are tools that the server itself would have to run.
        tools=[
            Tool(parse(tool, Function, f"tools[{index}]"))
            for index, tool in enumerate(body.tools)
            if tool.get("type") == "function"
        ],
        tool_choice=Tool(parse(choice, Function, "tool_choice"))
        if isinstance(choice, dict)
        else choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=effort and parse(effort, str, "reasoning.effort"),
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
                _assistant_turn(messages).reasoning = plain_text(thought.content or thought.summary)
            case "function_call":
                call, turn = parse(item, Call, path), _assistant_turn(messages)
                turn.tool_calls = turn.tool_calls or []
                turn.tool_calls.append(
                    ToolCall(FunctionCall(call.name, call.arguments), call.call_id)
                )
            case "function_call_output":
                result = parse(item, CallOutput, path)
                messages.append(Message("tool", result.output, tool_call_id=result.call_id))
            case "message" if (message := parse(item, Message, path)).role == "assistant":
                turn = _assistant_turn(messages)
                turn.content = plain_text(turn.content) + plain_text(message.content)
            case "message":
                messages.append(message)
    return messages


def _assistant_turn(messages: list[Message]) -> Message:
    """A turn's thought, text and calls are separate items, but one chat message."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]
