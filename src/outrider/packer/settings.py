"""A packed model's small files: its config, sampling defaults, tokenizer and chat template."""

import json
import shutil
from pathlib import Path
from typing import Any

from outrider.config.options import EngineOptions
from outrider.engine.tokenizer import has_tokenizer, tokenizer_files
from outrider.loading.gguf.model import GgufModel
from outrider.loading.repository import Repository
from outrider.loading.tokenizer import gguf_roles
from outrider.modeling.family import Config
from outrider.runner.families import stored_config

TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "tekken.json", "*.model", "*.tiktoken", "tokeniz*.py"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "LICENSE*"),
    "additional_chat_templates/*.jinja",
)


def write_settings(
    repository: Repository, options: EngineOptions, overrides: Config, folder: Path
) -> None:
    # A GGUF file or a multimodal wrapper has these outside the text model's config.
    outer = repository.read_json("config.json") or {}
    ends = {"eos_token_id": outer["eos_token_id"]} if "eos_token_id" in outer else {}
    _write_json(folder / "config.json", stored_config(repository) | ends | overrides)
    generation = "generation_config.json"
    _write_json(folder / generation, repository.read_json(generation) or {})
    words = tokenizer_files(repository, options)
    if options.tokenizer and not has_tokenizer(words):
        raise ValueError(f"{words.name} has no tokenizer.json")
    if not words.gguf:
        for path in {path for pattern in TOKENIZER_FILES for path in words.folder.glob(pattern)}:
            if path.is_file():
                (copy := folder / path.relative_to(words.folder)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
    elif has_tokenizer(words):
        _write_tokenizer(words.gguf, gguf_roles(words), folder)


def _write_tokenizer(gguf: GgufModel, roles: dict[str, str], folder: Path) -> None:
    gguf.vocabulary.tokenizer().save(str(folder / "tokenizer.json"))
    template: Any = gguf.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template} | roles
    _write_json(folder / "tokenizer_config.json", settings)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
