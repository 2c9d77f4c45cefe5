"""A head on the last stage. remote.py is the scheduler's side of it.

For a chain of drafts, the host plans for every number of drafts that a span could have right, and
the device picks among those plans. So all rounds are queued behind the verification, with no wait
in between, unless a request's grammar or penalties have to see its tokens. A CPU has no queue, so
there a chain also ends once it is unsure.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.core.batch import Capacity, Intermediates
from outrider.core.spans import Span
from outrider.kv_transfer.draft_store import DraftStore
from outrider.kv_transfer.entries import digest
from outrider.kv_transfer.identity import Fingerprints, head_fingerprint
from outrider.kv_transfer.mover import HEAD_LAYER
from outrider.layers.weights import bytes_read
from outrider.modeling.draft_head import DraftHead
from outrider.ops.threads import torch_on_one_thread
from outrider.ops.types import DRAW
from outrider.runner.runner import Runner
from outrider.runner.source import WeightSource
from outrider.sampling.grammar import Grammars
from outrider.sampling.sampler import Draw, Samples, Slot
from outrider.speculation.confidence import confidence
from outrider.speculation.drafter import Drafter
from outrider.speculation.method import DraftMethod, DraftWorker
from outrider.speculation.remote import RemoteDrafter
from outrider.speculation.stopwatch import Stopwatch

UNSURE = 0.25  # a chain that is less likely than this to hold is not worth another round

# A tensor on an accelerator. On a CPU, a NumPy array: it is written the same way, and its small
# operations cost a fraction of PyTorch's.
Array = Any


class HeadMethod(DraftMethod, frozen=True):
    on_last_stage = True
    lookahead = 1

    source: WeightSource

    def drafter(
        self, config: SpeculativeConfig, worker: DraftWorker | None, store: DraftStore | None
    ) -> Drafter:
        most = self.most_drafts(config)
        return RemoteDrafter(min(1, most) if config.adaptive else most, most)

    def store_id(self, target: bytes, own: Fingerprints, capacity: Capacity) -> bytes | None:
        return digest(target, own["head"], self.exports.aux_layers)

    def on_this_machine(self, model: str) -> Self:
        return replace(self, source=self.source.on_this_machine(model))


@dataclass
class Chain:
    """A request's new drafts, and where they start if none of its span's `drafts` is right."""

    span: int  # in the step
    slot: int
    row: int
    sample: int
    position: int
    drafts: list[int]
    wanted: int
    confidences: list[float] = field(default_factory=list)


class NextRows(NamedTuple):
    """Each chain's next row, on the device. It pairs a token with the state of a position."""

    tokens: Array
    states: Array
    slots: Array
    positions: Array
    picks: Array  # of the draws that sample them


class HeadWorker(DraftWorker):
    """Its rows are as valid as the target's. `settings` are those that change its cache's bits."""

    passes = 3  # for each of its target's, typically

    def __init__(
        self,
        source: WeightSource,
        head: DraftHead,
        vocab_size: int,
        options: EngineOptions,
        settings: object = None,
        target_ids: list[int] | None = None,
    ) -> None:
        self.runner = Runner(source, head.scope.weights, {HEAD_LAYER: head.scope.caches}, options)
        self.head, self.borrowed, self._settings = head, head.borrowed, settings
        self.reads_from = head.reads_from
        self._vocab_size, self._target_ids = vocab_size, target_ids
        self._slots: dict[int, Slot] = {}
        self._is_adaptive = bool((config := options.speculation()) and config.adaptive)

    @property
    def bytes_read(self) -> int:
        return self.passes * bytes_read(self.head.weights_read, self.runner.source.precision)

    def fingerprints(self) -> Fingerprints:
        return {"head": head_fingerprint(self.runner, self._settings)}

    def allocate(self, capacity: Capacity, grammars: Grammars | None) -> None:
        runner, ids = self.runner, self._target_ids
        if self.head.reads_from is None:
            capacity = replace(capacity, window=0)
        runner.prepare(capacity, self.head.ropes, self.head.input_widths)
        self._absorb, self._draft = map(runner.capture, (self.head.absorb, self.head.draft))
        self._ops, self._batches = runner.ops, runner.batches
        self._target_columns = torch.tensor(ids, device=self._ops.device) if ids else None
        self._context, self._grammars = capacity.context, grammars

    def _slot_of(self, span: Span) -> Slot:
        if span.new_request:
            self._slots[span.slot] = Slot(span.new_request, self._context, self._grammars)
        return self._slots[span.slot]

    def _widen(self, logits: Tensor) -> Tensor:
        """Noise is keyed by the target's token ids, so the logits have to stand at those."""
        if self.head.logit_scale != 1:
            logits = logits * self.head.logit_scale
        if self._target_columns is None:
            return logits
        wide = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return wide.index_copy_(1, self._target_columns, logits)


