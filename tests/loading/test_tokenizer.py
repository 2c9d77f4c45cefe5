"""Our own tokenizer and chat templates give exactly transformers' ids and text."""

import dataclasses
import json
import shutil
from datetime import date

import numpy as np
import pytest

from outrider.engine.tokenizer import Tokenizer
from outrider.engine.user_turn import UserTurn
from outrider.loading.chat_template import render
from outrider.loading.repository import Repository
from outrider.loading.tokenizer import TokenizersBackend, load_tokenizer, load_with_transformers
from support import tiny_gguf, tiny_models
from support.helpers import cpu_llm, edit_json

TEXTS = [
    "",
    " the  cat's </s> sat\n\n1 on 123 mats , é 🦙<s>",
    "a <new> b<pad> <NEW><image> the<tool> <|im_start|>user\n<|endoftext|>",
]
TOOL = {"type": "function", "function": {"name": "añadir", "description": "a < b", "n": 1.5}}
CALL = {"type": "function", "function": {"name": "añadir", "arguments": {"b": 1, "a": [None]}}}
CHAT = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": "2 + 2?", "name": None},
    {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning": "Hm"},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "content": " It is ", "thinking": "Well, "},
]
REQUESTS = [
    {"add_generation_prompt": True},
    {"tools": [TOOL], "documents": [{"title": "a", "text": "b"}], "enable_thinking": False},
    {"continue_final_message": True},
    {"continue_final_message": "reasoning_content"},
    {"continue_final_message": True, "add_generation_prompt": True},
    {"tools": ["añadir"]},
    {"bos_token": "mine"},
]


def added(content, **flags):
    plain = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)
    return {"content": content} | plain | flags


def outcome(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except Exception:
        return "refused"


def behaviour(library):
    ids = [library.encode(text, add_special_tokens=add) for text in TEXTS for add in (True, False)]
    texts = [
        library.decode(each, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
        for each in ids
        for skip in (True, False)
    ]
    return {
        "ids": ids,
        "texts": texts,
        "pieces": [*map(library.convert_ids_to_tokens, ids)],
        "sizes": (len(library), library.vocab_size),
        "vocabulary": library.get_vocab(),
        "added": {index: repr(token) for index, token in library.added_tokens_decoder.items()},
        "roles": (library.special_tokens_map, library.eos_token_id),
        "template": library.chat_template,
        "chats": [
            outcome(library.apply_chat_template, CHAT, tokenize=False, **each) for each in REQUESTS
        ],
    }


def assert_as_in_transformers(model, is_own=True):
    repository = Repository(str(model))
    ours = load_tokenizer(repository, trust_remote_code=False)
    assert isinstance(ours, TokenizersBackend) == is_own
    theirs = (
        ours.as_transformers() if repository.gguf else load_with_transformers(repository, False)
    )
    assert behaviour(ours) == behaviour(theirs)
    if is_own:
        given = ours.as_transformers()
        assert behaviour(given) == behaviour(theirs)
        assert set(given.all_special_tokens) == set(theirs.all_special_tokens)
        for name in ("name_or_path", "model_max_length", "padding_side", "pad_token_id"):
            assert getattr(given, name) == getattr(theirs, name)


def test_the_callers_tokenizer_needs_no_files(llama, tmp_path):
    with cpu_llm(shutil.copytree(llama, tmp_path / "model")) as llm:
        shutil.rmtree(tmp_path / "model")
        assert llm.get_tokenizer()("the").input_ids == llm.generate("the")[0].prompt_token_ids


@pytest.fixture
def folder(tmp_path):
    return tiny_models.add_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"add_bos_token": False, "add_eos_token": True, "clean_up_tokenization_spaces": True},
        {"bos_token": None, "eos_token": "th", "pad_token": "<pad>", "unk_token": "<new>"},
        {"pad_token": {"__type": "AddedToken"} | added("<pad>", rstrip=True)},
        {"additional_special_tokens": ["<tool>", "<new>", "</s>"], "image_token": "<image>"},
        {"extra_special_tokens": ["<tool>"], "additional_special_tokens": ["<new>"]},
        {"extra_special_tokens": {"image_token": "<image>"}, "pad_token": "<pad>"},
        {"added_tokens_decoder": {"513": added("<new>", lstrip=True), "512": added("<tool>")}},
        {"added_tokens_decoder": {"511": added("</s>", rstrip=True), "510": added("<s>")}},
        {"split_special_tokens": True},
        {"model_max_length": 3},
    ],
)
def test_what_the_config_adds(folder, config):
    edit_json(folder / "tokenizer_config.json", **config)
    assert_as_in_transformers(folder)


