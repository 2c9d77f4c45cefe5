"""One step's spans as tensors, in buffers whose addresses never change."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from outrider.config.options import EngineOptions
from outrider.core.spans import MAX_SCORED_ROWS, Span

# What crosses a cut between stages, by name. Each tensor has one row for each token.
Intermediates = dict[str, Tensor]


class Capacity(msgspec.Struct, frozen=True):
    """The sizes that every stage allocates for."""

    tokens: int
    slots: int
    outputs: int
    blocks: int
    block_size: int
    context: int
    snapshots: int = 0  # of state; they sit in further slots
    window: int = 0  # the longest sliding window, if such layers have blocks of their own
    window_blocks: int = 0
    snapshot_interval: int = 2048  # in tokens, along a prompt

    def window_start(self, position: int) -> int:
        """The first window block that a span from `position` on reads."""
        return max(0, position - self.window + 1) // self.block_size

    def window_stops(self, present: Iterable[bool]) -> set[int]:
        """Given which window blocks there are: after how many blocks a request can resume."""
        stops, since = set(), 0
        for stop, is_there in enumerate(present, 1):
            since = since if is_there else stop
            if since <= self.window_start(stop * self.block_size):
                stops.add(stop)
        return stops


def max_outputs(tokens: int, slots: int, options: EngineOptions) -> int:
    """The most rows of one step that can need logits."""
    speculation = options.speculation()
    rows_per_slot = 1 + (speculation.num_speculative_tokens if speculation else 0)
    return min(tokens, slots * rows_per_slot + MAX_SCORED_ROWS)


class Turn(NamedTuple):
    """Consecutive tokens of every span of a step that prefill-context ranks share."""

    batch: "Batch"
    rows: Tensor
    own: slice | None  # where they are among this rank's rows, if it computes them


@dataclass(slots=True)
class Batch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    kv_slots: Tensor  # [tokens], where each token's row goes in the cache
    span_starts: Tensor  # [spans + 1]
    slots: Tensor  # [spans], each span's row of `block_tables`
    bases: Tensor  # [spans], the position at which its recurrent state stands
    settled: Tensor  # [spans], and at which it is to be left
    output_rows: Tensor  # [outputs], the tokens that need logits
    block_tables: Tensor  # [slots, blocks]
    block_size: int
    received: Intermediates  # from the stage before
    window_kv_slots: Tensor | None = None
    window_tables: Tensor | None = None
    # If the batch is one rank's part of a step: gathers a tensor's rows from all ranks.
    gather_turns: Callable[[Tensor], list[Turn]] | None = None

    @property
    def windowed(self) -> "Batch":
        """As sliding-window layers see it."""
        assert self.window_kv_slots is not None and self.window_tables is not None
        return replace(self, kv_slots=self.window_kv_slots, block_tables=self.window_tables)

    def turns(self, x: Tensor) -> list[Turn]:
        """The whole step's rows of `x`, in an order in which they can be cached."""
        return self.gather_turns(x) if self.gather_turns else [Turn(self, x, slice(None))]

    def cut(self, tokens: int, spans: int, outputs: int) -> "Batch":
        """Views of the leading part of every buffer."""
        return Batch(
            self.tokens[:tokens],
            self.positions[:tokens],
            self.kv_slots[:tokens],
            self.span_starts[: spans + 1],
            self.slots[:spans],
            self.bases[:spans],
            self.settled[:spans],
            self.output_rows[:outputs],
            self.block_tables,
            self.block_size,
            {name: rows[:tokens] for name, rows in self.received.items()},
            None if self.window_kv_slots is None else self.window_kv_slots[:tokens],
            self.window_tables,
        )


class BlockTables:
    """Each slot's blocks, on the host and on the device."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._size, width = capacity.block_size, -(-capacity.context // capacity.block_size)
        self._lists: list[list[int]] = [[] for _ in range(capacity.slots)]
        self.tensor = torch.from_numpy(np.zeros((capacity.slots, width), np.int32)).to(device)

    def extend(self, span: Span, first: int, blocks: list[int]) -> list[int]:
        """Returns the KV slot of each of the span's tokens."""
        table, size = self._lists[span.slot], self._size
        if blocks:
            table[first:] = blocks
            grown = self.tensor[span.slot, first : len(table)]
            grown.copy_(torch.tensor(blocks), non_blocking=True)
        return [table[each // size] * size + each % size for each in range(span.start, span.end)]


class BatchBuilder:
    """Fills the buffers from spans, at a cost that does not depend on the requests' lengths."""

    def __init__(self, capacity: Capacity, received: dict[str, int], device: torch.device) -> None:
        sizes = [capacity.tokens] * 4 + [
            capacity.slots + 1,
            *[capacity.slots] * 3,
            capacity.outputs,
        ]
        # One allocation, so that one copy takes a step to an accelerator.
        self._staged = torch.zeros(sum(sizes), dtype=torch.int32)
        self._on_device = self._staged.to(device)
        self._columns = [column.numpy() for column in self._staged.split(sizes)]
        window_kv_slots, tokens, positions, kv_slots, *rest = self._on_device.split(sizes)
        span_starts, slots, bases, settled, output_rows = rest
        # The scheduler cannot say where states stand, as stages drop void steps independently.
        self._bases = [0] * capacity.slots
        self._tables = BlockTables(capacity, device)
        self._window_tables = BlockTables(capacity, device) if capacity.window else None
        self.full = Batch(
            tokens,
            positions,
            kv_slots,
            span_starts,
            slots,
            bases,
            settled,
            output_rows,
            self._tables.tensor,
            capacity.block_size,
            {
                name: torch.empty(capacity.tokens, width, dtype=torch.float32, device=device)
                for name, width in received.items()
            },
            window_kv_slots if self._window_tables else None,
            self._window_tables.tensor if self._window_tables else None,
        )

    def build(self, spans: list[Span], received: Intermediates) -> Batch:
        columns: list[list[int]] = [[] for _ in self._columns]
        window_kv_slots, tokens, positions, kv_slots, starts, slots, bases, settled, output_rows = (
            columns
        )
        starts.append(0)
        for span in spans:
            tokens += span.tokens
            positions += range(span.start, span.end)
            kv_slots += self._tables.extend(span, span.first_new_block, span.new_blocks)
            if tables := self._window_tables:
                first = span.first_new_window_block
                window_kv_slots += tables.extend(span, first, span.new_window_blocks)
            output_rows += range(len(tokens) - span.num_outputs, len(tokens))
            starts.append(len(tokens))
            slots.append(span.slot)
            bases.append(
                span.start if span.new_request else min(span.start, self._bases[span.slot])
            )
            settled.append(span.settled)
            self._bases[span.slot] = span.settled
        for buffer, column in zip(self._columns, columns):
            buffer[: len(column)] = column
        if self._on_device is not self._staged:
            self._on_device.copy_(self._staged, non_blocking=True)
        batch = self.full.cut(len(tokens), len(spans), len(output_rows))
        for name, rows in received.items():
            batch.received[name].copy_(rows)
        return batch