class HeadDrafter(HeadWorker):
    """EAGLE-3 and MTP, which draft a chain token by token."""

    def allocate(self, capacity: Capacity, grammars: Grammars | None) -> None:
        super().allocate(capacity, grammars)
        full = self._batches.full  # a batch is built with placeholders, and finished through these
        self._tokens, self._positions, self._kv_slots, self._tables = map(
            _array, (full.tokens, full.positions, full.kv_slots, full.block_tables)
        )

    def follow(
        self, spans: list[Span], samples: Samples, exports: Intermediates
    ) -> list[tuple[int, float]]:
        with torch_on_one_thread():
            chains, states = self._take_in(spans, samples, exports)
            if not chains:
                return []
            next_rows, draws = self._start(chains, _array(samples.tokens), _array(states))
            stopwatch = Stopwatch(self._ops.device)
            rounds: list[tuple[list[Chain], Array]] = []
            while chains:
                next_rows = self._extend(chains, next_rows, draws, len(rounds))
                rounds.append((chains, next_rows.tokens))
                stopwatch.lap()
                rows = [row for row, chain in enumerate(chains) if chain.wanted > len(rounds)]
                if 0 < len(rows) < len(chains):
                    kept = self._upload(rows)
                    next_rows = NextRows(*(each[kept] for each in next_rows))
                chains = [chains[row] for row in rows]
        results = samples.results()
        for depth, (chains, tokens) in enumerate(rounds):
            for chain, token in zip(chains, tokens.tolist()):
                if depth < chain.wanted:
                    results[chain.span].drafts.append(token)
                    results[chain.span].confidences += chain.confidences[depth : depth + 1]
        return [(len(chains), seconds) for (chains, _), seconds in zip(rounds, stopwatch.read())]

    def _take_in(
        self, spans: list[Span], samples: Samples, exports: Intermediates
    ) -> tuple[list[Chain], Tensor]:
        """Pairs each row with the token after it: one of the prompt's, or else its sample.

        The rows after a miss keep their place, so that the exports need no gathering.
        """
        shifted, chains, row, sample = [], [], 0, 0
        sampled_rows: list[int] = []
        their_samples: list[int] = []
        for number, span in enumerate(spans):
            slot, wanted = self._slot_of(span), span.drafts_wanted
            known = slot.request.tokens[span.start + 1 : span.end + 1]
            unknown = len(span.tokens) - len(known)
            shifted.append(replace(span, tokens=known + [0] * unknown, num_outputs=0))
            row, sample = row + len(span.tokens), sample + span.num_outputs
            sampled_rows += range(row - unknown, row)
            their_samples += range(sample - unknown, sample)
            if slot.reads_history:
                result = samples.results()[number]
                slot.write(Span(span.slot, span.start + 1, known + result.tokens, 0, 0, []))
                wanted = 0 if result.error else wanted
            if wanted and unknown:
                first = (row - unknown, sample - unknown, span.end - unknown)
                drafts = span.tokens[len(known) + 1 :]
                chains.append(Chain(number, span.slot, *first, drafts, wanted))
        with self.runner.snapshots(spans):
            batch = self._batches.build(shifted, exports)
            targets, sources = self._upload([sampled_rows, their_samples])
            self._tokens[targets] = _array(samples.tokens)[sources]
            return chains, self._absorb(batch)["state"]

    def _start(
        self, chains: list[Chain], samples: Array, states: Array
    ) -> tuple[NextRows, NDArray[np.void]]:
        """Counts the accepted drafts. The draws cover every position that a chain could reach."""
        draws: list[Draw] = []
        firsts, checks, most = [], [], max(len(chain.drafts) for chain in chains)
        for chain in chains:
            firsts.append((chain.slot, chain.sample, chain.row, chain.position, len(draws)))
            reach, slot = len(chain.drafts) + chain.wanted, self._slots[chain.slot]
            draws += (slot.draw(chain.position + 2 + i, self._vocab_size) for i in range(reach))
            never_right = [(0, -1)] * (1 + most - len(chain.drafts))
            checks.append([*enumerate(chain.drafts, chain.sample), *never_right])
        pairs = self._upload(checks)
        accepted = (samples[pairs[..., 0]] == pairs[..., 1]).cumprod(1).sum(1)
        columns = self._upload(firsts).T
        sample, row, positions, picks = columns[1:] + accepted
        next_rows = NextRows(samples[sample], states[row], columns[0], positions, picks)
        return next_rows, np.array(draws, DRAW)

    def _extend(
        self, chains: list[Chain], next_rows: NextRows, draws: NDArray[np.void], depth: int
    ) -> NextRows:
        placeholders = [Span(chain.slot, chain.position, [0], 1, 0, []) for chain in chains]
        batch = self._batches.build(placeholders, {"state": torch.as_tensor(next_rows.states)})
        rows, size = len(chains), batch.block_size
        blocks = self._tables[next_rows.slots, next_rows.positions // size]
        self._tokens[:rows] = next_rows.tokens
        self._positions[:rows] = next_rows.positions
        self._kv_slots[:rows] = blocks * size + next_rows.positions % size
        outputs = self._draft(batch)
        logits = self._widen(outputs["logits"])
        self._edit(chains, next_rows, logits, depth)
        tokens = self._ops.sample_on_device(logits, draws, torch.as_tensor(next_rows.picks))
        if self._is_adaptive and logits.is_cpu:
            for chain, *drawn in zip(
                chains, logits, tokens.tolist(), draws[next_rows.picks].tolist()
            ):
                chain.confidences.append(confidence(*drawn))
                if math.prod(chain.confidences) < UNSURE:
                    chain.wanted = min(chain.wanted, depth + 1)
        return NextRows(
            _array(tokens),
            _array(outputs["state"]),
            next_rows.slots,
            next_rows.positions + int(self.head.reads_from is None),
            next_rows.picks + 1,
        )

    def _edit(self, chains: list[Chain], next_rows: NextRows, logits: Tensor, depth: int) -> None:
        """Applies penalties and grammars, for which the host has to wait for the last round."""
        if not any(self._slots[chain.slot].reads_history for chain in chains):
            return
        tokens, positions = next_rows.tokens.tolist(), next_rows.positions.tolist()
        if self.head.reads_from is not None:
            positions = [each + depth for each in positions]
        for chain, token, position, row in zip(chains, tokens, positions, logits):
            if (slot := self._slots[chain.slot]).reads_history:
                slot.write(Span(chain.slot, position + 1, [token], 0, 0, []))
                slot.edit(row, position + 2)
                if slot.dead_ends:
                    chain.wanted = depth

    def _upload(self, integers: list[Any]) -> Array:
        """A blocking copy would wait for all that the device has queued."""
        array, device = np.array(integers, np.int64), self._ops.device
        if device.type == "cpu":
            return array
        return torch.from_numpy(array).to(device, non_blocking=True)


def _array(x: Tensor) -> Array:
    return x.numpy() if x.is_cpu else x
