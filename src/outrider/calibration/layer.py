"""One layer at a time, run as a pipeline stage of its own."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from outrider import resources
from outrider.cache.kinds import choose_block_size
from outrider.calibration.observer import GradientObserver, InputObserver, Seen
from outrider.calibration.shares import Share, members_of, parts_of, shares_of
from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity, Intermediates
from outrider.core.spans import Span
from outrider.layers.precision import Precision, Role
from outrider.layers.weights import Linear
from outrider.loading.tensors import TensorReader
from outrider.quant.layouts import Layout
from outrider.quant.quantized import Quantized
from outrider.quant.stored import dense
from outrider.runner.runner import ModelRunner
from outrider.runner.source import ModelSource


@dataclass
class Member:
    """A matrix, and what it has been given."""

    linear: Linear
    seen: Seen
    reader: TensorReader

    def weights(self, share: Share) -> Tensor:
        """As the checkpoint has them."""
        shapes = {name: self.linear.shapes()[name] for name in self._parts(share)}
        parts = [self.reader.read_matrix(name, x, *map(range, x)) for name, x in shapes.items()]
        return torch.cat([dense(part).float() for part in parts])

    def named(self, share: Share, rounded: Quantized) -> Iterator[tuple[str, Quantized]]:
        first = share.rows.start
        for name, rows in self._parts(share).items():
            yield name, rounded[rows.start - first : rows.stop - first]

    def _parts(self, share: Share) -> dict[str, range]:
        return {name: x for name, x in parts_of(self.linear).items() if x.start in share.rows}


class Site(NamedTuple):
    """One product in a layer: a matrix, or one for each expert."""

    members: list[Member]
    shares: list[Share]


class Floats(Precision, frozen=True):
    """Widens whatever is stored in few bits."""

    def layout(self, stored: Layout | None, role: Role) -> None:
        return None


class Layer:
    """It is in int8 on the native kernels, whose noise hardly changes the moments of its inputs,
    or in float32 if it is to give gradients. Its weights are freed with it."""

    def __init__(
        self, source: ModelSource, options: EngineOptions, index: int, gradients: bool = False
    ) -> None:
        gc.collect()  # the layer before has reference cycles, which hold all that it has seen
        threads = options.num_threads or resources.usable_cores()
        ops = GradientObserver(threads) if gradients else InputObserver(threads)
        in_int8 = replace(source.precision, quantization="int8")
        precision = Floats("float32") if gradients else in_int8
        model, reader = source.declare(), TensorReader(source.index)
        if model.last_cut < model.all_layers[-1]:
            raise ValueError("a model whose layers share caches cannot be calibrated")
        options = EngineOptions(model=options.model, kv_cache_dtype="float32", enforce_eager=True)
        options = options.replace(block_size=choose_block_size(model.scopes[index].caches, options))
        layers = range(index, index + 1)
        self._runner = ModelRunner(replace(source, precision=precision), model, layers, options)
        self._runner.bind(ops)
        self._runner.load(lambda size: None)

        def watch(linear: Linear) -> Member:
            return Member(linear, ops.seen[id(linear.pieces[0])], reader)  # all have one input

        self.sites = [
            Site([watch(each) for each in members_of(weight)], shares)
            for weight in model.scopes[index].weights
            if (shares := shares_of(weight, source.precision))
        ]

    def run(self, tokens: list[int], received: Intermediates, score: bool = False) -> Intermediates:
        """With `score`, the last layer gives logits for every token."""
        count, size = len(tokens), self._runner.format.block_size
        blocks = list(range(-(-count // size)))
        # New caches, so that no passage's gradients lead back to another's.
        self._runner.allocate(Capacity(count, 1, count, len(blocks), size, context=count))
        return self._runner.run([Span(0, 0, tokens, count if score else 0, 0, blocks)], received)
