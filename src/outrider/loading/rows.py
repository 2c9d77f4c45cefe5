"""Single rows of a matrix that stays in its file."""

from collections.abc import Callable

import torch
from torch import Tensor

from outrider.loading.files import Files
from outrider.loading.gguf.blocks import is_block_type, read_blocks
from outrider.loading.index import FLOAT_TYPES, StoredTensor
from outrider.ops import pages
from outrider.quant.panels import LANES, Panels, panels_shape
from outrider.quant.stored import dense

ReadRows = Callable[[Tensor], Tensor]


def open_rows(files: Files, parts: dict[str, StoredTensor]) -> ReadRows:
    """The file's pages are read when a row on them is, and the system may drop them again."""
    stored = next(iter(parts.values()))
    files.defer(stored)
    data, dtype, (outputs, width) = files.load(stored), str(stored.dtype), stored.shape
    if stored.packing and stored.packing.in_panels:
        format = stored.packing.layout or getattr(torch, dtype)
        panels = data.view(panels_shape(format, outputs, width))

        def unpack(rows: Tensor) -> Tensor:
            some = Panels(_gather(panels, rows // LANES), format, (LANES * len(rows), width))
            return dense(some[LANES * torch.arange(len(rows)) + rows % LANES])

        return unpack
    if is_block_type(dtype):
        return lambda rows: dense(read_blocks(_gather(data, rows), dtype))
    if dtype in FLOAT_TYPES:
        return lambda rows: _gather(data, rows)
    scale = files.load(parts["weight_scale"]).float() if "weight_scale" in parts else None
    if dtype != "float8_e4m3fn" or scale is None or scale.numel() != 1:
        raise ValueError(f"{stored.key} has to be floats, or FP8 with one scale")
    return lambda rows: _gather(data.view(torch.uint8), rows).view(data.dtype).float() * scale


def _gather(data: Tensor, rows: Tensor) -> Tensor:
    """Asks the disk for all at once. Faults would read them in turn, and their neighbours too."""
    pages.start_reading_rows(data, rows.tolist())
    return data[rows]
