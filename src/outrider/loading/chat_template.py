"""Chat templates, in the dialect of Jinja that transformers gives their authors."""

import copy
import functools
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from outrider import patience

Templates = str | dict[str, str] | None  # by name, if a model has several

# Clients and templates differ in what they call it. The first that a message has counts.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Marks where a message that is to be continued ends. Its space shows whether the template trims.
CUT = secrets.token_hex(16) + " "


def choose_template(own: Templates, asked: str | None, has_tools: bool) -> str:
    """`asked` is a template, or the name of one of the model's."""
    named = own if isinstance(own, dict) else {"default": own} if own else {}
    if asked is not None:
        return named.get(asked, asked)
    name = "tool_use" if has_tools and "tool_use" in named else "default"
    if name not in named:
        raise ValueError(f"there is no default; set chat_template to one of {', '.join(named)}")
    return named[name]


def render(
    template: str,
    messages: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
    continued: str | None = None,
) -> str:
    """With `continued`, the text stops at the end of that key of the last message.

    A template comes with the model, and can call the methods of what it is given; see `is_data`.
    """
    if ".append(" in template or ".pop(" in template:
        messages, variables = copy.deepcopy((messages, variables))
    *earlier, last = map(_as_templates_expect, messages)
    if continued is None:
        return _compile(template).render(messages=[*earlier, last], **variables)
    if not isinstance(begun := last.get(continued), str):
        raise ValueError(f"continue_final_message: the last message has no text in {continued!r}")
    keys = REASONING_KEYS if continued in REASONING_KEYS else [continued]
    last |= {key: begun + CUT for key in keys if last.get(key) == begun}
    text = _compile(template).render(messages=[*earlier, last], **variables)
    before, mark, after = text.rpartition(CUT.strip())
    if not mark or begun.strip() not in before:
        raise ValueError("continue_final_message: the template does not write the last message")
    return before if after.startswith(" ") else before.rstrip()


def is_data(value: Any) -> bool:
    """Whether it is made only of JSON's types, through which a template can do no harm."""
    if type(value) is dict:
        return all(map(is_data, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_data, value))
    return value is None or type(value) in (str, int, float, bool)


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_KEYS:
        if key in given:
            return {"thinking": given[key]} | given | {"reasoning_content": given[key]}
    return given


@functools.lru_cache(16)
def _compile(template: str) -> Template:
    jinja = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    jinja.filters["tojson"] = _to_json
    jinja.filters["from_json"] = json.loads
    jinja.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),
        "namespace": _PublicNamespace,
        "dict": _DictMaker(),
    }
    return jinja.from_string(template)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own sorts the keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Many templates take quadratic time, and can be stopped only where they look something up."""

    _lookups = 0

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count()
        return super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count()
        return super().getattr(obj, attribute)

    def _count(self) -> None:
        self._lookups += 1
        if self._lookups % 1024 == 0:
            patience.check()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Some published templates keep a queue in a list."""
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


class _Generation(Extension):
    """`{% generation %}` marks what to train on, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(Namespace):
    """Jinja calls attributes such as `__html__` unchecked, so a template may not set them."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _refuse(f"a namespace may not have the private attribute {name!r}")
        Namespace.__setitem__(self, name, value)


class _DictMaker:
    """The class itself would lend a template the methods that change a dictionary."""

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)
