"""Five kinds of text to measure perplexity on. None needs a download."""

import importlib
import inspect
import subprocess
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

PASSAGE_TOKENS = 384
MODULES = (
    *("argparse", "statistics", "difflib", "zipfile", "logging", "decimal", "imaplib", "pathlib"),
    *("threading", "mailbox", "tarfile", "ipaddress", "doctest", "inspect", "pdb", "smtplib"),
)
LICENCES = ("GPL-3", "MPL-2.0", "GFDL-1.3", "Apache-2.0", "LGPL-2.1", "Artistic", "CC0-1.0")
# This project's own pages are newer than the models. One commit's, so that the text stays put.
PAGES_AT = "789db8b"
PAGES = ("architecture", "machines", "kv-stores", "server", "speculation", "gpu", "parallelism")


def passages(tokenizer: Any, count: int) -> dict[str, list[list[int]]]:
    """The starts of the first `count` documents of each kind that are long enough."""
    kinds = {
        "manual": (text for _, text in sorted(topics.items())),
        "licences": _licences(),
        "prose": _prose(),
        "code": (inspect.getsource(importlib.import_module(name))[8000:] for name in MODULES),
        "chat": (tokenizer.apply_chat_template(each, tokenize=False) for each in _chats()),
    }

    def starts(documents: Iterator[str]) -> Iterator[list[int]]:
        encoded = (tokenizer.encode(text[:9000]) for text in documents)
        return (ids[:PASSAGE_TOKENS] for ids in encoded if len(ids) >= PASSAGE_TOKENS)

    return {kind: list(islice(starts(documents), count)) for kind, documents in kinds.items()}


def _licences() -> Iterator[str]:
    """Debian's copies."""
    texts = [Path("/usr/share/common-licenses", name).read_text() for name in LICENCES]
    return (text[start:] for start in (0, 3000, 6000) for text in texts)


def _prose() -> Iterator[str]:
    command = ["git", "-C", str(Path(__file__).parent), "show"]
    pages = [
        subprocess.check_output([*command, f"{PAGES_AT}:docs/{name}.md"], text=True)
        for name in PAGES
    ]
    paragraphs = [[each for each in page.split("\n\n") if each[0].isalpha()] for page in pages]
    texts = ["\n\n".join(each.replace("\n", " ") for each in page) for page in paragraphs]
    return (text[start:] for start in (0, 2000, 4000) for text in texts)


def _chats() -> Iterator[list[dict[str, str]]]:
    """Questions about a module's classes and functions, which their docstrings answer."""
    for module in MODULES:
        messages = []
        for name, member in vars(importlib.import_module(module)).items():
            if getattr(member, "__module__", None) == module and (answer := inspect.getdoc(member)):
                messages.append({"role": "user", "content": f"What is {module}.{name} for?"})
                messages.append({"role": "assistant", "content": answer})
        yield messages
