"""The tokenizer that a GGUF file describes. It gives the ids that llama.cpp gives."""

import re
from itertools import chain, repeat
from typing import Any

import msgspec
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from outrider.loading.gguf.splitting import SPLITTINGS
from outrider.validation import parse

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # types of token
SPACE = "▁"  # as SentencePiece writes it
TEMPLATE_KEY = "tokenizer.chat_template"
# A file names one end-of-sequence token, where its model's generation config named several.
ENDS_OF_TEXT = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "[EOS]", "[EOT]", "<end_of_turn>", "<turn|>", "<|eot|>", "<|eom|>"),
    *("<|return|>", "<|call|>"),
)
NEXT_SPEAKERS = ("<|user|>", "<|observation|>")  # with which GLM ends its turn
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")


UNIQUE = "\U0010fffd"  # a private character, which tells apart tokens of one spelling
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_ALPHABET = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


def in_byte_alphabet(data: bytes) -> str:
    """As byte-level vocabularies spell them."""
    return data.decode("latin-1").translate(_BYTE_ALPHABET)


class Vocabulary(msgspec.Struct):
    """The keys under tokenizer.ggml."""

    model: str = "none"
    pre: str = "default"
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    mask_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    strips_after_added: bool = False  # Phi-3 drops the space after such tokens. No key says so.

    def __post_init__(self) -> None:
        """The converters of many fine-tunes give the end of a turn the type of plain text."""
        kinds = zip(self.tokens, chain(self.token_type, repeat(NORMAL)))
        self.token_type = [CONTROL if token in ENDS_OF_TEXT else kind for token, kind in kinds]

    @property
    def end_ids(self) -> list[int]:
        named = {self.eos_token_id, self.eot_token_id, self.eom_token_id}
        ends = {*ENDS_OF_TEXT, *NEXT_SPEAKERS}
        if "<|return|>" in self.tokens:  # gpt-oss goes on after the end of its thought
            ends.remove("<|end|>")
        spelled = {index for index in self._of_type(CONTROL) if self.tokens[index] in ends}
        given = (index for index in named | spelled if index is not None)
        return sorted(index for index in given if self.text(index) or not self.tokens)

    def text(self, index: int | None) -> str | None:
        return self.tokens[index] if index is not None and 0 <= index < len(self.tokens) else None

    def tokenizer(self) -> Tokenizer:
        ids, texts = self._spellings()
        if self.model == "gpt2":
            tokenizer, adds_bos = self._byte_level(ids)
        elif self.model == "llama":
            tokenizer, adds_bos = self._sentencepiece(ids, self._implied_merges(ids)), True
        elif self.model == "gemma4":
            tokenizer, adds_bos = self._sentencepiece(ids, self._listed_merges(ids)), True
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        else:
            raise ValueError(f"its kind, {self.model!r}, is not supported; set tokenizer")
        for kinds, special in (((UNKNOWN, CONTROL, UNUSED), True), ((USER_DEFINED,), False)):
            tokenizer.add_tokens([self._added(texts[i], special) for i in self._of_type(*kinds)])
        tokenizer.decoder = self._decoder(texts)
        adds_bos = adds_bos if self.add_bos_token is None else self.add_bos_token
        tokenizer.post_processor = self._framing(adds_bos)
        return tokenizer

    def _spellings(self) -> tuple[dict[str, int], list[str]]:
        """Tokens may be empty, or have the text of a later one, which is then the one that a text
        is encoded to. The library needs each to have a text of its own."""
        ids, texts = {}, list(self.tokens)
        for index in reversed(range(len(texts))):
            if not texts[index] or texts[index] in ids:
                texts[index] += f"{UNIQUE}{index}"
            ids[texts[index]] = index
        return ids, texts

    def _decoder(self, texts: list[str]) -> Any:
        steps: list[Any] = [decoders.Replace(Regex(rf"{UNIQUE}\d+"), "")] * (texts != self.tokens)
        if self.model != "gpt2":
            steps += [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
            return decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * self.add_space_prefix])
        # An added token is plain text, even if all its letters are in the byte alphabet.
        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        for text in (self.tokens[index] for index in self._of_type(CONTROL, USER_DEFINED)):
            if not text.isascii() and alphabet.issuperset(text):
                whole = Regex(rf"\A{re.escape(text)}\z")
                steps.append(decoders.Replace(whole, in_byte_alphabet(text.encode())))
        return decoders.Sequence([*steps, decoders.ByteLevel()]) if steps else decoders.ByteLevel()

    def _listed_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Without those that name a token which the vocabulary lacks."""
        pairs = ((each[0] + a, b) for each in self.merges for a, _, b in [each[1:].partition(" ")])
        return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]

    def _added(self, text: str, special: bool) -> AddedToken:
        strips = self.strips_after_added and text not in NEVER_STRIPPING
        return AddedToken(text, rstrip=strips, normalized=False, special=special)

    def _of_type(self, *kinds: int) -> list[int]:
        return [i for i, kind in enumerate(self.token_type) if kind in kinds]

    def _byte_level(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        if (splitting := SPLITTINGS.get(self.pre)) is None:
            raise ValueError(f"its pre-tokenizer {self.pre!r} is not supported; set tokenizer")
        merges = self._listed_merges(ids)
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        return tokenizer, splitting.adds_bos

    def _implied_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins whichever two neighbours make the best-scoring token."""
        ranked = self._of_type(NORMAL)
        ranked.sort(key=lambda index: -self.scores[index] if self.scores else 0)
        return [
            (token[:cut], token[cut:])
            for token in map(self.tokens.__getitem__, ranked)
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]

    def _sentencepiece(self, ids: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
        unknown = self.text(self.unknown_token_id or 0)
        tokenizer = Tokenizer(
            models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        lead = int(self.add_space_prefix)
        tokenizer.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend(SPACE)] * lead, normalizers.Replace(" ", SPACE)]
        )
        return tokenizer

    def _framing(self, adds_bos: bool) -> Any:
        wanted = {
            "bos": self.bos_token_id if adds_bos else None,
            "eos": self.eos_token_id if self.add_eos_token else None,
        }
        marks = {
            name: {"id": name, "ids": [index], "tokens": [text]}
            for name, index in wanted.items()
            if (text := self.text(index))
        }
        pieces = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in marks]
        return processors.TemplateProcessing(pieces, special_tokens=list(marks.values()))


def read_vocabulary(metadata: dict[str, Any], source: str) -> Vocabulary:
    prefix = "tokenizer.ggml."
    keys = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    if keys.get("model") == "llama":  # SentencePiece's own defaults
        keys = {"bos_token_id": 1, "eos_token_id": 2} | keys
        # llama.cpp goes by the name alone, and so misses fine-tunes and "Phi 3 Mini".
        names = f"{metadata.get('general.architecture')} {metadata.get('general.name')}"
        keys["strips_after_added"] = bool(re.search("phi-?3", names, re.IGNORECASE))
    return parse(keys, Vocabulary, source)


def chat_template(metadata: dict[str, Any]) -> str | dict[str, str] | None:
    """By name, if there are several."""
    prefix, default = f"{TEMPLATE_KEY}.", metadata.get(TEMPLATE_KEY)
    named = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    return {"default": default} | named if default and named else default
