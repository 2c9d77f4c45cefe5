"""The model's tokenizer and chat template."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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
            _, found, after = self.render_chat(turns, add_generation_prompt=False).rpartition(SEAM)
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
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"prompt: character {error.start} is not valid Unicode") from None
        return self.library.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decoder(self, skip_special_tokens: bool) -> Decode:
        # The clean-up rewrites text already streamed, and is wrong for code.
        return functools.partial(
            self.library.decode,
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> Encoded:
        return self.encode_rendered(self.render_chat(messages, **variables))

    def render_chat(self, messages: Sequence[Message], **variables: Any) -> str:
        """The conversation as text for `encode_rendered`."""
        if not (self.library.chat_template or variables.get("chat_template")):
            raise ValueError(f"{self.name} has no chat template; give it raw prompts (--raw)")
        template = variables.get("chat_template") or self.library.chat_template
        if (
            template is self.library.chat_template
            and isinstance(template, str)
            and "{" not in template
        ):
            raise ValueError(
                f"{self.name} has no chat template, only the name of one, {template!r}; give a "
                "chat_template, or raw prompts (--raw)"
            )
        if isinstance(messages, str | Mapping) or not messages:
            raise ValueError("messages: expected a list of at least one message")
        variables.setdefault("add_generation_prompt", True)
        plain = [_with_plain_content(message) for message in messages]
        for message in plain:
            if message["role"] != "assistant":  # the model's own markers have to come back as such
                message["content"] = self._start_of_special.sub(rf"\g<0>{SEAM}", message["content"])
        try:
            library = self.library if is_data((plain, variables)) else self.from_transformers()
            return library.apply_chat_template(plain, tokenize=False, **variables)
        except Exception as error:  # a template is a program, and fails in any way it likes
            raise ValueError(f"messages: the chat template refuses them: {error}") from None

    def encode_rendered(self, text: str) -> Encoded:
        pieces = text.split(SEAM)
        # The template has written the special tokens already.
        ids = self.encode(pieces[0], add_special_tokens=False)
        for piece in pieces[1:]:
            # SentencePiece puts a space before a text, so a newline goes first and is dropped.
            newline = self.encode("\n", add_special_tokens=False)
            ids += self.encode("\n" + piece, add_special_tokens=False)[len(newline) :]
        return Encoded("".join(pieces), ids)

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


def _with_plain_content(message: Message) -> dict[str, Any]:
    match message:
        case {"role": str(), "content": str()}:
            return dict(message)
        case {"role": str(), "content": [*parts]} if all(map(_is_text_part, parts)):
            return {**message, "content": "\n".join(part["text"] for part in parts)}
        case {"role": "assistant"} if message.get("content") is None:
            return {**message, "content": ""}
        case {"content": [*parts]} if kinds := [
            x.get("type") for x in parts if isinstance(x, Mapping) and not _is_text_part(x)
        ]:
            raise ValueError(
                f"messages: only text is supported, not a part of the type {kinds[0]!r}"
            )
    raise ValueError(f"messages: each needs a 'role' and a text 'content' (given {message!r:.80})")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
