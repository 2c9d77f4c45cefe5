"""/v1/responses, without stored state."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import count

from outrider.engine.chat.parser import Kind, Part, new_id
from outrider.outputs import CompletionOutput
from outrider.server.chat_input import chat_requests
from outrider.server.errors import ApiError, renaming
from outrider.server.model import ServedModel
from outrider.server.protocol import Json, ResponsesBody
from outrider.server.reply import Event, Reply
from outrider.server.responses_input import as_chat
from outrider.server.responses_tools import OfferedTools, Origin, free_text


class OutputItem:
    """A thought, a message or a function call, and the events that tell of its growth."""

    def __init__(self, first: Part, index: int, tool: Origin) -> None:
        self.kind: Kind = "arguments" if first.kind == "call" else first.kind
        self.status = "in_progress"
        self._pieces: list[str] = []
        self._index = index
        self._fields: Json
        if first.kind == "call":
            self._id, self._topic = new_id("fc_"), "function_call_arguments"
            self._fields = {"type": "function_call", "call_id": new_id("call_"), "name": tool.name}
            self._fields |= {"namespace": tool.namespace} if tool.namespace else {}
        elif first.kind == "reasoning":
            self._id, self._topic = new_id("rs_"), "reasoning_text"
            self._fields = {"type": "reasoning", "summary": []}
        else:
            self._id, self._topic = new_id("msg_"), "output_text"
            self._fields = {"type": "message", "role": "assistant"}
        self._place: Json = {"item_id": self._id, "output_index": index}
        if first.kind != "call":
            self._place["content_index"] = 0
        self._text_fields: Json = self._place | ({"logprobs": []} if self.kind == "content" else {})

    def snapshot(self) -> Json:
        fields = self._fields | {"id": self._id, "status": self.status}
        if self.kind == "arguments":
            return fields | {"arguments": "".join(self._pieces)}
        return fields | {"content": [self._content()] if self._pieces else []}

    def open(self) -> Iterator[tuple[str, Json]]:
        yield "output_item.added", {"output_index": self._index, "item": self.snapshot()}
        if self.kind != "arguments":
            yield "content_part.added", self._place | {"part": self._content()}

    def grow(self, text: str) -> Iterator[tuple[str, Json]]:
        self._pieces.append(text)
        yield f"{self._topic}.delta", self._text_fields | {"delta": text}

    def close(self, status: str) -> Iterator[tuple[str, Json]]:
        self.status, text = status, "".join(self._pieces)
        if self.kind == "arguments":
            call = {"name": self._fields["name"], "arguments": text}
            yield f"{self._topic}.done", self._place | call
        else:
            yield f"{self._topic}.done", self._text_fields | {"text": text}
            yield "content_part.done", self._place | {"part": self._content()}
        yield "output_item.done", {"output_index": self._index, "item": self.snapshot()}

    def _content(self) -> Json:
        content: Json = {"type": self._topic, "text": "".join(self._pieces)}
        return content | ({"annotations": []} if self.kind == "content" else {})


class CustomCall(OutputItem):
    """The model writes its text inside JSON, so that is passed on only when it is whole."""

    def snapshot(self) -> Json:
        fields = super().snapshot()
        text = free_text(fields.pop("arguments"))
        return fields | {"type": "custom_tool_call", "input": text}

    def grow(self, text: str) -> Iterator[tuple[str, Json]]:
        self._pieces.append(text)
        return iter(())

    def close(self, status: str) -> Iterator[tuple[str, Json]]:
        self.status = status
        item = self.snapshot()
        yield "custom_tool_call_input.delta", self._place | {"delta": item["input"]}
        yield "custom_tool_call_input.done", self._place | {"input": item["input"]}
        yield "output_item.done", {"output_index": self._index, "item": item}


class ResponsesReply(Reply):
    def __init__(self, model: ServedModel, body: ResponsesBody) -> None:
        name, self._offered = model.name_for(body), OfferedTools(body.tools)
        with renaming(messages="input", response_format="text.format"):
            self.requests, turn = chat_requests(model, as_chat(body, self._offered))
        self._parser = turn.parser()
        self._thinking, self._shows_thought = turn.expected.thinking, body.include_reasoning
        self._has_thought = False
        self._spelling = model.spelling
        self._items: list[OutputItem] = []
        self._numbers = count()
        self._status = "in_progress"
        self._tokens: list[int] = []
        echoed = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls")
        self._header = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "temperature": self.requests[0].params.temperature,
            "top_p": self.requests[0].params.top_p,
            "store": False,
            "error": None,
            **{field: getattr(body, field) for field in (*echoed, "tool_choice")},
            "tools": self._offered.usable,
        }

    def whole(self, outputs: list[CompletionOutput]) -> Json:
        deque(self.events(*outputs), maxlen=0)  # for the items that they build
        return self._response()

    def opening(self) -> Iterator[Event]:
        yield self._event("created", {"response": self._response()})
        yield self.heartbeat()

    def events(self, delta: CompletionOutput) -> Iterator[Event]:
        return (self._event(kind, fields) for kind, fields in self._changes(delta))

    def heartbeat(self) -> Event:
        return self._event("in_progress", {"response": self._response()})

    def closing(self) -> Iterator[Event]:
        yield self._event(self._status, {"response": self._response()})

    def failure(self, error: ApiError) -> Iterator[Event]:
        self._status = "failed"
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        response = self._response() | {"error": cause | {"message": str(error)}}
        yield self._event("failed", {"response": response})

    def _changes(self, delta: CompletionOutput) -> Iterator[tuple[str, Json]]:
        items = self._items
        self._tokens += delta.token_ids
        for part in self._parser.feed(delta.text, delta.finish_reason):
            self._has_thought |= part.kind == "reasoning"
            if part.kind == "reasoning" and not self._shows_thought:
                continue
            if not items or part.kind != items[-1].kind:
                if items:
                    yield from items[-1].close("completed")
                tool = self._offered.origin(part.text) if part.kind == "call" else Origin("")
                items.append((CustomCall if tool.is_custom else OutputItem)(part, len(items), tool))
                yield from items[-1].open()
            if part.kind != "call":
                yield from items[-1].grow(part.text)
        if delta.finish_reason:
            self._status = "completed" if delta.finish_reason == "stop" else "incomplete"
            if items:
                yield from items[-1].close(self._status)

    def _event(self, kind: str, fields: Json) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self) -> Json:
        cut_short = self._status == "incomplete"
        return self._header | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [item.snapshot() for item in self._items],
            "usage": None if self._status == "in_progress" else self._usage(),
        }

    def _usage(self) -> Json:
        [request] = self.requests
        return {
            "input_tokens": request.prompt_length,
            "input_tokens_details": {
                "cached_tokens": request.num_cached_tokens or 0,
                "cache_write_tokens": 0,
            },
            "output_tokens": len(self._tokens),
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning_tokens()},
            "total_tokens": request.prompt_length + len(self._tokens),
        }

    def _count_reasoning_tokens(self) -> int:
        """The tokens up to the end of the thought, which comes first."""
        if not (self._has_thought and self._thinking):
            return 0
        recent, end = b"", self._thinking.end.encode()
        for number, token in enumerate(self._tokens, start=1):
            recent = recent[-len(end) :] + self._spelling.bytes_of(token)
            if end in recent:
                return number
        return len(self._tokens)
