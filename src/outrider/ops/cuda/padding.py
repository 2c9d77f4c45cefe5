"""The fixed sizes that steps are padded to, and what the padding holds."""

from typing import NamedTuple

import triton
import triton.language as tl

from outrider.core.batch import Batch
from outrider.ops.cuda.launch import launch

MAX_PADDED_TOKENS = 512  # a longer step keeps a GPU busy while Python launches its kernels
FEW_OUTPUTS = 16  # a prompt chunk needs few logits, and up to this many cost the same


class Size(NamedTuple):
    tokens: int
    spans: int
    outputs: int

    @classmethod
    def of(cls, batch: Batch) -> "Size":
        return cls(batch.tokens.shape[0], batch.slots.shape[0], batch.output_rows.shape[0])

    def holds(self, other: "Size") -> bool:
        return self.tokens >= other.tokens and self.outputs >= other.outputs


def ladder(full: Size) -> list[Size]:
    """The padded sizes in rising order, closer together where a step's cost grows with its rows."""
    rungs = (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, MAX_PADDED_TOKENS + 1, 64))
    return sorted(
        {
            Size(tokens, min(tokens, full.spans), min(tokens, outputs, full.outputs))
            for tokens in (min(rung, full.tokens) for rung in rungs)
            for outputs in (FEW_OUTPUTS, tokens)
        }
    )


def pad(full: Batch, real: Size, padded: Size) -> None:
    """Extra tokens get KV slot -1, which is never written, and belong to no span: extra spans are
    empty. Their rows are computed from whatever the buffers hold, and no other row reads them."""
    for kv_slots in (full.kv_slots, full.window_kv_slots):
        if real == padded or kv_slots is None:
            continue
        buffers = (full.tokens, full.positions, kv_slots, full.span_starts, full.output_rows)
        launch(_pad, (1,), *buffers, *real, *padded, MOST=MAX_PADDED_TOKENS)


@triton.jit(
    do_not_specialize=["num_tokens", "num_spans", "num_outputs", "to_tokens", "to_spans", "to_rows"]
)
def _pad(
    tokens, positions, kv_slots, span_starts, output_rows,
    num_tokens, num_spans, num_outputs, to_tokens, to_spans, to_rows, MOST: tl.constexpr,
):  # fmt: skip
    index = tl.arange(0, MOST)
    extra = (index >= num_tokens) & (index < to_tokens)
    tl.store(tokens + index, 0, extra)
    tl.store(positions + index, 0, extra)
    tl.store(kv_slots + index, -1, extra)
    tl.store(span_starts + 1 + index, num_tokens, (index >= num_spans) & (index < to_spans))
    tl.store(output_rows + index, 0, (index >= num_outputs) & (index < to_rows))
