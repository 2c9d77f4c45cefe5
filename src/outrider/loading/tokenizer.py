"""A model's tokenizer, without the seconds that importing transformers takes."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from outrider.loading.chat_template import Templates, choose_template, render
from outrider.loading.ranks import read_tekken, read_tiktoken
from outrider.loading.repository import Repository

CONFIG = "tokenizer_config.json"
ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# These settings put something else in the place of what tokenizer.json says.
OVERRIDING_KEYS = ("fix_mistral_regex", "fast_tokenizer_files")
# These have had their effect once the backend is built.
SPENT_KEYS = (
    *("added_tokens_decoder", "additional_special_tokens", "model_specific_special_tokens"),
    *("chat_template", "tokenizer_class", "tokenizer_file", "auto_map", "backend"),
)


class TokenizersBackend:
    """What the engine uses of transformers' class of this name, with the same results."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        roles: dict[str, str],
        chat_template: Templates,
        **settings: Any,
    ) -> None:
        self.backend_tokenizer, self.chat_template = backend, chat_template
        self.special_tokens_map, self._settings = roles, settings
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.vocab_size = backend.get_vocab_size(with_added_tokens=False)
        self.eos_token_id = backend.token_to_id(eos) if (eos := roles.get("eos_token")) else None

    def as_transformers(self) -> Any:
        """From memory: by now the files may be gone, or be another model's."""
        import transformers  # slow

        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=self.backend_tokenizer,
            chat_template=self.chat_template,
            **self._settings | self.special_tokens_map,
        )

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str | None]:
        return [*map(self.backend_tokenizer.id_to_token, ids)]

    def encode(self, text: str, add_special_tokens: bool, verbose: bool = False) -> list[int]:
        # A batch lets go of the GIL, so a long prompt does not hold up a server's steps.
        [encoding] = self.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return encoding.ids

    def decode(
        self, ids: list[int], skip_special_tokens: bool, clean_up_tokenization_spaces: bool = False
    ) -> str:
        assert not clean_up_tokenization_spaces
        return self.backend_tokenizer.decode(ids, skip_special_tokens)

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        tokenize: bool = False,
        **variables: Any,
    ) -> str:
        """For plain data only. transformers' own makes that of functions and other objects."""
        assert not tokenize
        if not all(isinstance(each, dict) for each in (*(tools or ()), *(documents or ()))):
            raise ValueError("each tool and each document has to be a JSON object")
        if continue_final_message and add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt exclude each other")
        variables |= {
            "tools": tools,
            "documents": documents,
            "add_generation_prompt": add_generation_prompt,
        }
        template = choose_template(self.chat_template, chat_template, tools is not None)
        key = "content" if continue_final_message is True else continue_final_message or None
        return render(template, conversation, self.special_tokens_map | variables, key)


def load_tokenizer(repository: Repository, trust_remote_code: bool) -> Any:
    """A `TokenizersBackend`, or one of transformers' where the files leave any doubt."""
    if gguf := repository.gguf:
        backend, roles = gguf.vocabulary.tokenizer(), gguf_roles(repository)
        _add_tokens(backend, [], [AddedToken(text, special=True) for text in roles.values()], [])
        return TokenizersBackend(backend, roles, gguf.chat_template)
    config = repository.read_json(CONFIG) or {}
    is_its_own = (trust_remote_code and "auto_map" in config) or any(
        map(config.get, OVERRIDING_KEYS)
    )
    if not is_its_own and (read := _read_backend(repository, config)):
        if (repository.folder / "tekken.json").is_file():
            config = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True} | config
        if (own := _from_files(read, repository, config)) is not None:
            return own
    library = load_with_transformers(repository, trust_remote_code)
    if theirs := getattr(library, "backend_tokenizer", None):
        _settle(theirs, config, library.bos_token)
    return library


def _read_backend(repository: Repository, config: dict[str, Any]) -> tokenizers.Tokenizer | None:
    if (path := repository.folder / "tokenizer.json").is_file():
        return tokenizers.Tokenizer.from_file(str(path))
    if tekken := repository.read_json("tekken.json"):
        return read_tekken(tekken)
    if (repository.folder / "tiktoken.model").is_file() and "kimi" in str(config.get("auto_map")):
        added = config.get("added_tokens_decoder", {})
        return read_tiktoken(repository, {int(i): each["content"] for i, each in added.items()})
    return None


def _settle(backend: tokenizers.Tokenizer, config: dict[str, Any], bos: str | None) -> None:
    """tokenizer.json may have training's padding, and lack the BOS that its config asks for."""
    backend.no_truncation()
    backend.no_padding()
    first = backend.token_to_id(bos) if bos else None
    if config.get("add_bos_token") and first is not None and backend.encode("").ids[:1] != [first]:
        mark = {"id": "bos", "ids": [first], "tokens": [bos]}
        steps = [
            backend.post_processor,
            processors.TemplateProcessing("bos $A", special_tokens=[mark]),
        ]
        backend.post_processor = processors.Sequence([each for each in steps if each is not None])


