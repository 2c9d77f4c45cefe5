"""Tokenizers in the states and the formats that they are published in."""

import base64
import json
import shutil

import pytest
import tiktoken
from tokenizers import Tokenizer as Backend

from outrider import SamplingParams
from outrider.engine.chat.dialect import Dialect
from outrider.engine.tokenizer import Tokenizer
from outrider.loading import tokenizer as loading
from outrider.loading.gguf.splitting import SPLITTINGS
from outrider.loading.gguf.vocabulary import Vocabulary
from outrider.loading.repository import Repository
from support.helpers import cpu_llm, edit_json

TEXT = "Then the theatre's 1234 doors\n\n  opened: 中文, été."
WORDS = [
    b"th",
    b"he",
    b"the",
    b" the",
    b"en",
    b"at",
    b"re",
    b"atre",
    b"oo",
    b"\n\n",
    b"12",
    b"\xe4\xb8",
]
RANKS = [bytes([byte]) for byte in range(256)] + WORDS
SCHEMA = {"structured_outputs": {"json": {"enum": [{"a": 1}]}}, "max_tokens": 40}


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def assert_takes_a_schema(folder):
    with cpu_llm(folder) as llm:
        assert json.loads(llm.generate("Hi", SamplingParams(**SCHEMA))[0].outputs[0].text) == {
            "a": 1
        }


@pytest.mark.parametrize("by_transformers", [False, True])
def test_trainings_padding_and_a_bos_that_only_the_config_asks_for(
    folder, by_transformers, monkeypatch
):
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    plain, backend.post_processor = backend.encode(TEXT, add_special_tokens=False).ids, None
    backend.enable_padding(direction="left", length=64, pad_id=511, pad_token="</s>")
    backend.enable_truncation(8)
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    if by_transformers:
        monkeypatch.setattr(loading, "_from_files", lambda *arguments: None)
    tokenizer = Tokenizer(Repository(str(folder)))
    assert tokenizer.encode(TEXT) == [510, *plain]
    assert Dialect(tokenizer).encode([{"role": "user", "content": "Hi"}]).token_ids.count(510) == 1
    assert_takes_a_schema(folder)


def by_tiktoken(pattern):
    ranks = {token: rank for rank, token in enumerate(RANKS)}
    return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode(
        TEXT
    )


def test_tekken(folder):
    [pattern] = SPLITTINGS["tekken"].patterns
    (folder / "tokenizer.json").unlink(), (folder / "tokenizer_config.json").unlink()
    vocab = [
        {"rank": n, "token_bytes": base64.b64encode(x).decode()}
        for n, x in enumerate([*RANKS, b"Then"])
    ]
    settings = {
        "pattern": pattern,
        "default_vocab_size": 30 + len(RANKS),
        "default_num_special_tokens": 30,
    }
    edit_json(folder / "tekken.json", config=settings, vocab=vocab)
    tokenizer = Tokenizer(Repository(str(folder)))
    ids = tokenizer.encode("[INST]" + TEXT)
    assert ids == [1, 3, *(30 + each for each in by_tiktoken(pattern))]
    assert tokenizer.decoder(True)(ids) == TEXT and 2 in tokenizer.eos_ids
    assert_takes_a_schema(folder)


def test_kimis_tiktoken(folder):
    (folder / "tokenizer.json").unlink()
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(RANKS))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {
        len(RANKS) + n: {"content": x, "special": True} for n, x in ((0, "[BOS]"), (3, "[EOS]"))
    }
    settings = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    settings |= {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    expected = [*by_tiktoken(*SPLITTINGS["kimi-k2"].patterns), len(RANKS) + 3]
    assert Tokenizer(Repository(str(folder))).encode(TEXT + "[EOS]") == expected
    assert_takes_a_schema(folder)


def test_sentencepiece(folder, monkeypatch):
    import sentencepiece

    (folder / "tokenizer.json").unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    )
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert Tokenizer(Repository(str(folder))).encode(TEXT) == theirs.encode(TEXT, add_bos=True)
    assert_takes_a_schema(folder)
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install 'outrider\[sentencepiece\]'"):
        Tokenizer(Repository(str(folder)))


def test_a_chat_ends_where_its_template_ends_a_turn(folder):
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|im_end|>"])
    backend.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    assert Tokenizer(Repository(str(folder))).eos_ids == {511, 512}


def test_the_name_of_a_template_is_not_taken_for_one(folder):
    (folder / "chat_template.jinja").write_text("vicuna")
    with pytest.raises(ValueError, match="only the name of one, 'vicuna'"):
        Dialect(Tokenizer(Repository(str(folder)))).encode([{"role": "user", "content": "Hi"}])


def test_the_oddities_of_a_gguf_vocabulary():
    """A repeated token, an empty one, a merge with no token, and an added token with an accent."""
    tokens, kinds = ["a", "b", "ab", "", "ab", "<é>", "Ġ"], [1, 1, 1, 1, 1, 4, 1]
    tokenizer = Vocabulary("gpt2", "gpt-2", tokens, kinds, merges=["a b", "b a"]).tokenizer()
    assert [tokenizer.decode([index]) for index in range(7)] == [*tokens[:6], " "]
    assert tokenizer.encode("ab<é>ba").ids == [4, 5, 1, 0]


def test_gemma_4s_vocabulary():
    tokens = ["<bos>", "<turn|>", "<0x21>", "a", "▁", "▁a", "\n", "\n\n"]
    vocabulary = Vocabulary(
        "gemma4",
        tokens=tokens,
        token_type=[3, 3, 6],
        merges=["▁ a", "\n \n"],
        bos_token_id=0,
        add_space_prefix=False,
    )
    ids = (tokenizer := vocabulary.tokenizer()).encode("a a\n\n!").ids
    assert (
        ids == [0, 3, 5, 7, 2] and tokenizer.decode(ids) == "a a\n\n!" and vocabulary.end_ids == [1]
    )


def test_gpt_oss_goes_on_after_its_thought():
    assert Vocabulary("gpt2", "gpt-4o", ["<|end|>", "<|return|>", "<|call|>"]).end_ids == [1, 2]
