"""A body of Anthropic's Messages API, put as the chat request that means the same."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from outrider.engine.chat.values import to_json
from outrider.server.protocol import (
    ChatBody,
    Content,
    ContentPart,
    Function,
    FunctionCall,
    FunctionName,
    GenerationBody,
    Json,
    Message,
    MessagesBody,
    ResponseFormat,
    Tool,
    ToolCall,
    ToolChoice,
    parse,
    plain_text,
)


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class ToolUse(Struct):
    id: str
    name: str
    input: Any = None


class ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class ClientTool(Struct):
    name: FunctionName
    type: Literal["custom"] | None = None  # the others need Anthropic's servers, or its schemas
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    input_examples: list[Json] | None = None

    def as_function(self) -> Function:
        examples = [f"Example input: {to_json(each)}" for each in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples])) or self.description
        return Function(self.name, description, self.input_schema, self.strict)


class Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    format: Format | None = None
    effort: str | None = None


class Edit(Struct):
    """Claude Code asks for every thought to be kept, as the template has them anyway."""

    type: str
    keep: Any = None


class Management(Struct):
    edits: list[Edit] = []


def as_chat(body: MessagesBody) -> ChatBody:
    if body.n != 1:
        raise ValueError("n: a message has one reply")
    for edit in parse(body.context_management, Management, "context_management").edits:
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise ValueError(f"context_management: this server does not support {edit.type!r:.80}")
    shared = {name: getattr(body, name) for name in GenerationBody.__struct_fields__}
    config = parse(
        {"format": body.output_format} | body.output_config, OutputConfig, "output_config"
    )
    shared["stop"] = body.stop_sequences or body.stop
    if config.format:
        shared["response_format"] = ResponseFormat("json_schema", schema=config.format.schema)
    tools = [parse(each, ClientTool, f"tools[{index}]") for index, each in enumerate(body.tools)]
    choice, messages = parse(body.tool_choice, Choice, "tool_choice"), list(_messages(body))
    choices: Json = {"any": "required", "tool": ToolChoice(function=Function(choice.name))}
    last = messages[-1]
    if last.role == "assistant" and not (last.content or last.tool_calls) and len(messages) > 1:
        last = messages[-2]
        del messages[-1]
    return ChatBody(
        **shared,
        messages=messages,
        tools=[Tool(x.as_function()) for x in tools],
        tool_choice=choices.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking=body.thinking,
        reasoning_effort=config.effort,
        chat_template_kwargs=body.chat_template_kwargs,
        continue_final_message=last.role == "assistant" and not last.tool_calls,
    )


def _messages(body: MessagesBody) -> Iterator[Message]:
    if system := plain_text(body.system, "system"):
        yield Message("system", system)
    for index, given in enumerate(body.messages):
        turn = parse(given, Turn, path := f"messages[{index}]")
        if isinstance(turn.content, str):
            yield Message(turn.role, turn.content)
            continue
        parts, calls, results = list[str | ContentPart](), list[ToolCall](), 0
        for number, block in enumerate(turn.content):
            place, kind = f"{path}.content[{number}]", block.get("type")
            if kind == "tool_use":
                call = parse(block, ToolUse, place)
                arguments = call.input if isinstance(call.input, dict | str) else None
                calls.append(ToolCall(FunctionCall(call.name, arguments), call.id))
            elif kind == "tool_result":
                results += 1
                yield _result(parse(block, ToolResult, place), f"{place}.content")
            else:
                parts.append(part := _part(block, place))
                if (
                    not isinstance(part, str)
                    and "text" not in part.type
                    and "thinking" not in part.type
                ):
                    raise ValueError(f"{place}.type: only text is supported, not {kind!r:.80}")
        if parts or calls or not results:
            yield Message(turn.role, parts, tool_calls=calls)


def _result(result: ToolResult, path: str) -> Message:
    content: Content | None = None if isinstance(result.content, list) else result.content
    if isinstance(result.content, list):
        content = [_part(each, f"{path}[{index}]") for index, each in enumerate(result.content)]
    text = "Error: " * bool(result.is_error) + plain_text(content, path, is_result=True)
    return Message("tool", text, tool_call_id=result.tool_use_id)


def _part(block: Json, path: str) -> str | ContentPart:
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            notes = (block.get(key) for key in ("title", "context"))
            return "\n".join([*(each for each in notes if isinstance(each, str)), text])
        case {
            "type": "search_result",
            "source": str(source),
            "title": str(title),
            "content": blocks,
        }:
            text = plain_text(parse(blocks, list[str | ContentPart], path), path)
            return f"{title} ({source})\n{text}"
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is available."
    return parse(block, ContentPart, path)
