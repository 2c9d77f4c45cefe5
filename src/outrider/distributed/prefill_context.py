"""Prefill context parallelism: the ranks share a step's tokens, and each keeps the whole cache.

With P ranks a prompt chunk is cut into 2P pieces. Rank r takes piece r and piece 2P - 1 - r, so
that all have the same number of keys to attend to. A rank runs the model on its own rows alone, and
the ranks exchange only what is about to be cached. Every query keeps its position and reads whole
caches, so nothing is merged, and the arithmetic is that of one rank.
"""

from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.cache.kinds import AnyCache, PagedCache
from outrider.core.batch import Batch, Intermediates
from outrider.core.spans import Span
from outrider.distributed.group import Group
from outrider.ops.base import Cache, Norm
from outrider.ops.sparse import Rotation, Rows
from outrider.ops.threads import torch_on_one_thread

# Shorter pieces do not pay for leaving the captured pass, so decodes and verifications stay whole.
SHORTEST_PIECE = 4


class Piece(NamedTuple):
    slot: int
    rows: range  # of the whole step
    outputs: range  # those of them that need logits


# The same piece of every span. A turn's rows see only their own and those of earlier turns.
Turn = list[Piece]


def deal(spans: list[Span], ranks: int) -> list[Turn] | None:
    """Two turns for each rank, none of them empty; None if no span is long enough to cut."""
    count = 2 * ranks
    if ranks == 1 or all(len(span.tokens) < count * SHORTEST_PIECE for span in spans):
        return None
    turns: list[Turn] = [[] for _ in range(count)]
    loads, start = [0] * ranks, 0
    for span in spans:
        length = len(span.tokens)
        if length >= count * SHORTEST_PIECE:
            cuts = [start + length * turn // count for turn in range(count + 1)]
            stretches = dict(enumerate(pairwise(cuts)))
        else:  # it goes to the rank that has had the least of such work
            rank = loads.index(min(loads))
            loads[rank] += length
            stretches = {rank: (start, start + length)}
        start += length
        for turn, (begin, end) in stretches.items():
            outputs = range(max(begin, start - span.num_outputs), end)
            turns[turn].append(Piece(span.slot, range(begin, end), outputs))
    return turns


class SplitStep:
    """One rank's part of one step. It stands in for the backend, and steps in at the caches."""

    def __init__(
        self, ops: Any, group: Group, turns: list[Turn], whole: Batch, caches: list[AnyCache]
    ) -> None:
        self._ops, self._group, self._device = ops, group, whole.tokens.device
        self._by_rank = [turns[rank] + turns[-1 - rank] for rank in range(group.size)]
        self._turns = [self._select(whole, turn) for turn in turns]
        self._own_turns = (group.rank, len(turns) - 1 - group.rank)
        self._most_rows = max(len(_rows(pieces)) for pieces in self._by_rank)
        self._own_rows = self._indices(_rows(self._by_rank[group.rank]))
        self._key_widths = {
            id(cache.storage): cache.heads * cache.head_size
            for cache in caches
            if isinstance(cache, PagedCache)
        }
        self._waiting: dict[int, list[Tensor]] = {}  # a ring's rows, by turn
        self.batch = self._select(whole, self._by_rank[group.rank])
        self.batch.received = {name: self.own(rows) for name, rows in whole.received.items()}

    def __getattr__(self, op: str) -> Any:
        return getattr(self._ops, op)

    def own(self, x: Tensor) -> Tensor:
        return self._ops.take_rows(x, self._own_rows)

    def assemble(self, tensors: Intermediates) -> Intermediates:
        """Every rank's results, in the step's order."""
        rows = [_rows(pieces) for pieces in self._by_rank]
        outputs = [[row for piece in pieces for row in piece.outputs] for pieces in self._by_rank]
        return {
            name: self._in_order(x, outputs if name == "logits" else rows)
            for name, x in tensors.items()
        }

    # The ops that write caches

    def rotate_and_store(
        self, qkv: Tensor, rotations: Tensor, cache: Cache, batch: Batch, *norms: Norm
    ) -> Tensor:
        # The op wants a query head for each key head, so that many travel too.
        needed = qkv[:, -3 * self._key_widths[id(cache)] :]
        for number, (turn, rows) in enumerate(zip(self._turns, self._by_turn(needed))):
            if number not in self._own_turns:
                self._ops.rotate_and_store(rows, rotations, cache, turn, *norms)
        return self._ops.rotate_and_store(qkv, rotations, cache, batch, *norms)

    def store_rows(self, x: Tensor, cache: Rows, batch: Batch) -> None:
        if cache.ring:
            self._waiting[id(cache)] = self._by_turn(x)
            return
        for turn, rows in zip(self._turns, self._by_turn(x)):
            self._ops.store_rows(rows, cache, turn)

    def keep_rows(self, cache: Rows, batch: Batch) -> None:
        if id(cache) in self._waiting:  # no op has read them
            for _ in self._through_ring(cache):
                pass

    def compress(
        self,
        states: Rows,
        position_bias: Tensor,
        norm: Norm | None,
        rotation: Rotation,
        entries: Rows,
        batch: Batch,
    ) -> None:
        for _, turn in self._through_ring(states):
            self._ops.compress(states, position_bias, norm, rotation, entries, turn)

    def attend_rows(self, queries: Tensor, batch: Batch, *sizes: Any, **sources: Any) -> Tensor:
        if sources.get("recent") is None:
            return self._ops.attend_rows(queries, batch, *sizes, **sources)
        results, start, selected = [], 0, sources.pop("selected", None)
        for number, turn in self._through_ring(sources["recent"]):
            if number in self._own_turns:
                rows = slice(start, start + len(turn.tokens))
                sources["selected"] = None if selected is None else selected[rows]
                results.append(self._ops.attend_rows(queries[rows], turn, *sizes, **sources))
                start = rows.stop
        with torch_on_one_thread():
            return torch.cat(results)

    def _through_ring(self, ring: Rows) -> Iterator[tuple[int, Batch]]:
        """A ring cannot hold a whole step, so the turns pass through it as chunks would."""
        for number, (turn, rows) in enumerate(zip(self._turns, self._waiting.pop(id(ring)))):
            self._ops.store_rows(rows, ring, turn)
            yield number, turn
            self._ops.keep_rows(ring, turn)

    # Between ranks

    def _by_turn(self, x: Tensor) -> list[Tensor]:
        sizes, parts = [len(turn.tokens) for turn in self._turns], self._gather(x, self._most_rows)
        heads = [part[:head] for part, head in zip(parts, sizes)]
        tails = [part[head : head + tail] for part, head, tail in zip(parts, sizes, sizes[::-1])]
        return heads + tails[::-1]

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

    def _select(self, whole: Batch, pieces: list[Piece]) -> Batch:
        rows, starts = self._indices(_rows(pieces)), [0, *accumulate(len(p.rows) for p in pieces)]
        outputs = [range(end - len(piece.outputs), end) for piece, end in zip(pieces, starts[1:])]
        return Batch(
            whole.tokens[rows],
            whole.positions[rows],
            whole.kv_slots[rows],
            self._indices(starts),
            self._indices([piece.slot for piece in pieces]),
            self._indices([*chain(*outputs)]),
            whole.block_tables,
            whole.block_size,
            {},
        )

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


def _rows(pieces: list[Piece]) -> list[int]:
    return [row for piece in pieces for row in piece.rows]
