"""Weights are declared first and loaded later.

A whole model can thus be built from its config for nothing, checked against the checkpoint and
cut into stages before a byte is read.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from outrider.backends.base import GROUP_SIZES, Backend, Matrix, Norm
from outrider.cache.declarations import PagedCache
from outrider.checkpoint.tensors import Shape, TensorReader


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    bits: int | None  # if quantised

    @classmethod
    def named(cls, dtype: str, quantization: str | None) -> "Precision":
        bits = int(quantization.removeprefix("int")) if quantization else None
        return cls(getattr(torch, dtype), bits)

    def bytes_of(self, weights: "Iterable[Weight]") -> int:
        return sum(weight.num_bytes(self) for weight in weights)


@dataclass(eq=False)
class Linear:
    """One or more of the checkpoint's matrices, stacked so that one op multiplies by them all."""

    outputs: dict[str, int]  # by name
    inputs: int
    bias: bool = False
    gated: bool = False
    min_bits: int = 0
    matrix: Matrix = None

    def shapes(self) -> dict[str, Shape]:
        return self._shapes("weight", self.inputs) | (self._shapes("bias") if self.bias else {})

    def num_bytes(self, precision: Precision) -> int:
        bits = self._bits(precision)
        each = bits / 8 + 2 / GROUP_SIZES[bits] if bits else precision.dtype.itemsize
        return int(sum(self.outputs.values()) * self.inputs * each)

    def load(self, reader: TensorReader, ops: Backend, precision: Precision) -> None:
        weight = _stack(reader, self._shapes("weight", self.inputs))
        bias = _stack(reader, self._shapes("bias")).float().clone() if self.bias else None
        bits = self._bits(precision)
        stored = ops.quantize(weight, bits) if bits else weight.to(precision.dtype)
        del weight
        self.matrix = ops.pack(stored, bias, self.gated)

    def _bits(self, precision: Precision) -> int | None:
        return precision.bits and max(precision.bits, self.min_bits)

    def _shapes(self, leaf: str, *rest: int) -> dict[str, Shape]:
        return {f"{name}.{leaf}": (rows, *rest) for name, rows in self.outputs.items()}


def _stack(reader: TensorReader, shapes: dict[str, Shape]) -> Tensor:
    parts = [reader.read(name, shape) for name, shape in shapes.items()]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@dataclass(eq=False)
class RMSNorm:
    name: str
    width: int
    epsilon: float
    norm: Norm | None = None

    def shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.weight": (self.width,)}

    def num_bytes(self, precision: Precision) -> int:
        return self.width * torch.float32.itemsize

    def load(self, reader: TensorReader, ops: Backend, precision: Precision) -> None:
        weight = _stack(reader, self.shapes())
        self.norm = Norm(weight.to(ops.device, torch.float32, copy=True), self.epsilon)


Weight = Linear | RMSNorm


@dataclass
class Scope:
    """Collects what a layer declares, under a prefix of the checkpoint's names."""

    prefix: str
    weights: list[Weight] = field(default_factory=list)
    caches: list[PagedCache] = field(default_factory=list)

    def __truediv__(self, name: str) -> "Scope":
        return Scope(f"{self.prefix}{name}.", self.weights, self.caches)

    def linear(
        self, inputs: int, *, bias: bool = False, gated: bool = False, **outputs: int
    ) -> Linear:
        named = {self.prefix + name: rows for name, rows in outputs.items()}
        self.weights.append(linear := Linear(named, inputs, bias, gated))
        return linear

    def norm(self, name: str, width: int, epsilon: float) -> RMSNorm:
        self.weights.append(norm := RMSNorm(self.prefix + name, width, epsilon))
        return norm

    def paged_cache(self, heads: int, head_size: int) -> PagedCache:
        self.caches.append(cache := PagedCache(heads, head_size))
        return cache
