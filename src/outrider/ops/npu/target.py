"""How kernels are launched on an Ascend core.

A vector core computes only in its unified buffer, which has 192 KiB on a 910B. That holds every
temporary of a tile, mostly as float32, and the compiler refuses a kernel that needs more.
"""

from dataclasses import dataclass

from outrider.ops.cuda.launch import Keywords
from outrider.ops.cuda.target import Target, Tiling

LONGEST_GROUP = 128  # a tile has whole groups of the weights that share a scale


@dataclass(frozen=True)
class Ascend(Target):
    streamed_rows: int = 0  # CANN's product is tuned for few rows too
    wide_integers: bool = False
    # Cube and vector cores pass tiles through a workspace in the card's memory, and each program
    # of a launch gets its own, of up to about a megabyte.
    most_programs: int | None = 512

    row_columns: int = 8192
    head_elements: int = 4096
    summed: int = 1024
    logits: int = 1024
    latent_rows: int = 32
    int8_bytes: int = 4  # they are widened on the way to a product

    def fit(self, tile: Tiling, bits: int, keeps_blocks: bool) -> Tiling:
        """Twice these sizes overflow: in decoding the weights, or in parting gates from ups."""
        outputs = min(tile.outputs, 16 if keeps_blocks else 32)
        return tile._replace(outputs=outputs, inputs=LONGEST_GROUP if bits else tile.inputs)


def compiler_options(keywords: Keywords) -> Keywords:
    """Warps and stages are NVIDIA's. Left alone, triton-ascend also compiles variants that merge
    programs, which it never uses in a graph."""
    own = {key: value for key, value in keywords.items() if key not in ("num_warps", "num_stages")}
    return own | {"block_batching_factor": 1}
