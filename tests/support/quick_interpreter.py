"""Patches that make Triton's interpreter faster, and change none of its results.

Much of its time goes on working out the same few types and shapes, and on checks for overflow,
which treble the cost of integer arithmetic and which only a debug run reads.
"""

import triton.language as tl
from triton.runtime.interpreter import InterpreterOptions, interpreter_builder

from outrider.ops.cuda import interpreter

_outrider_patch_language = interpreter._patch_language
_triton_init_block_type, _triton_init_tensor = tl.block_type.__init__, tl.tensor.__init__
_known_fields = {}


def _init_block_type(block, element, shape):
    if (key := (element.name, *map(int, shape))) not in _known_fields:
        _triton_init_block_type(block, element, shape)
        _known_fields[key] = dict(vars(block))
    vars(block).update(_known_fields[key])


def _init_tensor(tensor, handle, kind):
    if kind.name not in _known_fields:
        _triton_init_tensor(tensor, None, kind)
        _known_fields[kind.name] = dict(vars(tensor))
    vars(tensor).update(_known_fields[kind.name], handle=handle)


def _patch_language(kernel):
    scope = _outrider_patch_language(kernel)
    scope.set_attr(tl.block_type, "__init__", _init_block_type)
    scope.set_attr(tl.tensor, "__init__", _init_tensor)
    return scope


def install(monkeypatch):
    monkeypatch.setattr(interpreter, "_patch_language", _patch_language)
    monkeypatch.setattr(interpreter_builder, "options", InterpreterOptions(sanitize_overflow=False))
