"""The parts of a layer's weights that each get a layout."""

from itertools import accumulate, pairwise
from typing import NamedTuple

from outrider.layers.precision import Precision
from outrider.layers.weights import Experts, Linear, Weight
from outrider.quant.layouts import Layout


class Share(NamedTuple):
    """Rows that must have one layout: a projection, or gate and up, in all of a layer's experts."""

    name: str  # of its first tensor
    rows: range  # of each member
    members: int
    inputs: int

    def num_bytes(self, layout: Layout) -> int:
        blocks = len(layout.blocks_over(range(self.inputs)))
        return self.members * len(self.rows) * blocks * layout.block_bytes


def shares_of(weight: Weight, precision: Precision) -> list[Share]:
    """Of the projections that are stored in more bits than they are to have."""
    if not ((members := members_of(weight)) and weight.projections()):
        return []
    first, parts, shares = members[0], parts_of(members[0]), []
    is_whole = isinstance(weight, Experts) or (first.activation and first.activation.gated)
    for names in [list(parts)] if is_whole else [[name] for name in parts]:
        stored = [precision.stored_layout(name) for name in names]
        if all(precision.layout(each, first.role) != each for each in stored):
            rows = range(parts[names[0]].start, parts[names[-1]].stop)
            shares.append(Share(names[0], rows, len(members), first.inputs.total))
    return shares


def members_of(weight: Weight) -> list[Linear]:
    if isinstance(weight, Experts):
        return weight.members
    return [weight] if isinstance(weight, Linear) else []


def parts_of(linear: Linear) -> dict[str, range]:
    """The rows of each tensor in the stacked matrix."""
    ends = pairwise(accumulate((rows.total for rows in linear.outputs.values()), initial=0))
    return {name + linear.suffix: range(*rows) for name, rows in zip(linear.outputs, ends)}
