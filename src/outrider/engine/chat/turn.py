"""One reply of a chat model. `LLM.chat`, the command line and the server all come this way."""

import re
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from outrider.core.request import Request
from outrider.core.text import Markup, Thought
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.parser import ReplyParser, as_message
from outrider.engine.chat.reply_grammar import is_constrained, reply_grammar
from outrider.outputs import CompletionOutput
from outrider.sampling_params import SamplingParams

if TYPE_CHECKING:
    from outrider.engine.engine import Engine


class Turn:
    def __init__(self, engine: "Engine", chat: Conversation) -> None:
        if chat.must_call and not chat.tools:
            raise ValueError("tool_choice: it needs at least one function in tools")
        self._engine, self._chat, self._tokenizer = engine, chat, engine.require_tokenizer("chat")
        dialect = engine.dialect(chat.template)
        self.text = dialect.render(chat)  # for `Tokenizer.encode_rendered`
        self.expected = dialect.expectation(chat, self.text)
        thinking, form = self.expected.thinking, self.expected.tool_format
        markup = [thinking.start, thinking.end, *thinking.markup] if thinking else []
        markup += [form.markup] if form else []
        self._markers = self._tokenizer.added_tokens_in(" ".join(markup))
        special = self._markers.keys() & self._tokenizer.special_tokens
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def requests(
        self, prompt: list[int], params: SamplingParams, cache_salt: str | None = None
    ) -> list[Request]:
        grammar = None
        if params.structured_outputs:  # which binds all the text, so there is no thought
            self.expected = replace(self.expected, thought="is over", answer_is_json=True)
        elif is_constrained(self._chat):
            known = self._engine.require_grammars().tokenizer
            markers = {text: x for text, x in self._markers.items() if known.is_special_token(x)}
            # With no messages, so that the next turn finds it checked.
            asked = replace(self._chat, messages=[], variables={})
            grammar = partial(reply_grammar, asked, self.expected, markers)
        markup = Markup(frozenset(self._markers.values()), self._thought())
        return self._engine.make_requests(
            prompt, params, cache_salt=cache_salt, markup=markup, grammar=grammar
        )

    def parser(self) -> ReplyParser:
        return ReplyParser(self.expected)

    def finish(self, output: CompletionOutput, params: SamplingParams) -> None:
        """Gives a whole output its `message`."""
        parts = self.parser().feed(output.text, output.finish_reason or "abort")
        output.message = {"role": "assistant", "content": ""} | as_message(parts)
        output.text = self.plain(output.text, params)

    def plain(self, text: str, params: SamplingParams) -> str:
        """Without the special tokens that were kept only for the parser."""
        return self._special.sub("", text) if params.skip_special_tokens else text

    def _thought(self) -> Thought | None:
        thinking, form = self.expected.thinking, self.expected.tool_format
        if not thinking or self.expected.thought == "is over":
            return None
        calls = form.lead.split()[:1] if form and form.is_marked else []
        closing = self._tokenizer.encode_piece(thinking.end + thinking.after)
        start = "" if self.expected.thought == "is open" else thinking.start.strip()
        return Thought(start, [thinking.end, *calls], closing)