@pytest.mark.parametrize(
    ("name", "content", "is_own"),
    [
        ("special_tokens_map.json", {"eos_token": "<s>", "pad_token": added("<pad>")}, True),
        ("special_tokens_map.json", {"additional_special_tokens": ["</s>"]}, True),
        ("special_tokens_map.json", {"additional_special_tokens": ["<new>"]}, False),
        ("added_tokens.json", {"</s>": 511}, True),
        ("added_tokens.json", {"<new>": 512}, False),
        ("tokenizer_config.json", {"fix_mistral_regex": True}, False),
        ("tokenizer.json", {"post_processor": None}, True),
    ],
)
def test_older_files_and_those_that_leave_doubt(folder, name, content, is_own):
    edit_json(folder / name, **content)
    assert_as_in_transformers(folder, is_own)


def test_a_file_that_pads_and_truncates_and_has_no_config(folder):
    backend = load_tokenizer(Repository(str(folder)), False).backend_tokenizer
    backend.enable_padding(pad_token="<pad>", length=99)
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").unlink()
    assert_as_in_transformers(folder)


def test_a_gguf_file(llama, tmp_path):
    assert_as_in_transformers(tiny_gguf.convert(llama, tmp_path / "m.gguf"))


@pytest.mark.hub
def test_a_real_tokenizer():
    assert_as_in_transformers("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{{ messages[:-1] | tojson }}{{ tools | tojson(indent=2) }}",
        "{{ documents | tojson(true, none, (',', ':'), true) }}{{ enable_thinking }}",
        "{% for m in messages %}\n  {% if m.role == 'tool' %}{% continue %}{% endif %}\n"
        "{{ m.reasoning_content }}|{{ m.content | trim }}{{ eos_token }}\n{% endfor %}\n",
        "{% for m in messages %}{% generation %}{% set x = 1 %}{{ m.content }}{% endgeneration %}"
        "{{ x }}{{ m.name is defined }}{% endfor %}",
        "{% set n = namespace(a=dict(b=dict.fromkeys('xy'))) %}{% set n.c = 2 %}{{ n.a }}{{ n.c }}",
        "{% for m in messages[:-1] %}{{ m.content }}{% endfor %}{{ strftime_now('%C') }}",
        "{% if tools %}{{ raise_exception('no tools') }}{% endif %}",
        "{{ messages.clear() }}",
        "{{ dict.clear(messages[0]) }}",
        "{% set n = namespace(_hidden=1) %}",
    ],
)
def test_templates(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    assert_as_in_transformers(folder)


@pytest.mark.parametrize("names", [("default", "tool_use"), ("tool_use",), ("default", "rag")])
def test_several_templates_in_the_config_or_in_files(folder, names):
    (folder / "chat_template.jinja").unlink()
    listed = [{"name": name, "template": f"{name} in the config"} for name in names]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    assert_as_in_transformers(folder)
    (folder / "additional_chat_templates").mkdir()
    for name in names:
        stem = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
        (folder / f"{stem}.jinja").write_text(f"{name} in a file")
    assert_as_in_transformers(folder)


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: One number
        b: Another
    """
    return a * b


@dataclasses.dataclass
class Note:
    day: date
    count: np.int64


def test_objects_are_left_to_transformers(folder):
    (folder / "chat_template.jinja").write_text("{{ [tools, note] | tojson }}")
    tokenizer = Tokenizer(Repository(str(folder)))
    assert json.loads(tokenizer.apply_template(CHAT, tools=[TOOL], note=1)) == [[TOOL], 1]
    assert isinstance(tokenizer.library, TokenizersBackend)
    objects = {"tools": [multiply], "note": Note(date(2025, 1, 1), np.int64(2))}
    theirs = load_with_transformers(Repository(str(folder)), False)
    expected = theirs.apply_chat_template(CHAT, tokenize=False, **objects)
    assert tokenizer.apply_template(CHAT, **objects) == expected


def test_the_tokenizer_that_a_caller_gets_is_the_engines(llama):
    with cpu_llm(llama) as llm:
        tokenizer = llm.get_tokenizer()
        assert type(tokenizer).__module__.startswith("transformers.")
        tokenizer.chat_template = "{{ messages[0].content }}!"
        assert llm.chat([{"role": "user", "content": "a"}])[0].prompt == "a!"


def test_a_prompt_that_the_model_writes_has_a_fixed_date(folder):
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%F') }}{{ messages[0].content }}")
    tokenizer = Tokenizer(Repository(str(folder)))
    assert tokenizer.decoder(False)(UserTurn(tokenizer).opening(0)) == "2025-01-01"


def test_a_template_may_keep_a_queue_but_changes_nothing_of_its_callers():
    tools = [1]
    assert render("{{ tools.append(2) or tools.pop(0) }}", CHAT, {"tools": tools}) == "1"
    assert tools == [1]
