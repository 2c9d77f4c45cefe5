"""Logprobs in the three shapes that clients read."""

from collections.abc import Sequence
from itertools import accumulate

from outrider.engine.engine import Engine
from outrider.outputs import Logprob, TokenLogprobs
from outrider.server.protocol import Json


class Spelling:
    """Names tokens, and knows their bytes even where those are only part of a character."""

    def __init__(self, engine: Engine) -> None:
        self._exact = engine.grammars.tokenizer if engine.grammars else None
        self._decode = engine.tokenizer.decoder(False) if engine.tokenizer else None

    def bytes_of(self, token: int) -> bytes:
        if self._exact and not self._exact.is_special_token(token):
            return self._exact.decode_bytes([token])
        return self._decode([token]).encode() if self._decode else b""

    def name(self, token: int, by_id: bool = False) -> str:
        if by_id or not (spelt := self.bytes_of(token)):
            return f"token_id:{token}"
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)

    def width(self, token: int) -> int:
        """How many characters start in the token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes_of(token))

    def for_completion(
        self, tokens: list[int], scores: Sequence[TokenLogprobs | None], offset: int, by_id: bool
    ) -> Json:
        starts = accumulate(map(self.width, tokens), initial=offset)
        return {
            "tokens": [self.name(token, by_id) for token in tokens],
            "token_logprobs": [row[t].logprob if row else None for t, row in zip(tokens, scores)],
            "top_logprobs": [self._by_name(row, by_id) if row else None for row in scores],
            "text_offset": [max(0, start) for start in starts][:-1],
        }

    def for_chat(
        self, tokens: list[int], scores: list[TokenLogprobs], alternatives: int, by_id: bool
    ) -> Json:
        def entry(token: int, row: TokenLogprobs) -> Json:
            name, spelt = self.name(token, by_id), list(self.bytes_of(token))
            return {"token": name, "logprob": row[token].logprob, "bytes": spelt}

        return {
            "content": [
                entry(token, row)
                | {"top_logprobs": [entry(other, row) for other in _ranked(row)[:alternatives]]}
                for token, row in zip(tokens, scores)
            ]
        }

    def for_prompt(self, scores: list[TokenLogprobs]) -> list[Json | None]:
        """vLLM's `prompt_logprobs`."""

        def entry(token: int, score: Logprob) -> Json:
            return {"logprob": score.logprob, "rank": score.rank, "decoded_token": self.name(token)}

        return [None, *({str(token): entry(token, row[token]) for token in row} for row in scores)]

    def _by_name(self, row: TokenLogprobs, by_id: bool) -> dict[str, float]:
        named: dict[str, float] = {}
        for token in _ranked(row):
            name = self.name(token, by_id)
            # Two tokens can have one spelling, and neither may hide the other.
            named[self.name(token, by_id=True) if name in named else name] = row[token].logprob
        return named


def _ranked(row: TokenLogprobs) -> list[int]:
    return sorted(row, key=lambda token: row[token].rank)
