"""The levels that the IQ types' codes stand for. The tables are the `gguf` package's."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.quant.layouts import Layout

LEVELS = 16


@functools.cache
def codebook(layout: Layout) -> Tensor:
    """int32: four words with the 16 levels as bytes, then a word for each point of the lattice.

    A point has a nibble for each weight: the low ones of its bytes for the first four weights, and
    the high ones for the rest. With its flag as the top bit, a nibble picks a level.
    """
    from gguf import quants  # slow to import, and most models never need it

    levels = np.zeros(LEVELS)
    points: NDArray[np.integer] = np.zeros((0, 4), np.uint8)
    if not (kind := layout.superblock) or kind.span == 1:
        levels[:] = quants.IQ4_NL.kvalues
    else:
        stored = getattr(quants, layout.name)
        stored.init_grid()
        sizes, picks = np.unique(stored.grid, return_inverse=True)
        delta = getattr(stored, "delta", None)  # which a flag subtracts, where it is not a sign
        pair = (sizes, -sizes) if delta is None else (sizes / delta + 1, sizes / delta - 1)
        levels.reshape(2, -1)[:, : len(sizes)] = pair
        quads = picks.reshape(-1, kind.span // 4, 4).astype(np.uint8)
        points = quads[:, 0] | quads[:, 1] << 4 if kind.span == 8 else quads[:, 0]
    table = np.concatenate([(levels + layout.zero).astype(np.uint8), points.ravel()])
    return torch.from_numpy(table.view(np.int32))


def levels_of(layout: Layout, codes: Tensor, flags: Tensor | None) -> Tensor:
    """For [..., codes of a block] and [..., flags of a block], the level of each weight."""
    levels, lattice = codebook(layout).to(codes.device).view(torch.uint8).tensor_split([LEVELS])
    if flags is None or not (kind := layout.superblock):
        return levels[codes.int()]
    points = lattice.view(-1, 4)
    picks = torch.cat([points & 15, points >> 4], dim=1)[:, : kind.span][codes.int()].flatten(-2)
    if kind.flag_bits == 28:
        sevens = flags.unflatten(-1, (-1, 7))
        parity = sevens.sum(-1, keepdim=True, dtype=torch.uint8) & 1
        flags = torch.cat([sevens, parity], dim=-1).flatten(-2)
    flags = flags.repeat_interleave(picks.shape[-1] // flags.shape[-1], dim=-1)
    return levels[(picks | flags << 3).int()]
