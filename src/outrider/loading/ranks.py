"""Vocabularies of ranked strings of bytes: Mistral's tekken.json, and Kimi's tiktoken.model."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from outrider.loading.gguf.splitting import SPLITTINGS
from outrider.loading.gguf.vocabulary import in_byte_alphabet
from outrider.loading.repository import Repository

# Of the tekken.json files that do not list their own
FIRST_SPECIAL_TOKENS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]
    [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE]
    [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"""


def read_tekken(stored: dict[str, Any]) -> Tokenizer:
    """The special tokens have the first ids."""
    settings = stored["config"]
    count = settings["default_num_special_tokens"]
    listed = {each["rank"]: each["token_str"] for each in stored.get("special_tokens") or ()}
    names = listed or dict(enumerate(FIRST_SPECIAL_TOKENS.split()))
    special = {index: names.get(index, f"<SPECIAL_{index}>") for index in range(count)}
    ranked = [each["token_bytes"] for each in stored["vocab"]]
    ranked = ranked[: settings["default_vocab_size"] - count]
    tokenizer = _from_ranks(ranked, count, special, settings["pattern"])
    tokenizer.add_tokens([AddedToken(x, special=True, normalized=False) for x in special.values()])
    return tokenizer


def read_tiktoken(repository: Repository, added: Mapping[int, str]) -> Tokenizer:
    """The file does not say how text is cut into words. This is Kimi's way."""
    lines = (repository.folder / "tiktoken.model").read_text().splitlines()
    ranked = [text for text, _ in sorted((line.split() for line in lines), key=lambda x: int(x[1]))]
    spare = range(len(ranked), max(added, default=0) + 1)
    special = {index: added.get(index, f"<|reserved_token_{index}|>") for index in spare}
    return _from_ranks(ranked, 0, special, *SPLITTINGS["kimi-k2"].patterns)


def _from_ranks(
    ranked: Sequence[str], first: int, special: Mapping[int, str], words: str
) -> Tokenizer:
    """Whichever two neighbours make the token of the lowest rank are joined."""
    tokens = [in_byte_alphabet(base64.b64decode(each)) for each in ranked]
    ids = {token: first + rank for rank, token in enumerate(tokens)}
    merges = [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    ids |= {text: index for index, text in special.items()}
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(words), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
