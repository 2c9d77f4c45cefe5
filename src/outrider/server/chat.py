"""/v1/chat/completions"""

from typing import ClassVar

from outrider.core.request import Request
from outrider.outputs import CompletionOutput
from outrider.server.errors import renaming
from outrider.server.model import ServedModel, answer_grammar, check_grammar_size
from outrider.server.protocol import NO_LIMIT, ChatBody, Json
from outrider.server.reply import ChoicesReply, new_id
from outrider.server.reply_grammar import forced_functions
from outrider.server.reply_parser import Expectation, Part, ReplyParser


def chat_requests(model: ServedModel, body: ChatBody) -> tuple[list[Request], Expectation]:
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs: it needs logprobs to be true")
    dialect, prompt = model.dialect, model.dialect.render(body)
    model.check_length("messages", prompt, body)
    expected = dialect.expectation(body, prompt)
    field, answer = answer_grammar(body)
    if (grammar := model.reply_grammar.write(body, expected, answer)) and expected.tool_format:
        field = "tools" if forced_functions(body) else f"{field} (or tools)"
        check_grammar_size("tools", [tool.function.parameters for tool in body.tools or ()])
    limits = (body.max_completion_tokens, body.max_tokens, model.engine.generation.max_new_tokens)
    params = model.sampling_params(
        body,
        max_tokens=next((limit for limit in limits if limit is not None), NO_LIMIT),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        structured_outputs=grammar and {"grammar": grammar},
        **({"skip_special_tokens": False} if dialect.needs_special_tokens(expected) else {}),
    )
    token_ids = model.tokenizer.encode_rendered(prompt).token_ids
    with renaming(structured_outputs=field, prompt="messages"):
        return model.requests("messages", token_ids, params, body), expected


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    empty_choice: ClassVar[Json] = {"delta": {}}

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        super().__init__(model, body)
        self._body = body
        self.requests, expected = chat_requests(model, body)
        self._parsers = [ReplyParser(expected) for _ in self.requests]

    def choice(self, output: CompletionOutput, is_first: bool, streamed: bool) -> Json | None:
        body, parser = self._body, self._parsers[output.index]
        earlier_calls = parser.num_calls
        parts = parser.feed(output.text, is_last=output.finish_reason is not None)
        message = _message(parts, earlier_calls, streamed)
        if is_first:  # a role sent sooner would count as the first token in benchmarks
            content = None if message and not streamed else ""  # null beside calls or a thought
            message = {"role": "assistant", "content": content} | message
        choice: Json = {"delta" if streamed else "message": message}
        if output.finish_reason == "stop" and parser.num_calls:
            choice["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            top, by_id = body.top_logprobs or 0, body.return_tokens_as_token_ids
            spelling = self.model.spelling
            choice["logprobs"] = spelling.for_chat(output.token_ids, output.logprobs, top, by_id)
        if body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice if message or len(choice) > 1 or output.finish_reason else None

    def prompt_fields(self) -> Json:
        request, fields = self.requests[0], Json()
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = request.tokens[: request.prompt_length]
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self.model.spelling.for_prompt(request.prompt_logprobs)
        return fields


def _message(parts: list[Part], earlier_calls: int, streamed: bool) -> Json:
    """A whole message or a delta, with only the fields that the parts fill."""
    message: Json = {}
    calls: dict[int, Json] = {}
    index = earlier_calls - 1
    for kind, text in parts:
        if kind == "call":
            index += 1
            function = {"name": text, "arguments": ""}
            calls[index] = {"id": new_id("call_"), "type": "function", "function": function}
        elif kind == "arguments":
            call = calls.setdefault(index, {"function": {"arguments": ""}})
            call["function"]["arguments"] += text
        else:
            message[kind] = message.get(kind, "") + text
    if "reasoning" in message:  # clients disagree on its name
        message["reasoning_content"] = message["reasoning"]
    if calls:
        message["tool_calls"] = [
            call | {"index": index} if streamed else call for index, call in calls.items()
        ]
    return message
