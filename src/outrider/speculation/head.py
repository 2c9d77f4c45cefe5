"""An EAGLE-3 or MTP head on the last stage. remote.py is the scheduler's side of it."""

import time
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from outrider.batch import Bundle, Capacity
from outrider.models.head import Head
from outrider.models.head_source import HeadSource
from outrider.models.runner import BaseRunner, Runner, torch_on_one_thread
from outrider.options import EngineOptions
from outrider.sampling.grammar import Grammars
from outrider.sampling.sampler import Sampler
from outrider.spans import Admission, Span, SpanResult


@dataclass
class Chain:
    """A request's drafts in the making. The next row pairs `token` with position's state."""

    seat: int
    position: int
    token: int
    wanted: int
    drafts: list[int]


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
        self._admissions: dict[int, Admission] = {}

    def allocate(self, capacity: Capacity, grammars: Grammars | None) -> None:
        self._allocate(capacity, [self.head.rope], self.head.input_widths)
        self._absorb = self._compile(self.head.absorb)
        self._draft = self._compile(self.head.draft)
        self._sampler = Sampler(self.ops, capacity.context, grammars)
        self._no_logits = torch.empty(
            0, self._vocab_size, dtype=torch.float32, device=self.ops.device
        )

    def follow(
        self, spans: list[Span], results: list[SpanResult], taps: Bundle
    ) -> list[tuple[int, float]]:
        """Takes in a step, and adds drafts to its results. Returns each round's width and time."""
        with torch_on_one_thread():
            return self._follow(spans, results, taps)

    def _follow(
        self, spans: list[Span], results: list[SpanResult], taps: Bundle
    ) -> list[tuple[int, float]]:
        shifted, chains, rows, first_row = [], [], [], 0
        for span, result in zip(spans, results):
            following = self._following_tokens(span, result)
            # The rows after a miss keep their place, so that the taps need no gathering.
            padded = following + [0] * (len(span.tokens) - len(following))
            shifted.append(replace(span, tokens=padded, num_outputs=0))
            self._sampler([self._as_history(span, following)], self._no_logits)
            if span.num_drafts and result.tokens:
                position = span.start + len(following) - 1
                chains.append(
                    Chain(span.seat, position, following[-1], span.num_drafts, result.drafts)
                )
                rows.append(first_row + len(following) - 1)
            first_row += len(span.tokens)
        with self._snapshots(spans):
            states, rounds = self._absorb(shifted, taps)["state"], []
        while chains:
            started = time.perf_counter()
            states = self._extend(chains, states[rows])
            rounds.append((len(chains), time.perf_counter() - started))
            rows = [row for row, chain in enumerate(chains) if len(chain.drafts) < chain.wanted]
            chains = [chains[row] for row in rows]
        return rounds

    def _following_tokens(self, span: Span, result: SpanResult) -> list[int]:
        """The true token after each of the span's rows, as far as they are known."""
        if span.admission:
            self._admissions[span.seat] = span.admission
        known = self._admissions[span.seat].tokens[span.start + 1 : span.end + 1]
        return known + result.tokens

    def _as_history(self, span: Span, following: list[int]) -> Span:
        admission = span.admission
        if admission:
            params = admission.params.replace(logprobs=None, prompt_logprobs=None)
            admission = replace(admission, params=params)
        return Span(span.seat, span.start + 1, following, 0, 0, [], admission)

    def _extend(self, chains: list[Chain], states: Tensor) -> Tensor:
        rows = [Span(chain.seat, chain.position, [chain.token], 1, 0, []) for chain in chains]
        outputs = self._draft(rows, {"state": states})
        as_text = [replace(row, start=row.start + 1) for row in rows]
        for chain, result in zip(chains, self._sampler(as_text, self._widen(outputs["logits"]))):
            if not result.tokens:  # a grammar has no way on
                chain.wanted = 0
                continue
            [chain.token] = result.tokens
            chain.drafts.append(chain.token)
            chain.position += 1
        return outputs["state"]

    def _widen(self, logits: Tensor) -> Tensor:
        """Noise is keyed by the target's token ids, so the logits have to stand at those."""
        if self.head.logit_scale != 1:
            logits = logits * self.head.logit_scale
        if self._target_ids is None:
            return logits
        wide = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return wide.index_copy_(1, self._target_ids, logits)
