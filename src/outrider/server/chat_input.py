"""From a chat completion's body, which the other protocols are put as, to the engine's requests."""

import inspect
import re
from dataclasses import replace

import msgspec

from outrider.core.request import Request
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.history import with_instruction
from outrider.engine.chat.reply_grammar import is_constrained
from outrider.engine.chat.turn import Turn
from outrider.loading.tokenizer import TokenizersBackend
from outrider.server.errors import renaming
from outrider.server.model import ServedModel, answer_grammar, check_grammar_size
from outrider.server.protocol import (
    NO_LIMIT,
    ChatBody,
    Json,
    Message,
    Reasoning,
    ToolChoice,
    plain_text,
)

# What the code that renders a template takes for itself, with transformers or without
RESERVED = {"messages", *inspect.signature(TokenizersBackend.apply_chat_template).parameters}
RESERVED |= {"padding", "truncation", "max_length", "return_tensors", "return_dict"}
RESERVED |= {"return_assistant_tokens_mask", "tokenizer_kwargs"}
VERBOSITY = {"low": "Keep your answers short.", "high": "Answer at length, and in detail."}
# Claude Code's first line differs in each request, and no prompt would share a prefix.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


def chat_requests(model: ServedModel, body: ChatBody) -> tuple[list[Request], Turn]:
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs: it needs logprobs to be true")
    field, answer = answer_grammar(body)
    chat = replace(conversation(body), answer_form=answer)
    if chat.variables.get("continue_final_message") and (answer or chat.must_call):
        raise ValueError(
            f"{field if answer else 'tool_choice'}: it binds a whole reply, so it cannot continue "
            "a final assistant message; remove one"
        )
    if chat.tools and is_constrained(chat):
        field = "tools" if chat.must_call or not answer else f"{field} (or tools)"
        check_grammar_size("tools", [each.get("parameters") for each in chat.functions])
    turn = Turn(model.engine, chat)
    limits = (body.max_completion_tokens, body.max_tokens, model.engine.generation.max_new_tokens)
    budget = (
        body.thinking.budget_tokens if body.thinking else (body.reasoning or Reasoning()).max_tokens
    )
    params = model.sampling_params(
        body,
        max_tokens=next((limit for limit in limits if limit is not None), NO_LIMIT),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        structured_outputs=None,
        **({} if budget is None else {"thinking_token_budget": budget}),
    )
    token_ids = model.tokenizer.encode_rendered(
        model.bounded("messages", turn.text, body)
    ).token_ids
    model.check_cost("messages", [len(token_ids)], params)
    with renaming(structured_outputs=field, prompt="messages"):
        return model.requests("messages", token_ids, params, body, turn), turn


def shows_thoughts(body: ChatBody) -> bool:
    is_omitted = body.thinking and body.thinking.display == "omitted"
    return body.include_reasoning and not (
        is_omitted or (body.reasoning and body.reasoning.exclude)
    )


def conversation(body: ChatBody) -> Conversation:
    if reserved := RESERVED & body.chat_template_kwargs.keys():
        raise ValueError(f"chat_template_kwargs: {min(reserved)!r} is not a template variable")
    for name in ("echo", "add_special_tokens"):
        if getattr(body, name):
            raise ValueError(f"{name}: this server does not support it in a chat; leave it out")
    messages = [_message(each, f"messages[{index}]") for index, each in enumerate(body.messages)]
    if instruction := VERBOSITY.get(body.verbosity or ""):
        messages = with_instruction(messages, instruction)
    given = {"documents": body.documents, "add_generation_prompt": body.add_generation_prompt}
    given |= {"continue_final_message": body.continue_final_message or None}
    tools = [] if body.tool_choice == "none" else body.tools or []
    reasoning = body.reasoning or Reasoning()
    chat = Conversation(
        messages,
        [{"type": "function", "function": msgspec.structs.asdict(each.function)} for each in tools],
        must_call=body.tool_choice == "required",
        parallel_calls=body.parallel_tool_calls,
        thinks=body.thinking.type != "disabled" if body.thinking else reasoning.enabled,
        effort=body.reasoning_effort or reasoning.effort,
        variables={k: v for k, v in given.items() if v is not None} | body.chat_template_kwargs,
    )
    match body.tool_choice:
        case ToolChoice(function=function) if function:
            return replace(
                chat, must_call=True, callable_tools=[function.name], parallel_calls=False
            )
        case ToolChoice(allowed_tools=allowed) if allowed and allowed.tools:
            names = [each.function.name for each in allowed.tools]
            return replace(chat, must_call=allowed.mode == "required", callable_tools=names)
        case ToolChoice():
            raise ValueError("tool_choice: it needs a function, or allowed_tools with at least one")
    return chat


def _message(message: Message, path: str) -> Json:
    if message.content is None and message.role not in ("assistant", "tool"):
        raise ValueError(f"messages: a {message.role} message needs content")
    parts = message.content if isinstance(message.content, list) else ()
    thoughts = (part.thinking for part in parts if not isinstance(part, str))
    text = (
        plain_text(message.content, f"{path}.content", message.role == "tool")
        or message.refusal
        or ""
    )
    known = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning": message.reasoning
        or message.reasoning_content
        or "\n".join(filter(None, thoughts)),
        "tool_calls": msgspec.to_builtins(message.tool_calls),
    }
    # Templates test for keys, so an absent value must leave no key behind.
    given = {key: value for key, value in known.items() if value}
    text = BILLING_LINE.sub("", text) if message.role == "system" else text
    return {"role": message.role, "content": text} | given
