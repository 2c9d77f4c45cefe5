"""Collects what a layer declares, under a prefix of the checkpoint's names."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

from outrider.cache.kinds import AnyCache
from outrider.layers.share import Divisible
from outrider.layers.weights import Linear, RMSNorm, Role, Table, Weight

AnyWeight = TypeVar("AnyWeight", bound=Weight)
SomeCache = TypeVar("SomeCache", bound=AnyCache)


@dataclass
class Scope:
    prefix: str
    weights: list[Weight] = field(default_factory=list)
    caches: list[AnyCache] = field(default_factory=list)
    # Values that layers pass to later ones: the width that this one takes over, or 0 if it makes
    # its own.
    carried: dict[str, int] = field(default_factory=dict)
    spare_prefixes: list[str] = field(default_factory=list)  # of tensors that may go unused
    divisible: list[Divisible] = field(default_factory=list)  # among tensor ranks

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def add(self, weight: AnyWeight) -> AnyWeight:
        self.weights.append(weight)
        return weight

    def cache(self, cache: SomeCache) -> SomeCache:
        self.caches.append(cache)
        return cache

    def matrix(
        self,
        inputs: int,
        outputs: dict[str, int],
        role: Role = "projection",
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> Linear:
        """Named, but left for the caller to add, alone or as part of something."""
        named = {self.prefix + name: rows for name, rows in outputs.items()}
        return Linear(named, inputs, bias, gated, role)

    def linear(
        self,
        inputs: int,
        role: Role = "projection",
        *,
        bias: bool = False,
        gated: bool = False,
        **outputs: int,
    ) -> Linear:
        return self.add(self.matrix(inputs, outputs, role, bias=bias, gated=gated))

    def norm(self, name: str | None, width: int, epsilon: float) -> RMSNorm:
        """With no name, it has no weight."""
        return self.add(RMSNorm(name and self.prefix + name, width, epsilon))

    def table(self, name: str, *shape: int, below: int | None = None) -> Table:
        return self.add(Table(self.prefix + name, shape, below))
