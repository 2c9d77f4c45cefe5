"""The model's tokenizer and chat template."""

import functools
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from outrider import patience
from outrider.config.options import EngineOptions
from outrider.core.text import Decode
from outrider.loading.chat_template import is_data
from outrider.loading.repository import Repository
from outrider.loading.tokenizer import TokenizersBackend, load_tokenizer
from outrider.sampling.grammar import Grammars, Vocabulary

Message = Mapping[str, Any]

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "tiktoken.model",
)
# Put inside a special token that a message spells out. The text is tokenized in pieces between
# seams, so such a token stays text, and cannot end a turn or forge one.
SEAM = secrets.token_hex(16)
PIECE = 1 << 16  # characters
TOKENS_AT_A_CUT = 64  # more than cutting a text there can add


class Encoded(NamedTuple):
    text: str | None
    token_ids: list[int]
    embeddings: Any = None  # a tensor with a row for each token, which is then only a stand-in


def open_tokenizer(repository: Repository, options: EngineOptions) -> "Tokenizer | None":
    if options.skip_tokenizer_init:
        return None
    return Tokenizer(tokenizer_files(repository, options), options.trust_remote_code)


def tokenizer_files(repository: Repository, options: EngineOptions) -> Repository:
    """An adapter may have been trained with more tokens, or another template."""
    if options.tokenizer:
        return Repository(options.tokenizer, as_it_is=True)
    adapter = repository.adapter
    return adapter if adapter and has_tokenizer(adapter) else repository


def has_tokenizer(repository: Repository) -> bool:
    if repository.gguf:
        return bool(repository.gguf.vocabulary.tokens)
    return any((repository.folder / name).is_file() for name in VOCABULARY_FILES)


