"""Settings that check themselves against their own annotations."""

import difflib
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=0, lt=2**62)]
Positive = Annotated[int, Meta(ge=1, lt=2**62)]


def doc(text: str) -> Meta:
    """A field's description, which is also its command-line help."""
    return Meta(description=text)


class Settings(msgspec.Struct, kw_only=True):
    """Raises a ValueError that names the field when a value does not fit its annotation."""

    def __post_init__(self) -> None:
        for field in _fields(type(self)):
            setattr(self, field.name, checked(field.name, getattr(self, field.name), field.type))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], kind: str) -> Self:
        known = cls.__struct_fields__
        for name in keywords:
            if name not in known:
                close = difflib.get_close_matches(str(name), known, n=1)
                mend = f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}"
                raise ValueError(f"unknown {kind} {name!r}; {mend}")
        for field in _fields(cls):
            if field.required and field.name not in keywords:
                raise ValueError(f"the {kind} {field.name!r} is required")
        return cls(**keywords)

    def replace(self, **changes: Any) -> Self:
        """A checked copy."""
        return type(self)(**msgspec.structs.asdict(self) | changes)


def checked(name: str, value: Any, annotation: Any) -> Any:
    try:
        return msgspec.convert(_plain(value), annotation)
    except msgspec.ValidationError as error:
        choices = ", ".join(map(repr, choices_of(annotation)))
        reason = f"expected one of {choices}" if choices else _reword(error)
        raise ValueError(f"{name}: {reason} (given {quoted(value)})") from None


def user_path(text: str | Path) -> Path:
    """With a home folder for `~`, which a shell leaves alone in `--flag=~/name` and in JSON."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on a name like ~draft)


def quoted(value: Any) -> str:
    """For a message, which may end up in a log: short, and without a URL's password."""
    return re.sub(r"://[^/\s]*@", "://***@", repr(value))[:80]


def choices_of(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices_of(inner)]


Struct = TypeVar("Struct", bound=msgspec.Struct)


def parse(values: Mapping[str, Any], kind: type[Struct], source: str) -> Struct:
    """Reads the fields of `kind` out of a file's settings, ignoring the others."""
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{source}: {_reword(error)}") from None


def _reword(error: msgspec.ValidationError) -> str:
    text = re.sub(r"`|\$\.?", "", str(error)).replace(" - at", " at")
    return text[0].lower() + text[1:]


def _plain(value: Any) -> Any:
    """Paths, and numbers from NumPy or PyTorch, as built-in values."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [item if type(item) is int else _plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


_fields = functools.cache(msgspec.structs.fields)
