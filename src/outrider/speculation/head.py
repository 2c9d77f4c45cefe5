"""An EAGLE-3 or MTP head on the last stage. remote.py is the scheduler's side of it.

The host plans for every number of guesses that a span could have right, and the device picks among
those plans. So all rounds are queued behind the verification, with no wait in between, unless a
request's grammar or penalties have to see its tokens.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from outrider.backends.base import DRAW
from outrider.backends.threads import torch_on_one_thread
from outrider.batch import Bundle, Capacity
from outrider.models.head import Head
from outrider.models.head_source import HeadSource
from outrider.models.runner import BaseRunner, Runner
from outrider.options import EngineOptions
from outrider.sampling.grammar import Grammars
from outrider.sampling.sampler import Draw, Samples, Seat
from outrider.spans import Span
from outrider.speculation.stopwatch import Stopwatch

# A tensor on an accelerator. On a CPU, a NumPy array: it is written the same way, and its small
# operations cost a fraction of PyTorch's.
Array = Any


@dataclass
class Chain:
    """A request's drafts in the making, and where they start if none of its guesses is right."""

    span: int  # in the step
    seat: int
    row: int
    sample: int
    position: int
    guesses: list[int]
    wanted: int


class Tips(NamedTuple):
    """Each chain's next row, on the device. It pairs a token with the state of a position."""

    tokens: Array
    states: Array
    seats: Array
    positions: Array
    picks: Array  # of the draws that sample them