class Tokenizer:
    def __init__(self, repository: Repository, trust_remote_code: bool = False) -> None:
        self.name = repository.name
        if not has_tokenizer(repository):
            raise ValueError(
                f"{self.name} has no tokenizer.json; name a tokenizer, or set skip_tokenizer_init"
            )
        try:
            self.library = load_tokenizer(repository, trust_remote_code)
        except Exception as error:  # the Rust parser raises the base class
            raise ValueError(f"the tokenizer of {self.name} does not load: {error}") from error
        added = self.library.added_tokens_decoder.values()
        self.added_tokens = {x.content: i for i, x in self.library.added_tokens_decoder.items()}
        markers = sorted(
            (x for x in self.added_tokens if len(x.strip()) > 1), key=len, reverse=True
        )
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._repository = repository
        self.special_tokens = {token.content for token in added if token.special}
        spellings = "|".join(re.escape(text) for text in self.special_tokens if len(text) > 1)
        self._start_of_special = re.compile(f"(?={spellings or '(?!)'}).", re.DOTALL)

    def from_transformers(self) -> Any:
        """It is used from then on, so a caller who changes it changes the engine's."""
        if isinstance(self.library, TokenizersBackend):
            self.library = self.library.as_transformers()
        return self.library

    @property
    def eos_ids(self) -> set[int]:
        return {
            each for each in (self.library.eos_token_id, self._end_of_turn()) if each is not None
        }

    def _end_of_turn(self) -> int | None:
        """The special token that the template puts after a reply. A fine-tune's configs often name
        only its base model's."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": SEAM}]
        try:
            _, found, after = self.apply_template(turns).rpartition(SEAM)
        except ValueError:
            return None
        added = self.library.added_tokens_decoder
        first = self.encode(after.lstrip(), add_special_tokens=False)[:1]
        is_marker = found and first and first[0] in added and added[first[0]].content.strip()
        return first[0] if is_marker else None

    def grammars(self, vocab_size: int, eos_ids: set[int]) -> Grammars | None:
        """None if llguidance cannot read this tokenizer, or no token could end a grammar."""
        backend = getattr(self.library, "backend_tokenizer", None)
        ends = sorted(token for token in eos_ids if token < vocab_size)
        if backend is None or not ends:
            return None
        library = self.library
        return Grammars(lambda: Vocabulary(backend.to_str(), max(vocab_size, len(library)), ends))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        patience.check()
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"prompt: character {error.start} is not valid Unicode") from None
        return self.library.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def start_of_last(self, count: int, text: str) -> int:
        """Where to cut a text so that well over `count` tokens are left, or 0 if it has not so
        many. Its time and memory go by `count`, and not by the text."""
        found, start = 0, len(text)
        while found <= count < len(text) > PIECE and start > 0:
            start = max(0, (end := start) - PIECE)
            found += len(self.encode_rendered(text[start:end]).token_ids) - TOKENS_AT_A_CUT
        return start if found > count else 0

    def encode_piece(self, text: str) -> list[int]:
        """As it is within a text. SentencePiece puts a space before one, so a newline goes first
        and is dropped."""
        newline = self.encode("\n", add_special_tokens=False)
        ids = self.encode("\n" + text, add_special_tokens=False)
        return ids[len(newline) :] if ids[: len(newline)] == newline else self.encode(text, False)

    def decoder(self, skip_special_tokens: bool, kept: Collection[int] = ()) -> Decode:
        """The special tokens in `kept` are never skipped."""
        # The clean-up rewrites text already streamed, and is wrong for code.
        decode = functools.partial(self.library.decode, clean_up_tokenization_spaces=False)
        if not (skip_special_tokens and kept):
            return functools.partial(decode, skip_special_tokens=skip_special_tokens)
        special = self._special_ids
        return lambda ids: decode(
            [x for x in ids if x in kept or x not in special], skip_special_tokens=False
        )

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        return {self.added_tokens[each] for each in self.special_tokens}

    @property
    def tekken_version(self) -> int | None:
        config = (self._repository.read_json("tekken.json") or {}).get("config", {})
        return int(config["version"].removeprefix("v")) if "version" in config else None

    def added_tokens_in(self, text: str) -> dict[str, int]:
        return {each: self.added_tokens[each] for each in self._marker.findall(text)}

    def as_text(self, text: str) -> str:
        """For `encode_rendered`, which then finds no special token in it."""
        # A function, unlike a template, lets other threads run between matches.
        return self._start_of_special.sub(lambda found: found[0] + SEAM, text)

    def apply_template(self, messages: Sequence[Message], **variables: Any) -> str:
        if not variables.get("chat_template"):
            if not (template := self.library.chat_template):
                raise ValueError(
                    f"{self.name} has no chat template; give it one (--chat-template), or raw "
                    "prompts (--raw)"
                )
            if isinstance(template, str) and "{" not in template:
                raise ValueError(
                    f"{self.name} has no chat template, only the name of one, {template!r}; give "
                    "it one, or raw prompts"
                )
        try:
            library = self.library if is_data((messages, variables)) else self.from_transformers()
            return library.apply_chat_template(messages, tokenize=False, **variables)
        except Exception as error:  # a template is a program, and fails in any way it likes
            raise ValueError(f"messages: the chat template refuses them: {error}") from None

    def encode_rendered(self, text: str) -> Encoded:
        first, *others = text.split(SEAM)
        ids = self.encode(first, add_special_tokens=False)  # the template has written those
        for piece in others:
            ids += self.encode_piece(piece)
        return Encoded("".join([first, *others]), ids)

    def check_same_ids(self, draft: Repository, trust_remote_code: bool) -> None:
        """Either may have extra ids at the end, but a shared id has to mean the same to both."""
        ours = {index: token for token, index in self.library.get_vocab().items()}
        if draft.gguf:  # only its token list is needed, so any pre-tokenizer will do
            theirs = dict(enumerate(draft.gguf.vocabulary.tokens))
        else:
            vocabulary = Tokenizer(draft, trust_remote_code).library.get_vocab()
            theirs = {index: token for token, index in vocabulary.items()}
        for index, token in sorted(theirs.items()):
            if ours.get(index, token) != token:
                raise ValueError(
                    f"speculative_config: the draft model {draft.name} has another tokenizer than "
                    f"{self.name}: its token {index} is {token!r}, not {ours[index]!r}"
                )
