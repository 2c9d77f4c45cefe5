"""Prefill context parallelism: the ranks share a step's tokens, and each keeps the whole cache.

With P ranks a prompt chunk is cut into 2P stretches. Rank r takes stretches r and 2P - 1 - r, so
that all have the same number of keys to attend to. A rank runs the model on its own rows alone, and
the ranks exchange only what is about to be cached. Every query keeps its position and reads whole
caches, so nothing is merged, and the arithmetic is that of one rank.
"""

from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.core.batch import Batch, Intermediates, Turn
from outrider.core.spans import Span
from outrider.distributed.group import Group
from outrider.ops.interface import Ops
from outrider.ops.threads import torch_on_one_thread

# A split step is not captured, which costs more than splitting saves on shorter stretches.
SHORTEST_STRETCH = 4


class Stretch(NamedTuple):
    span: int  # its number in the step
    rows: range  # of the whole step
    outputs: range  # those of them that need logits


# The same stretch of every span. A turn's rows see only their own and those of earlier turns.
Stretches = list[Stretch]


def deal(spans: list[Span], ranks: int) -> list[Stretches] | None:
    """Two turns for each rank, none of them empty; None if no span is long enough to cut."""
    count = 2 * ranks
    if ranks == 1 or all(len(span.tokens) < count * SHORTEST_STRETCH for span in spans):
        return None
    turns: list[Stretches] = [[] for _ in range(count)]
    loads, start = [0] * ranks, 0
    for number, span in enumerate(spans):
        length = len(span.tokens)
        if length >= count * SHORTEST_STRETCH:
            cuts = [start + length * turn // count for turn in range(count + 1)]
            bounds = dict(enumerate(pairwise(cuts)))
        else:  # it goes to the rank that has had the least of such work
            rank = loads.index(min(loads))
            loads[rank] += length
            bounds = {rank: (start, start + length)}
        start += length
        for turn, (begin, end) in bounds.items():
            outputs = range(max(begin, start - span.num_outputs), end)
            turns[turn].append(Stretch(number, range(begin, end), outputs))
    return turns


class SplitStep:
    """One rank's part of one step. Its `batch` lets the caches gather the other ranks' rows."""

    def __init__(self, ops: Ops, group: Group, turns: list[Stretches], whole: Batch) -> None:
        self._ops, self._group, self._device = ops, group, whole.tokens.device
        self._by_rank = [turns[rank] + turns[-1 - rank] for rank in range(group.size)]
        self._turns = [self._select(whole, turn) for turn in turns]
        first = len(_rows(turns[group.rank]))
        self._own = {group.rank: slice(first), len(turns) - 1 - group.rank: slice(first, None)}
        self._most_rows = max(len(_rows(stretches)) for stretches in self._by_rank)
        self._own_rows = self._indices(_rows(self._by_rank[group.rank]))
        self.batch = self._select(whole, self._by_rank[group.rank])
        self.batch.received = {name: self.own(rows) for name, rows in whole.received.items()}
        self.batch.gather_turns = self._gather_turns

    def own(self, x: Tensor) -> Tensor:
        return self._ops.take_rows(x, self._own_rows)

    def assemble(self, tensors: Intermediates) -> Intermediates:
        """Every rank's results, in the step's order."""
        rows = [_rows(stretches) for stretches in self._by_rank]
        outputs = [
            [row for stretch in stretches for row in stretch.outputs] for stretches in self._by_rank
        ]
        return {
            name: self._in_order(x, outputs if name == "logits" else rows)
            for name, x in tensors.items()
        }

    def _gather_turns(self, x: Tensor) -> list[Turn]:
        sizes, parts = [len(turn.tokens) for turn in self._turns], self._gather(x, self._most_rows)
        early = [part[:size] for part, size in zip(parts, sizes)]
        late = [part[skip : skip + size] for part, skip, size in zip(parts, sizes, sizes[::-1])]
        return [
            Turn(batch, rows, self._own.get(number))
            for number, (batch, rows) in enumerate(zip(self._turns, early + late[::-1]))
        ]

    def _in_order(self, x: Tensor, rows: list[list[int]]) -> Tensor:
        """`rows` says where in the step each rank's rows belong."""
        most = max(map(len, rows))
        places = {
            row: rank * most + index
            for rank, own in enumerate(rows)
            for index, row in enumerate(own)
        }
        order = self._indices([places[row] for row in sorted(places)])
        return self._ops.take_rows(self._gather(x, most).flatten(0, 1), order)

    def _gather(self, x: Tensor, most: int) -> Tensor:
        with torch_on_one_thread():
            padded = x.new_empty(most, x.shape[1])
            padded[: len(x)] = x
            return self._group.all_gather(padded)

    def _select(self, whole: Batch, stretches: list[Stretch]) -> Batch:
        rows = self._indices(_rows(stretches))
        starts = [0, *accumulate(len(stretch.rows) for stretch in stretches)]
        outputs = [
            range(end - len(stretch.outputs), end) for stretch, end in zip(stretches, starts[1:])
        ]
        spans = self._indices([stretch.span for stretch in stretches])
        firsts = self._indices([stretch.rows.start for stretch in stretches])
        sizes = self._indices([len(stretch.rows) for stretch in stretches])
        # A later stretch finds the state where the one before left it.
        positions, settled = whole.positions[firsts], whole.settled[spans]
        is_first = firsts == whole.span_starts[spans]
        return Batch(
            whole.tokens[rows],
            whole.positions[rows],
            whole.kv_slots[rows],
            self._indices(starts),
            whole.slots[spans],
            whole.bases[spans].where(is_first, settled.minimum(positions)),
            settled.minimum(positions + sizes),
            self._indices([*chain(*outputs)]),
            whole.block_tables,
            whole.block_size,
            {},
            None if whole.window_kv_slots is None else whole.window_kv_slots[rows],
            whole.window_tables,
        )

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


def _rows(stretches: list[Stretch]) -> list[int]:
    return [row for stretch in stretches for row in stretch.rows]
