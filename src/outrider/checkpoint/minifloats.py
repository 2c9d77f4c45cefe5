"""FP8 and FP4 weights, as DeepSeek publishes them: a tensor of codes and a tensor of scales."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.backends.quantized import Quantized

FP4_GROUP = 32


def from_fp8(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor | Quantized:
    """One scale for each block of the matrix; blocks at the edges are partial."""
    (outputs, inputs), (block_rows, block_columns) = codes.shape, block
    by_row = scales.float().repeat_interleave(block_rows, dim=0)[:outputs]
    group = next((size for size in (128, 32) if block_columns % size == 0), None)
    if group is None:  # no kernel has groups this small
        return codes.float() * by_row.repeat_interleave(block_columns, dim=1)[:, :inputs]
    by_group = by_row.repeat_interleave(block_columns // group, dim=1)[:, : -(-inputs // group)]
    padded = pad(codes.view(torch.uint8), (0, -inputs % group))
    return Quantized(padded, by_group.contiguous(), 8, inputs, floating=True)


def from_fp4(packed: Tensor, scales: Tensor) -> Quantized:
    """Two codes to a byte, the even input's in the low nibble. Scales are powers of two."""
    pairs = packed.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
    inputs = codes.shape[1]
    return Quantized(
        pad(codes, (0, -inputs % FP4_GROUP)), scales.bfloat16(), 4, inputs, floating=True
    )
