"""What a block of quantised weights holds. Every file format is mapped onto one of these."""

import math
from typing import NamedTuple

# Inputs that share a scale, by the bits of a weight that is quantised at load. Activations share
# one too, and with 64 their outliers double what int8 costs in perplexity.
GROUP_SIZES = {8: 32, 5: 32, 4: 32}
# The bits and group sizes of the unnamed layouts that backends run, from the cheapest up.
INTEGER_LAYOUTS = ((4, 64), (4, 32), (5, 32), (6, 16), (8, 64), (8, 32), (8, 16))
FLOATING_LAYOUTS = ((4, 32), (8, 128), (8, 32))

SUPERBLOCK_INPUTS, RUN_INPUTS = 256, 32


class Superblock(NamedTuple):
    """256 weights with a second level of scales: a step, and perhaps a minimum, for each few.

        weight = scale * unit * (slope * step + intercept) * (level - zero) + offset * minimum

    csrc/matrix.h has the same table, for the compiler.
    """

    code_bits: int
    zero: int
    step_bits: int
    step_inputs: int
    slope: int = 1
    intercept: int = 0
    unit: float = 1.0
    has_minima: bool = False
    span: int = 1  # the weights that a code stands for; several make it a lattice's index
    # For each run of a lattice's weights. A flag picks one of two levels: with 32 or 28, it is a
    # weight's sign, and with 28 every eighth sign makes the parity even. With fewer it is shared.
    flag_bits: int = 0


SUPERBLOCKS = {
    "Q2_K": Superblock(2, 0, 4, 16, has_minima=True),
    "Q3_K": Superblock(3, 4, 6, 16, 1, -32),
    "Q4_K": Superblock(4, 0, 6, 32, has_minima=True),
    "Q5_K": Superblock(5, 0, 6, 32, has_minima=True),
    "Q6_K": Superblock(6, 32, 8, 16, 1, -128),
    "IQ4_XS": Superblock(4, 128, 6, 32, 1, -32),
    "IQ3_S": Superblock(9, 15, 4, 32, 2, 1, span=4, flag_bits=32),
    "IQ3_XXS": Superblock(8, 62, 4, 32, 2, 1, 1 / 4, span=4, flag_bits=28),
    "IQ2_S": Superblock(10, 43, 4, 16, 2, 1, 1 / 8, span=8, flag_bits=32),
    "IQ2_XS": Superblock(9, 43, 4, 16, 2, 1, 1 / 8, span=8, flag_bits=28),
    "IQ2_XXS": Superblock(8, 43, 4, 32, 2, 1, 1 / 8, span=8, flag_bits=28),
    "IQ1_M": Superblock(11, 9, 3, 16, 2, 1, 1 / 8, span=8, flag_bits=4),
    "IQ1_S": Superblock(11, 9, 3, 32, 2, 1, 1 / 8, span=8, flag_bits=1),
}


class Layout(NamedTuple):
    """weight = (level - zero) * scale + offset, for a group of inputs.

    A code is its own level, unless it is a float or the layout has a codebook.
    """

    bits: int  # of a weight, without the scales
    group_size: int
    has_offsets: bool = False
    floating: bool = False  # FP8 (E4M3), or FP4 (E2M1) with scales that are powers of two
    name: str = ""  # of a type that the fields above do not describe

    @classmethod
    def of_superblock(cls, name: str) -> "Layout":
        bits = int(name.lstrip("IQ")[0])
        return cls(bits, SUPERBLOCK_INPUTS, SUPERBLOCKS[name].has_minima, name=name)

    @property
    def superblock(self) -> Superblock | None:
        return SUPERBLOCKS.get(self.name)

    @property
    def has_codebook(self) -> bool:
        return self.name.startswith("IQ")

    @property
    def zero(self) -> int:
        if kind := self.superblock:
            return kind.zero
        return 128 if self.has_codebook else 0 if self.name else 2 ** (self.bits - 1)

    @property
    def fields(self) -> dict[str, tuple[int, int]]:
        """How many values of each kind a block has, and the bits of one."""
        fields = {"codes": (self.group_size, self.bits)}
        if kind := self.superblock:
            steps = (self.group_size // kind.step_inputs, kind.step_bits)
            fields["codes"] = (self.group_size // kind.span, kind.code_bits)
            if kind.flag_bits:
                fields["flags"] = (self.group_size // RUN_INPUTS * kind.flag_bits, 1)
            fields |= {"steps": steps, "minima": steps} if kind.has_minima else {"steps": steps}
        fields["scale"] = (1, {4: 8, 8: 32}[self.bits] if self.floating else 16)
        return fields | {"offset": (1, 16)} if self.has_offsets else fields

    @property
    def block_bytes(self) -> int:
        return sum(count * bits for count, bits in self.fields.values()) // 8

    def blocks_over(self, columns: range) -> range:
        return range(columns.start // self.group_size, -(-columns.stop // self.group_size))

    def runnable(self) -> "Layout | None":
        """The cheapest layout that backends run and that holds this one's values, if any does."""
        if self.name:
            return self
        for bits, size in FLOATING_LAYOUTS if self.floating else INTEGER_LAYOUTS:
            holds = bits == self.bits if self.floating else bits >= self.bits
            if holds and self.group_size % size == 0:
                return self._replace(bits=bits, group_size=size)
        return None

    def cut_at(self, column: int) -> "Layout | None":
        """For the inputs from `column` on. A named layout keeps the block that is cut, whole."""
        if self.name:
            return self
        return self._replace(group_size=math.gcd(self.group_size, column)).runnable()


FP4 = Layout(4, 32, floating=True)
# Its scales are FP8, and each row also has a float32 gain, which is kept outside the blocks.
NVFP4 = Layout(4, 16, floating=True, name="NVFP4")
