"""How each byte-level vocabulary cuts text into words. A GGUF file gives only the way's name."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is a token is taken, whatever the merges would make
    adds_bos: bool = False  # unless the file says otherwise


SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
ONE_DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _plain_words(digits: str) -> str:
    return rf"{SUFFIX}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def _cased_words(digits: str, suffix: str = "", trailing: str = "", but: str = "") -> str:
    """Words also end where lower case turns to upper."""
    upper, lower = (
        rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    words = f"{LEAD}{upper}*{lower}+{suffix}|{LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{trailing}]*|{SPACES}"


_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum mpt olmo trillion granite-docling": Splitting((GPT2,)),
    "smollm starcoder refact command-r minerva-7b": Splitting((ONE_DIGIT, GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0": Splitting(
        (_plain_words(THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_plain_words(THREE_DIGITS),)),
    "glm4 glm5": Splitting((_plain_words(THREE_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen megrez kormo": Splitting((_plain_words(ONE_DIGIT),)),
    "qwen35": Splitting(  # combining marks belong to words
        (
            rf"{SUFFIX}|{LEAD}[\p{{L}}\p{{M}}]+|{ONE_DIGIT}"
            rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}",
        )
    ),
    "tekken pixtral": Splitting(
        (_cased_words(ONE_DIGIT, trailing="/"),), whole_words=True, adds_bos=True
    ),
    "gpt-4o llama4 minimax-m2 kanana2": Splitting((_cased_words(THREE_DIGITS, f"{SUFFIX}?", "/"),)),
    "kimi-k2": Splitting(
        (r"\p{Han}+|" + _cased_words(THREE_DIGITS, f"{SUFFIX}?", but=r"&&[^\p{Han}]"),)
    ),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, ONE_DIGIT)),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 joyai-llm": Splitting(
        (
            THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
        )
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