class HeadDrafter(BaseRunner):
    """Its cache has the target's block ids, and its rows are as valid as the target's."""

    def __init__(
        self, source: HeadSource, head: Head, target: Runner, options: EngineOptions
    ) -> None:
        self.head, scope = head, head.scope
        super().__init__(
            scope.weights, scope.caches, (source.index, source.precision), target.ops, options
        )
        self._vocab_size = target.model.vocab_size
        ids = source.target_ids
        self._target_ids = torch.tensor(ids, device=self.ops.device) if ids else None
        self._seats: dict[int, Seat] = {}

    def allocate(self, capacity: Capacity, grammars: Grammars | None) -> None:
        self._allocate(capacity, [self.head.rope], self.head.input_widths)
        self._absorb = self._capture(self.head.absorb)
        self._draft = self._capture(self.head.draft)
        self._context, self._grammars = capacity.context, grammars
        full = self.batches.full  # a batch is built with stand-ins, and finished through these
        self._tokens, self._positions, self._slots, self._tables = map(
            _array, (full.tokens, full.positions, full.slots, full.block_tables)
        )

    def follow(self, spans: list[Span], samples: Samples, taps: Bundle) -> list[tuple[int, float]]:
        """Takes in a step, and adds drafts to its results. Returns each round's width and time."""
        with torch_on_one_thread():
            chains, states = self._take_in(spans, samples, taps)
            if not chains:
                return []
            tips, draws = self._start(chains, _array(samples.tokens), _array(states))
            stopwatch = Stopwatch(self.ops.device)
            rounds: list[tuple[list[Chain], Array]] = []
            while chains:
                tips = self._extend(chains, tips, draws, len(rounds))
                rounds.append((chains, tips.tokens))
                stopwatch.lap()
                rows = [row for row, chain in enumerate(chains) if chain.wanted > len(rounds)]
                if 0 < len(rows) < len(chains):
                    kept = self._upload(rows)
                    tips = Tips(*(each[kept] for each in tips))
                chains = [chains[row] for row in rows]
        results = samples.results()
        for depth, (chains, tokens) in enumerate(rounds):
            for chain, token in zip(chains, tokens.tolist()):
                if depth < chain.wanted:
                    results[chain.span].drafts.append(token)
        return [(len(chains), seconds) for (chains, _), seconds in zip(rounds, stopwatch.read())]

    def _take_in(
        self, spans: list[Span], samples: Samples, taps: Bundle
    ) -> tuple[list[Chain], Tensor]:
        """Pairs each row with the token after it: one of the prompt's, or else its sample.

        The rows after a miss keep their place, so that the taps need no gathering.
        """
        shifted, chains, row, sample = [], [], 0, 0
        sampled_rows: list[int] = []
        their_samples: list[int] = []
        for number, span in enumerate(spans):
            if span.admission:
                self._seats[span.seat] = Seat(span.admission, self._context, self._grammars)
            seat, wanted = self._seats[span.seat], span.num_drafts
            known = seat.request.tokens[span.start + 1 : span.end + 1]
            unknown = len(span.tokens) - len(known)
            shifted.append(replace(span, tokens=known + [0] * unknown, num_outputs=0))
            row, sample = row + len(span.tokens), sample + span.num_outputs
            sampled_rows += range(row - unknown, row)
            their_samples += range(sample - unknown, sample)
            if seat.reads_history:
                result = samples.results()[number]
                seat.write(Span(span.seat, span.start + 1, known + result.tokens, 0, 0, []))
                wanted = 0 if result.error else wanted
            if wanted and unknown:
                first = (row - unknown, sample - unknown, span.end - unknown)
                guesses = span.tokens[len(known) + 1 :]
                chains.append(Chain(number, span.seat, *first, guesses, wanted))
        with self._snapshots(spans):
            batch = self.batches.build(shifted, taps)
            targets, sources = self._upload([sampled_rows, their_samples])
            self._tokens[targets] = _array(samples.tokens)[sources]
            return chains, self._absorb(batch)["state"]

    def _start(
        self, chains: list[Chain], samples: Array, states: Array
    ) -> tuple[Tips, NDArray[np.void]]:
        """Counts the right guesses. The draws cover every position that a chain could reach."""
        draws: list[Draw] = []
        firsts, checks, most = [], [], max(len(chain.guesses) for chain in chains)
        for chain in chains:
            firsts.append((chain.seat, chain.sample, chain.row, chain.position, len(draws)))
            reach, seat = len(chain.guesses) + chain.wanted, self._seats[chain.seat]
            draws += (seat.draw(chain.position + 2 + i, self._vocab_size) for i in range(reach))
            never_right = [(0, -1)] * (1 + most - len(chain.guesses))
            checks.append([*enumerate(chain.guesses, chain.sample), *never_right])
        pairs = self._upload(checks)
        accepted = (samples[pairs[..., 0]] == pairs[..., 1]).cumprod(1).sum(1)
        columns = self._upload(firsts).T
        sample, row, positions, picks = columns[1:] + accepted
        tips = Tips(samples[sample], states[row], columns[0], positions, picks)
        return tips, np.array(draws, DRAW)

    def _extend(self, chains: list[Chain], tips: Tips, draws: NDArray[np.void], depth: int) -> Tips:
        stand_ins = [Span(chain.seat, chain.position, [0], 1, 0, []) for chain in chains]
        batch = self.batches.build(stand_ins, {"state": torch.as_tensor(tips.states)})
        rows, size = len(chains), batch.block_size
        blocks = self._tables[tips.seats, tips.positions // size]
        self._tokens[:rows] = tips.tokens
        self._positions[:rows] = tips.positions
        self._slots[:rows] = blocks * size + tips.positions % size
        outputs = self._draft(batch)
        logits = self._widen(outputs["logits"])
        self._edit(chains, tips, logits, depth)
        tokens = self.ops.sample_on_device(logits, draws, torch.as_tensor(tips.picks))
        return Tips(
            _array(tokens), _array(outputs["state"]), tips.seats, tips.positions + 1, tips.picks + 1
        )

    def _edit(self, chains: list[Chain], tips: Tips, logits: Tensor, depth: int) -> None:
        """Applies penalties and grammars, for which the host has to wait for the last round."""
        if not any(self._seats[chain.seat].reads_history for chain in chains):
            return
        tokens, positions = tips.tokens.tolist(), tips.positions.tolist()
        for chain, token, position, row in zip(chains, tokens, positions, logits):
            if (seat := self._seats[chain.seat]).reads_history:
                seat.write(Span(chain.seat, position + 1, [token], 0, 0, []))
                seat.edit(row, position + 2)
                if seat.dead_ends:
                    chain.wanted = depth

    def _upload(self, integers: list[Any]) -> Array:
        """A blocking copy would wait for all that the device has queued."""
        array, device = np.array(integers, np.int64), self.ops.device
        if device.type == "cpu":
            return array
        return torch.from_numpy(array).to(device, non_blocking=True)

    def _widen(self, logits: Tensor) -> Tensor:
        """Noise is keyed by the target's token ids, so the logits have to stand at those."""
        if self.head.logit_scale != 1:
            logits = logits * self.head.logit_scale
        if self._target_ids is None:
            return logits
        wide = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return wide.index_copy_(1, self._target_ids, logits)


def _array(x: Tensor) -> Array:
    return x.numpy() if x.is_cpu else x
