"""A matrix on its way from a checkpoint to a backend, in whichever form it came."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from outrider.quant.arrangements import for_kernels
from outrider.quant.blocks import Blocks
from outrider.quant.layouts import Layout
from outrider.quant.panels import Format, Panels
from outrider.quant.quantized import Quantized

Rows = Tensor | Quantized | Blocks
Stored = Rows | Panels


def format_of(weight: Stored) -> Format:
    if isinstance(weight, Panels):
        return weight.format
    return weight.dtype if isinstance(weight, Tensor) else weight.layout


def layout_of(weight: Stored) -> Layout | None:
    """None for floats."""
    return found if isinstance(found := format_of(weight), Layout) else None


def by_rows(weight: Stored) -> Rows:
    return weight.by_rows() if isinstance(weight, Panels) else weight


def dense(weight: Stored) -> Tensor:
    rows = by_rows(weight)
    return rows if isinstance(rows, Tensor) else rows.dequantize()


def alike(first: Stored, second: Stored) -> bool:
    """Whether they can be rows of one matrix: in one format, with their columns in one order."""
    if format_of(first) != format_of(second):
        return False
    a, b = (None if isinstance(each, Tensor) else each.order for each in (first, second))
    return a is b if a is None or b is None else torch.equal(a, b)


def concatenate(parts: Sequence[Stored]) -> Rows:
    """Stacks the rows of parts that are `alike`."""
    rows = [by_rows(part) for part in parts]
    if len(rows) == 1:
        return rows[0]
    if floats := [each for each in rows if isinstance(each, Tensor)]:
        return torch.cat(floats)
    blocks = [Blocks.of(each) for each in rows if not isinstance(each, Tensor)]
    first = blocks[0]
    if all(each.arrangement is first.arrangement for each in blocks):
        return replace(first, sections=tuple(map(torch.cat, zip(*(x.sections for x in blocks)))))
    words = torch.cat([each.words() for each in blocks]).view(torch.uint8)
    return replace(first, sections=(words,), arrangement=for_kernels(first.layout))


def columns_of(weight: Stored, taken: range) -> Stored:
    if isinstance(weight, Tensor):
        return weight[:, taken.start : taken.stop]
    return weight.columns(taken)
