"""Runs kernels on the CPU, in Triton's interpreter.

Triton's own switch, TRITON_INTERPRET, holds for a whole process and must be set before anything
imports Triton. Switching for one launch at a time lets a process both interpret and compile.
"""

import functools
import threading
import warnings
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import JITFunction, interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_turn = threading.Lock()  # the interpreter keeps its state in globals
_interpreted = functools.cache(interpreter.InterpretedFunction)
_triton_cast, _triton_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
_triton_patch_language = interpreter._patch_lang


def run(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    with (
        _turn,
        patch.object(JITFunction, "__call__", _call_from_kernel),
        patch.object(interpreter, "_patch_lang", _patch_language),
        patch.multiple(InterpreterBuilder, cast_impl=_cast, create_dot=_dot),
        np.errstate(all="ignore"),  # masked lanes and padding rows may hold anything
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        _interpreted(kernel.fn)[grid](*arguments, **constants)


def _call_from_kernel(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*arguments, **keywords)


def _patch_language(kernel: Any) -> Any:
    """Covers Triton's own library functions too, and loop bounds, which NumPy 2.4 broke."""
    scope = _triton_patch_language(tl.sum.fn)
    scope._changes += _triton_patch_language(kernel)._changes
    scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
    return scope


# NumPy has no bfloat16, so the interpreter holds it as integers, truncates to it, and would
# multiply those integers.


def _cast(builder: Any, source: Any, target: Any) -> Any:
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if target.scalar != tl.bfloat16:
        return _triton_cast(builder, source, target)
    rounded = torch.tensor(source.data).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return _triton_dot(builder, _cast(builder, a, tl.float32), _cast(builder, b, tl.float32), *rest)
