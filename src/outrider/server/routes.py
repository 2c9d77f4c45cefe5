"""The routes that generate text, for the server and for batch files."""

from collections.abc import Callable
from typing import Any, NamedTuple

from outrider.server import protocol
from outrider.server.chat import ChatReply
from outrider.server.completions import CompletionReply
from outrider.server.messages import MessagesReply
from outrider.server.model import ServedModel
from outrider.server.reply import Reply
from outrider.server.responses import ResponsesReply


class Route(NamedTuple):
    body: type[protocol.GenerationBody]
    reply: Callable[[ServedModel, Any], Reply]


GENERATING = {
    "/v1/chat/completions": Route(protocol.ChatBody, ChatReply),
    "/v1/completions": Route(protocol.CompletionBody, CompletionReply),
    "/v1/responses": Route(protocol.ResponsesBody, ResponsesReply),
    "/v1/messages": Route(protocol.MessagesBody, MessagesReply),
}
