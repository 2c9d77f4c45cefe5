"""Reads a command line of vLLM's or llama-server's as one of ours, by config/pasted.py."""

import json
import re
from typing import Any

from typer.core import TyperCommand

from outrider.config import pasted

SEVERAL = ("served_model_name", "api_key")  # which vLLM lets follow one flag


class PastingCommand(TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        flags = {
            _name(flag): (each, flag)
            for each in self.get_params(context)
            for flag in (*each.opts, *each.secondary_opts)
            if flag.startswith("-")
        }
        if "n" in flags:  # --n is the number of choices, and -n llama.cpp's limit
            arguments = ["--n-predict" if each == "-n" else each for each in arguments]
        given, rest = _split(arguments, flags)
        options = pasted.translate(
            given, {*flags, "model"}, lambda name: "-" * min(len(name), 2) + name.replace("_", "-")
        )
        ours = [str(options.pop("model"))] if "model" in options else []
        for name, value in options.items():
            flag = flags[name][1] if name in flags else "--" + name.replace("_", "-")
            if value is not None:
                ours += (
                    [flag]
                    if value is True
                    else [f"{flag}={value if isinstance(value, str) else json.dumps(value)}"]
                )
        return super().parse_args(context, ours + rest)


def _name(flag: str) -> str:
    first, dot, key = flag.lstrip("-").partition(".")
    return first.replace("-", "_") + dot + key


def _split(arguments: list[str], flags: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The flags that may need translating, with their values, and all else."""
    given: dict[str, Any] = {}
    rest, pending = list[str](), arguments[::-1]
    while pending and pending[-1] != "--":
        flag, equals, value = (argument := pending.pop()).partition("=")
        name = "O" if re.fullmatch(r"-O\d", flag) else _name(flag)
        first = name.partition(".")[0]
        own, spelt = flags.get(first, (None, flag))
        rule = (
            None if own else pasted.TABLE.get(first) or pasted.TABLE.get(first.removeprefix("no_"))
        )
        if not (flag.startswith("-") and (own or rule or first == "model")):
            rest.append(argument)
            continue
        is_switch = (
            own.is_flag
            if own
            else bool(rule and (rule.is_switch or first not in pasted.TABLE)) or flag[2:].isdigit()
        )
        is_next = pending and not (
            isinstance(rule, pasted.Tuning) and re.match(r"-\D", pending[-1])
        )
        if is_switch or not (equals or is_next):
            if own:
                rest.append(spelt + equals + value)
            else:
                given[name] = True
            continue
        values = [value if equals else pending.pop()]
        if own and own.multiple:
            has_model = "model" in given or "m" in given or not arguments[0].startswith("-")
            while first in SEVERAL and has_model and pending and not pending[-1].startswith("-"):
                values.append(pending.pop())
            rest += [f"{own.opts[0]}={each}" for each in values]
        else:
            given[_name(own.opts[0]) + name.removeprefix(first) if own else name] = values[0]
    return given, rest + pending[::-1]
