"""Collects what a layer declares, under a prefix of the checkpoint's names.

Tensor parallelism is declared too. A layer asks for its rank's part of some heads or of a width,
and uses that `Split` as a size. A matrix whose inputs are split adds up the ranks' results.
"""

from dataclasses import dataclass, field, replace
from typing import TypeVar

from outrider.cache.kinds import Cache
from outrider.distributed.parallel import NO_PEERS, Peers
from outrider.layers.precision import Role
from outrider.layers.weights import Linear, RMSNorm, Split, Table, Taps, Weight
from outrider.ops.types import Activation

SomeWeight = TypeVar("SomeWeight", bound=Weight)
SomeCache = TypeVar("SomeCache", bound=Cache)

# Matrices are split between groups of quantised weights, if they are wide enough for that.
SPLIT_UNITS = (64, 32, 1)


@dataclass
class Scope:
    prefix: str = ""
    peers: Peers = NO_PEERS
    # A layer whose sliding window is shorter than this context keeps only that window. Drafters
    # leave it at 0 and keep every row, as they share the target's blocks and may lag behind.
    context: int = 0
    weights: list[Weight] = field(default_factory=list)
    caches: list[Cache] = field(default_factory=list)
    # Values that layers pass to later ones: the width that this one takes over, or 0 if it makes
    # its own.
    carried: dict[str, int] = field(default_factory=dict)
    spare_prefixes: list[str] = field(default_factory=list)  # of tensors that may go unused

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def section(self, prefix: str) -> "Scope":
        """One that collects apart from this one."""
        return Scope(prefix, self.peers, self.context)

    def split_heads(self, heads: int, groups: int = 1) -> tuple[Split, Split]:
        """Heads come in groups that have something in common, such as their keys. A rank has whole
        groups, or an equal part of one."""
        rank, size = self.peers.tensor.rank, self.peers.tensor.size
        if heads % groups:
            raise ValueError(f"{heads} attention heads cannot share {groups} key heads evenly")
        fitting = [n for n in range(1, heads + 1) if not (heads % n or (groups % n and n % groups))]
        if size not in fitting:
            grouped = f" in {groups} groups" if 1 < groups < heads else ""
            raise ValueError(
                f"tensor_parallel_size {size} does not divide the model's {heads} attention "
                f"heads{grouped}; use one of {', '.join(map(str, fitting))}"
            )
        start, stop, per_group = heads * rank // size, heads * (rank + 1) // size, heads // groups
        own_groups = range(start // per_group, -(-stop // per_group))
        return Split(heads, range(start, stop)), Split(groups, own_groups)

    def split_width(self, width: int) -> Split:
        rank, size = self.peers.tensor.rank, self.peers.tensor.size
        unit = next((each for each in SPLIT_UNITS if width >= each * size), 1)
        start, stop = (-(-width // unit) * each // size * unit for each in (rank, rank + 1))
        return Split(width, range(start, min(stop, width)))

    def split_experts(self, count: int) -> range | None:
        """None unless ranks hold whole experts."""
        rank, size = self.peers.tensor.rank, self.peers.tensor.size
        if not self.peers.whole_experts:
            return None
        if count < size:
            raise ValueError(f"enable_expert_parallel: {size} ranks cannot share {count} experts")
        return range(count * rank // size, count * (rank + 1) // size)

    def add(self, weight: SomeWeight) -> SomeWeight:
        self.weights.append(weight)
        return weight

    def cache(self, cache: SomeCache) -> SomeCache:
        self.caches.append(cache)
        return cache

    def matrix(
        self,
        inputs: int | Split,
        outputs: dict[str, int | Split],
        role: Role = "projection",
        *,
        bias: bool = False,
        activation: Activation | None = None,
        scale: float = 1.0,
    ) -> Linear:
        """Named, but left for the caller to add, alone or as part of something."""
        named = {self.prefix + name: Split.of(rows) for name, rows in outputs.items()}
        is_shared = isinstance(inputs, Split) and self.peers.tensor.size > 1
        ranks = self.peers.tensor if is_shared else None
        return Linear(named, Split.of(inputs), bias, activation, role, scale, ranks)

    def linear(
        self,
        inputs: int | Split,
        role: Role = "projection",
        *,
        bias: bool = False,
        activation: Activation | None = None,
        scale: float = 1.0,
        **outputs: int | Split,
    ) -> Linear:
        matrix = self.matrix(inputs, outputs, role, bias=bias, activation=activation, scale=scale)
        return self.add(matrix)

    def norm(self, name: str | None, width: int | Split, epsilon: float) -> RMSNorm:
        """With no name, it has no weight."""
        return self.add(RMSNorm(name and self.prefix + name, Split.of(width), epsilon))

    def taps(
        self, size: int, *, bias: bool = False, dilation: int = 1, **channels: int | Split
    ) -> Taps:
        named = {self.prefix + name: Split.of(each) for name, each in channels.items()}
        return self.add(Taps(named, size, bias, dilation))

    def table(self, name: str, rows: int | Split, *shape: int, below: int | None = None) -> Table:
        return self.add(Table(self.prefix + name, Split.of(rows), shape, below))