def load_with_transformers(repository: Repository, trust_remote_code: bool) -> Any:
    import transformers  # slow

    if trust_remote_code and "auto_map" in (repository.read_json(CONFIG) or {}):
        # The files fetched so far include no code, so that has to come from the same hub commit.
        name, revision = repository.origin.name, repository.origin.revision
        return transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=True
        )
    if (repository.folder / "tokenizer.json").is_file():
        # As the file says. A family's class would put its own way of splitting text in its place.
        return transformers.PreTrainedTokenizerFast.from_pretrained(repository.folder)
    has_readers = all(map(find_spec, ("sentencepiece", "google", "google.protobuf")))
    if (repository.folder / "tokenizer.model").is_file() and not has_readers:
        raise ValueError(
            "tokenizer.model needs two more packages: pip install 'outrider[sentencepiece]'"
        )
    return transformers.AutoTokenizer.from_pretrained(repository.folder, trust_remote_code=False)


def gguf_roles(repository: Repository) -> dict[str, str]:
    assert repository.gguf
    vocabulary = repository.gguf.vocabulary
    ids = {"bos_token": vocabulary.bos_token_id, "eos_token": vocabulary.eos_token_id}
    return {role: text for role, index in ids.items() if (text := vocabulary.text(index))}


def _from_files(
    backend: tokenizers.Tokenizer, repository: Repository, config: dict[str, Any]
) -> TokenizersBackend | None:
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    added = backend.get_added_tokens_decoder()
    older: dict[str, Any] = {}
    if "added_tokens_decoder" in config:
        added = {int(i): _token(each, False) for i, each in config["added_tokens_decoder"].items()}
    else:  # before that key, there were two more files
        older = repository.read_json("special_tokens_map.json") or {}
        ids = {token.content: index for index, token in added.items()}
        if not (
            (repository.read_json("added_tokens.json") or {}).items() <= ids.items()
            and all(token.content in ids for token in _listed_tokens(older))
        ):
            return None  # only transformers knows how it ranks the three
    padding = {"pad_token": backend.padding["pad_token"]} if backend.padding else {}
    named = _named_tokens(padding | config | older)
    in_order = [added[index] for index in sorted(added)]
    _add_tokens(backend, in_order, [*named.values()], _listed_tokens(config))
    roles = {role: token.content for role, token in named.items()}
    _settle(backend, config, roles.get("bos_token"))
    settings = {k: v for k, v in config.items() if not (k.endswith("_token") or k in SPENT_KEYS)}
    listed = [token.content for token in _listed_tokens(config) or _listed_tokens(older)]
    settings |= {"extra_special_tokens": listed, "name_or_path": str(repository.folder)}
    return TokenizersBackend(backend, roles, _templates(repository, config), **settings)


def _named_tokens(settings: dict[str, Any]) -> dict[str, AddedToken]:
    """The usual roles come first, as a token that is new takes the next id."""
    given = dict.fromkeys(ROLES) | {k: v for k, v in settings.items() if k.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        given |= extra
    return {role: _token(each) for role, each in given.items() if isinstance(each, str | dict)}


def _listed_tokens(settings: dict[str, Any]) -> list[AddedToken]:
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(listed := settings.get(key), list) and listed:
            return [*map(_token, listed)]
    return []


def _token(stored: str | dict[str, Any], special: bool = True) -> AddedToken:
    given = {"content": stored} if isinstance(stored, str) else stored
    fields: dict[str, Any] = {"special": special} | given
    fields.pop("__type", None)
    return AddedToken(**fields)


def _add_tokens(
    backend: tokenizers.Tokenizer,
    added: list[AddedToken],
    named: list[AddedToken],
    listed: Iterable[AddedToken],
) -> None:
    """`added` replace the backend's own of the same text. The others only fill gaps."""
    known = {token.content for token in (*backend.get_added_tokens_decoder().values(), *added)}
    tokens = added + [token for token in (*named, *listed) if token.content not in known]
    has_role = {token.content for token in named}
    for token in tokens:
        if token.content in has_role:
            token.special = True
    backend.add_tokens(tokens)


def _templates(repository: Repository, config: dict[str, Any]) -> Templates:
    folder = repository.folder
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if named := {name: path.read_text("utf-8") for name, path in paths.items() if path.is_file()}:
        return named["default"] if named.keys() == {"default"} else named
    if isinstance(stored := config.get("chat_template"), list):
        return {each["name"]: each["template"] for each in stored}
    return stored
