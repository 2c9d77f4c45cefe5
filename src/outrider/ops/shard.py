"""One rank's share of a cache that is interleaved over several."""

from typing import NamedTuple

from torch import Tensor


class Shard(NamedTuple):
    """Rows go to the `size` ranks in turn, `run` at a time, and each rank packs its own together.

    A block is a whole number of rounds. So a row's number in its request and its number in the
    pool name the same rank, and a shard is an ordinary cache with smaller blocks.
    """

    rank: int = 0
    size: int = 1
    run: int = 1

    def holds(self, rows: Tensor) -> Tensor:
        return rows // self.run % self.size == self.rank

    def places(self, rows: Tensor) -> Tensor:
        """The local indices of those of `rows` that this shard holds."""
        held = rows[self.holds(rows)]
        return held // (self.run * self.size) * self.run + held % self.run


WHOLE = Shard()
