"""What a launch depends on that differs between kinds of accelerator."""

from dataclasses import dataclass
from typing import NamedTuple


class Tiling(NamedTuple):
    """Of a product."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Target:
    """The defaults are for NVIDIA's cards."""

    streamed_rows: int = 16  # the most that our kernel multiplies by a matrix of floats
    widening_products: bool = True  # PyTorch's product of 16-bit floats can return float32
    wide_integers: bool = True  # vectors of 64-bit integers are quick
    most_programs: int | None = None  # in one launch of a kernel that has a product

    # The most that one program holds at a time.
    row_columns: int = 1 << 20  # of a row that it normalises; this is Triton's own limit
    head_elements: int = 1 << 20  # of a token's heads, while it rotates them
    summed: int = 4096  # elements of each expert's results, which may all be loaded at once
    logits: int = 8192
    key_bytes: int = 16384  # with values and double buffering, fits any GPU's shared memory
    latent_bytes: int = 32768  # and so do these, with their queries and rotary parts
    latent_rows: int = 64
    int8_bytes: int = 2  # what an int8 code counts for in those bytes

    def fit(self, tile: Tiling, bits: int, keeps_blocks: bool) -> Tiling:
        """For weights whose codes have `bits` bits, or 0 for floats."""
        return tile
