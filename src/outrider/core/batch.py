"""One step's spans as tensors, in buffers whose addresses never change."""

from dataclasses import dataclass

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
    snapshots: int = 0  # of rings; they sit in further slots


def max_outputs(tokens: int, slots: int, options: EngineOptions) -> int:
    """The most rows of one step that can need logits."""
    speculation = options.speculation()
    rows_per_slot = 1 + (speculation.num_speculative_tokens if speculation else 0)
    return min(tokens, slots * rows_per_slot + MAX_SCORED_ROWS)


@dataclass(slots=True)
class Batch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    kv_slots: Tensor  # [tokens], where each token's row goes in the cache
    span_starts: Tensor  # [spans + 1]
    slots: Tensor  # [spans], each span's row of `block_tables`
    output_rows: Tensor  # [outputs], the tokens that need logits
    block_tables: Tensor  # [slots, blocks]
    block_size: int
    received: Intermediates  # from the stage before

    def cut(self, tokens: int, spans: int, outputs: int) -> "Batch":
        """Views of the leading part of every buffer."""
        return Batch(
            self.tokens[:tokens],
            self.positions[:tokens],
            self.kv_slots[:tokens],
            self.span_starts[: spans + 1],
            self.slots[:spans],
            self.output_rows[:outputs],
            self.block_tables,
            self.block_size,
            {name: rows[:tokens] for name, rows in self.received.items()},
        )


class BatchBuilder:
    """Fills the buffers from spans, at a cost that does not depend on the requests' lengths."""

    def __init__(self, capacity: Capacity, received: dict[str, int], device: torch.device) -> None:
        sizes = [capacity.tokens] * 3 + [capacity.slots + 1, capacity.slots, capacity.outputs]
        # One allocation, so that one copy takes a step to an accelerator.
        self._staged = torch.zeros(sum(sizes), dtype=torch.int32)
        self._on_device = self._staged.to(device)
        self._columns = [column.numpy() for column in self._staged.split(sizes)]
        tokens, positions, kv_slots, span_starts, slots, output_rows = self._on_device.split(sizes)
        table_width = -(-capacity.context // capacity.block_size)
        self._tables: list[list[int]] = [[] for _ in range(capacity.slots)]
        self.full = Batch(
            tokens,
            positions,
            kv_slots,
            span_starts,
            slots,
            output_rows,
            torch.from_numpy(np.zeros((capacity.slots, table_width), np.int32)).to(device),
            capacity.block_size,
            {
                name: torch.empty(capacity.tokens, width, dtype=torch.float32, device=device)
                for name, width in received.items()
            },
        )

    def build(self, spans: list[Span], received: Intermediates) -> Batch:
        size = self.full.block_size
        tokens: list[int] = []
        positions: list[int] = []
        kv_slots: list[int] = []
        output_rows: list[int] = []
        starts = [0]
        for span in spans:
            table = self._update_table(span)
            own = range(span.start, span.end)
            tokens += span.tokens
            positions += own
            kv_slots += [table[position // size] * size + position % size for position in own]
            output_rows += range(len(tokens) - span.num_outputs, len(tokens))
            starts.append(len(tokens))
        slots = [span.slot for span in spans]
        columns = (tokens, positions, kv_slots, starts, slots, output_rows)
        for buffer, column in zip(self._columns, columns):
            buffer[: len(column)] = column
        if self._on_device is not self._staged:
            self._on_device.copy_(self._staged, non_blocking=True)
        batch = self.full.cut(len(tokens), len(spans), len(output_rows))
        for name, rows in received.items():
            batch.received[name].copy_(rows)
        return batch

    def _update_table(self, span: Span) -> list[int]:
        table = self._tables[span.slot]
        if span.new_blocks:
            table[span.first_new_block :] = span.new_blocks
            grown = self.full.block_tables[span.slot, span.first_new_block : len(table)]
            grown.copy_(torch.tensor(span.new_blocks), non_blocking=True)
        return table
