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

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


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


def gains_of(parts: Sequence[Stored]) -> Tensor | None:
    """Of parts that are `alike`, for all their rows."""
    found = [each.gains for each in parts if isinstance(each, Blocks | Panels)]
    gains = [each for each in found if each is not None]
    return torch.cat(gains) if gains else None


def concatenate(parts: Sequence[Stored]) -> Rows:
    """Stacks the rows of parts that are `alike`."""
    rows = [by_rows(part) for part in parts]
    if len(rows) == 1:
        return rows[0]
    if floats := [each for each in rows if isinstance(each, Tensor)]:
        return torch.cat(floats)
    blocks = [Blocks.of(each) for each in rows if not isinstance(each, Tensor)]
    first = replace(blocks[0], gains=gains_of(blocks))
    if all(each.arrangement is first.arrangement for each in blocks):
        return replace(first, sections=tuple(map(torch.cat, zip(*(x.sections for x in blocks)))))
    words = torch.cat([each.words() for each in blocks]).view(torch.uint8)
    return replace(first, sections=(words,), arrangement=for_kernels(first.layout))


def columns_of(weight: Stored, taken: range) -> Stored:
    if isinstance(weight, Tensor):
        return weight[:, taken.start : taken.stop]
    return weight.columns(taken)


def is_finite(weight: Stored) -> bool:
    """Quantising would hide a NaN. Blocks and panels pass, as looking would slow their loading."""
    if isinstance(weight, Quantized):
        is_fp8 = weight.floating and weight.bits == 8
        return is_finite(weight.scales) and not (is_fp8 and _reaches(weight.codes, 0x7F))
    if not (isinstance(weight, Tensor) and weight.is_floating_point() and weight.numel()):
        return True
    infinity = torch.tensor(torch.inf, dtype=weight.dtype).view(INTEGERS[weight.itemsize])
    return not _reaches(weight, int(infinity))


def _reaches(floats: Tensor, size: int) -> bool:
    """Whether the bits of any, without the sign, make that much. NumPy does this quickest."""
    signed = floats.view(INTEGERS[floats.itemsize]).numpy()
    negative = int(signed.view(f"u{floats.itemsize}").max()) - (1 << 8 * floats.itemsize - 1)
    return max(int(signed.max()), negative) >= size
