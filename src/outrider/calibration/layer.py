"""One layer at a time, run as a pipeline stage of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from outrider import resources
from outrider.cache.kinds import choose_block_size
from outrider.calibration.observer import Observer, Seen
from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity, Intermediates
from outrider.core.spans import Span
from outrider.layers.precision import Precision
from outrider.layers.weights import Experts, Linear, Weight
from outrider.ops.reference.backend import ReferenceMatrix
from outrider.quant.layouts import Layout
from outrider.quant.quantized import Quantized
from outrider.runner.runner import ModelRunner
from outrider.runner.source import ModelSource


class Share(NamedTuple):
    """Rows that must have one layout: a projection, or gate and up, in all of a layer's experts."""

    name: str  # of its first tensor
    rows: range  # of each member
    members: int
    inputs: int

    def num_bytes(self, layout: Layout) -> int:
        blocks = len(layout.blocks_over(range(self.inputs)))
        return self.members * len(self.rows) * blocks * layout.block_bytes


@dataclass
class Member:
    """A loaded matrix, and what it has been given."""

    linear: Linear
    seen: Seen

    def weights(self, share: Share) -> Tensor:
        assert isinstance(self.linear.matrix, ReferenceMatrix)
        return self.linear.matrix.rows(slice(share.rows.start, share.rows.stop))

    def named(self, share: Share, rounded: Quantized) -> Iterator[tuple[str, Quantized]]:
        first = share.rows.start
        for name, rows in _parts(self.linear).items():
            if rows.start in share.rows:
                yield name, rounded[rows.start - first : rows.stop - first]


class Site(NamedTuple):
    """One product in a layer: a matrix, or one for each expert."""

    members: list[Member]
    shares: list[Share]


class Layer:
    """Its weights are as stored, and stay in memory only as long as it does."""

    def __init__(self, source: ModelSource, options: EngineOptions, index: int) -> None:
        as_stored = replace(source, precision=replace(source.precision, quantization=None))
        model, ops = source.declare(), Observer(options.num_threads or resources.usable_cores())
        options = EngineOptions(model=options.model, kv_cache_dtype="float32")
        options = options.replace(block_size=choose_block_size(model.scopes[index].caches, options))
        self._runner = ModelRunner(as_stored, model, range(index, index + 1), options)
        self._runner.bind(ops)
        self._runner.load(lambda size: None)
        self.sites = [
            Site([Member(each, ops.watch(each.matrix)) for each in _members(weight)], shares)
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


Loader = Callable[[], Layer]


def shares_of(weight: Weight, precision: Precision) -> list[Share]:
    """Of the projections that are stored in more bits than they are to have."""
    if not ((members := _members(weight)) and weight.projections()):
        return []
    first, parts, shares = members[0], _parts(members[0]), []
    is_whole = isinstance(weight, Experts) or (first.activation and first.activation.gated)
    for names in [list(parts)] if is_whole else [[name] for name in parts]:
        stored = [precision.stored_layout(name) for name in names]
        if all(precision.layout(each, first.role) != each for each in stored):
            rows = range(parts[names[0]].start, parts[names[-1]].stop)
            shares.append(Share(names[0], rows, len(members), first.inputs.total))
    return shares


def _members(weight: Weight) -> list[Linear]:
    if isinstance(weight, Experts):
        return weight.members
    return [weight] if isinstance(weight, Linear) else []


def _parts(linear: Linear) -> dict[str, range]:
    """The rows of each tensor in the stacked matrix."""
    ends = pairwise(accumulate((rows.total for rows in linear.outputs.values()), initial=0))
    return {name + linear.suffix: range(*rows) for name, rows in zip(linear.outputs, ends)}
