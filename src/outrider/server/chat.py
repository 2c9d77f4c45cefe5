"""/v1/chat/completions"""

from typing import ClassVar

from outrider.engine.chat.parser import as_message
from outrider.outputs import CompletionOutput
from outrider.server.chat_input import chat_requests, shows_thoughts
from outrider.server.model import ServedModel
from outrider.server.protocol import ChatBody, Json
from outrider.server.reply import ChoicesReply


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    empty_choice: ClassVar[Json] = {"delta": {}}

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        super().__init__(model, body)
        self._body = body
        self.requests, turn = chat_requests(model, body)
        self._positions = [each.prompt_length for each in self.requests]
        self._parsers = [turn.parser() for _ in self.requests]

    def choice(self, output: CompletionOutput, is_first: bool, streamed: bool) -> Json | None:
        body, parser = self._body, self._parsers[output.index]
        earlier_calls = parser.num_calls
        parts = parser.feed(output.text, output.finish_reason)
        parts = [each for each in parts if shows_thoughts(body) or each.kind != "reasoning"]
        message = as_message(parts, earlier_calls, streamed)
        if is_first:  # a role sent sooner would count as the first token in benchmarks
            content = None if message and not streamed else ""  # null beside calls or a thought
            message = {"role": "assistant", "content": content} | message
        choice: Json = {"delta" if streamed else "message": message}
        is_cut = isinstance(output.stop_reason, str)  # a stop string may fall inside a call
        if output.finish_reason == "stop" and parser.num_calls and not is_cut:
            choice["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            top, by_id = body.top_logprobs or 0, body.return_tokens_as_token_ids
            spelling = self.model.spelling
            choice["logprobs"] = spelling.for_chat(output.token_ids, output.logprobs, top, by_id)
        if body.return_token_ids:
            choice["token_ids"] = output.token_ids
        if body.return_drafted:
            request, first = self.requests[output.index], self._positions[output.index]
            self._positions[output.index] += len(output.token_ids)
            choice["drafted"] = [
                {
                    "bytes": list(self.model.spelling.bytes_of(token)),
                    "accepted": at in request.drafted,
                }
                for at, token in enumerate(output.token_ids, first)
            ]
        return choice if message or len(choice) > 1 or output.finish_reason else None

    def prompt_fields(self) -> Json:
        request, fields = self.requests[0], Json()
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = request.tokens[: request.prompt_length]
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self.model.spelling.for_prompt(request.prompt_logprobs)
        return fields
