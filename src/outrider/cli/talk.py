"""A conversation, kept within the context."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import Any

from outrider.cli.session import Session
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.parser import Part, as_message
from outrider.engine.chat.turn import Turn

Json = dict[str, Any]
# Is given each piece of a reply, as plain text and as parts
Display = Callable[[], AbstractContextManager[Callable[[str, list[Part]], None]]]

REPLY_SHARE, REPLY_TOKENS = 1 / 8, 1024  # the less of these is kept free for a reply


class Talk:
    def __init__(
        self, session: Session, sampling: Json, system: str | None, display: Display
    ) -> None:
        self._session, self._params, self._display = session, session.params(sampling), display
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Json] = []  # the user's and the model's, in pairs
        self._prepare([{"role": "user", "content": "?"}])  # is there a template?

    def clear(self) -> None:
        self._turns = []

    def retry(self) -> None:
        if not self._turns:
            raise ValueError("there is nothing to answer again")
        *self._turns, asked, _ = self._turns
        self.say(asked["content"])

    def say(self, text: str) -> None:
        turns, turn, prompt = self._fitted([*self._turns, {"role": "user", "content": text}])
        [request] = turn.requests(prompt, self._params)
        if dropped := (len(self._turns) + 1 - len(turns)) // 2:
            print(
                f"[The context is full, so {dropped} of the oldest turns are dropped]",
                file=sys.stderr,
            )
        parser, parts = turn.parser(), list[Part]()
        try:
            with self._display() as show, closing(self._session.run([request])) as steps:
                for _ in steps:
                    piece = request.transcript.read() if request.transcript else ""
                    parts += (fresh := parser.feed(piece, request.finish_reason))
                    show(turn.plain(piece, self._params), fresh)
        finally:
            self._turns = [*turns, {"role": "assistant", "content": ""} | as_message(parts)]
        self._session.report()

    def _fitted(self, turns: list[Json]) -> tuple[list[Json], Turn, list[int]]:
        """What is left has to be computed anew, so it makes room for many turns at once."""
        context = self._session.engine.capacity.context
        most = context - min(self._params.max_tokens or REPLY_TOKENS, int(context * REPLY_SHARE))
        while True:
            turn, prompt = self._prepare(turns)
            if len(prompt) <= most or len(turns) == 1:
                return turns, turn, prompt
            turns, most = turns[2:], context // 2

    def _prepare(self, turns: list[Json]) -> tuple[Turn, list[int]]:
        turn = Turn(engine := self._session.engine, Conversation(self._opening + turns))
        return turn, engine.require_tokenizer("chat").encode_rendered(turn.text).token_ids
