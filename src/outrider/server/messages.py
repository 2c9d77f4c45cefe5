"""/v1/messages and /v1/messages/count_tokens, as Anthropic has them."""

import json
from collections import deque
from collections.abc import Iterator

from outrider.engine.chat.parser import Kind, Part, new_id
from outrider.engine.chat.values import to_json
from outrider.outputs import CompletionOutput
from outrider.server.chat_input import chat_requests, shows_thoughts
from outrider.server.errors import ApiError, renaming
from outrider.server.messages_input import as_chat
from outrider.server.model import ServedModel
from outrider.server.protocol import Json, MessagesBody, parse
from outrider.server.reply import Event, Reply
from outrider.server.tokenization import chat_tokens

# Each kind of part's delta, and the key that holds its text
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # clients drop a thought that has none


class Block:
    def __init__(self, first: Part, index: int) -> None:
        self.kind: Kind = "arguments" if first.kind == "call" else first.kind
        self._pieces: list[str] = []
        self._place = {"index": index}
        self._empty: Json = {"type": "text", "text": ""}
        if first.kind == "call":
            self._empty = {
                "type": "tool_use",
                "id": new_id("toolu_"),
                "name": first.text,
                "input": {},
            }
        elif first.kind == "reasoning":
            self._empty = {"type": "thinking", "thinking": "", "signature": ""}

    def open(self) -> Event:
        return {"type": "content_block_start", **self._place, "content_block": self._empty}

    def grow(self, text: str) -> Event:
        self._pieces.append(text)
        kind, key = DELTAS[self.kind]
        return self._delta({"type": kind, key: text})

    def close(self) -> Iterator[Event]:
        if self.kind == "reasoning":
            yield self._delta({"type": "signature_delta", "signature": SIGNATURE})
        yield {"type": "content_block_stop", **self._place}

    def whole(self) -> Json:
        text = "".join(self._pieces)
        if self.kind == "arguments":
            return self._empty | {"input": _as_input(text)}
        signed = {"signature": SIGNATURE} if self.kind == "reasoning" else {}
        return self._empty | {DELTAS[self.kind][1]: text} | signed

    def _delta(self, delta: Json) -> Event:
        return {"type": "content_block_delta", **self._place, "delta": delta}


class MessagesReply(Reply):
    def __init__(self, model: ServedModel, body: MessagesBody) -> None:
        self._header = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model.name_for(body),
        }
        with renaming(response_format="output_config.format", stop="stop_sequences"):
            self.requests, turn = chat_requests(model, chat := as_chat(body))
        self._shows_thoughts = shows_thoughts(chat)
        self._parser = turn.parser()
        self._blocks: list[Block] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._num_generated = 0

    def whole(self, outputs: list[CompletionOutput]) -> Json:
        deque(self.events(*outputs), maxlen=0)  # for the blocks that they build
        return self._message()

    def events(self, delta: CompletionOutput) -> Iterator[Event]:
        blocks = self._blocks
        if not self._num_generated:  # only now is it known how much of the prompt was cached
            yield {"type": "message_start", "message": self._message()}
        self._num_generated += len(delta.token_ids)
        for part in self._parser.feed(delta.text, delta.finish_reason):
            if not blocks or part.kind != blocks[-1].kind:
                yield from blocks[-1].close() if blocks else ()
                blocks.append(Block(part, len(blocks)))
                yield blocks[-1].open()
            if part.kind != "call" and (self._shows_thoughts or part.kind != "reasoning"):
                yield blocks[-1].grow(part.text)
        if delta.finish_reason:
            yield from blocks[-1].close() if blocks else ()
            stop = delta.stop_reason if isinstance(delta.stop_reason, str) else None
            reason = (
                "stop_sequence" if stop else "tool_use" if self._parser.num_calls else "end_turn"
            )
            reason = "max_tokens" if delta.finish_reason == "length" else reason
            self._ending = {"stop_reason": reason, "stop_sequence": stop}

    def heartbeat(self) -> Event:
        return {"type": "ping"}

    def closing(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterator[Event]:
        yield error.for_anthropic()

    def _message(self) -> Json:
        content = [block.whole() for block in self._blocks]
        return self._header | {"content": content, **self._ending, "usage": self._usage()}

    def _usage(self) -> Json:
        [request] = self.requests
        cached = request.num_cached_tokens or 0
        return {
            "input_tokens": request.prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._num_generated,
        }


def count_tokens(model: ServedModel, fields: Json) -> Json:
    model.name_for(body := parse(fields, MessagesBody))
    return {"input_tokens": len(chat_tokens(model, as_chat(body)))}


def _as_input(arguments: str) -> Json:
    """It has to be an object, even for a call that was cut short."""
    try:
        parsed = json.loads(to_json(json.loads(arguments)))
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}
