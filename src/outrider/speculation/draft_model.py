"""A small model that drafts for a large one, with the large one's sampling noise."""

import time
from dataclasses import dataclass, field

import torch

from outrider.core.batch import Capacity
from outrider.core.sequence import Sequence
from outrider.core.spans import Span
from outrider.kv_transfer.draft_store import DraftStore
from outrider.runner.runner import Runner
from outrider.sampling.grammar import Grammars
from outrider.sampling.sampler import Sampler
from outrider.speculation.costs import CostCurve
from outrider.speculation.drafter import Drafter, Kind, Offer

FIRST, LATER = Kind("draft model, first", 0.65), Kind("draft model, later", 0.7)


@dataclass
class Progress:
    """How much of a sequence the drafter's own cache holds."""

    settled: int  # rows of accepted tokens
    tentative: list[int] = field(default_factory=list)  # the tokens of the rows after those
    blocks_sent: int = 0

    @property
    def end(self) -> int:
        return self.settled + len(self.tentative)


class ModelDrafter(Drafter):
    """Its cache has the target's block ids, so it needs no allocator, and shares prefixes too.
    It falls behind while it is not asked for drafts, and catches up when it is."""

    def __init__(
        self,
        runner: Runner,
        capacity: Capacity,
        target_vocab_size: int,
        grammars: Grammars | None,
        store: DraftStore | None = None,
    ) -> None:
        runner.allocate(capacity)
        self._runner = runner
        self._capacity = capacity
        self._store = store
        self._target_vocab_size = target_vocab_size
        self._sampler = Sampler(runner.ops, capacity.context, grammars)
        self._costs = CostCurve()
        self._progress: dict[Sequence, Progress] = {}
        self._filled: dict[int, bytes] = {}  # the key of each block that it has computed in full

    def offer(self, sequence: Sequence, limit: int) -> Offer:
        count = min(limit, self._runner.model.rope.max_context - len(sequence.tokens))
        if count <= 0:
            return Offer([])
        # A fully accepted run leaves it two tokens behind, which is an ordinary round.
        behind = len(sequence.tokens) - self._reconcile(sequence).end
        setup = self._costs.seconds(behind) - self._costs.seconds(2) if behind > 2 else 0.0
        return Offer([FIRST] + [LATER] * (count - 1), setup_seconds=setup)

    def round_seconds(self, sequences: int) -> float:
        return self._costs.seconds(sequences)

    def propose(self, orders: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in orders}
        unseen = {sequence: sequence.tokens[self._reconcile(sequence).end :] for sequence in orders}
        while unseen:
            for sequence, draft in self._advance(unseen):
                drafts[sequence].append(draft)
                if len(drafts[sequence]) < orders[sequence]:
                    unseen[sequence] = [draft]
        if self._store:
            for sequence in orders:
                self._store.save(sequence)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if sequence in self._progress:
            self._reconcile(sequence)
            del self._progress[sequence]
        if self._store:
            self._store.forget(sequence)

    def _reconcile(self, sequence: Sequence) -> Progress:
        """Keeps the rows whose tokens the sequence still has, short of its last."""
        size = self._capacity.block_size
        if sequence not in self._progress:
            self._progress[sequence] = Progress(self._head_start(sequence) * size)
        progress = self._progress[sequence]
        kept = 0
        for token in progress.tentative[: len(sequence.tokens) - 1 - progress.settled]:
            if token != sequence.tokens[progress.settled + kept]:
                break
            kept += 1
        settled = min(progress.settled + kept, sequence.length - 1)
        for index in range(
            progress.settled // size, min(settled // size, len(sequence.block_keys))
        ):
            self._filled[sequence.blocks[index]] = sequence.block_keys[index]
        progress.tentative = progress.tentative[settled - progress.settled : kept]
        progress.settled = settled
        return progress

    def _head_start(self, sequence: Sequence) -> int:
        """The leading blocks that it has computed for other sequences, or can load."""
        if self._runner.cache_bytes_per_slot:
            return 0  # it takes no snapshots of its rings
        shared, keys = 0, sequence.block_keys[: (sequence.length - 1) // self._capacity.block_size]
        while shared < len(keys) and self._filled.get(sequence.blocks[shared]) == keys[shared]:
            shared += 1
        if self._store is None or (stored := self._store.stored(sequence)) <= shared:
            return shared
        for block in sequence.blocks[shared:stored]:
            self._filled.pop(block, None)
        loaded = self._store.load(sequence, shared)
        self._filled.update(zip(sequence.blocks[:loaded], keys))
        return loaded

    def _advance(self, unseen: dict[Sequence, list[int]]) -> list[tuple[Sequence, int]]:
        """Runs one step over what fits of `unseen`; drafts for the sequences that it finishes."""
        started, budget = time.perf_counter(), self._capacity.tokens
        spans: dict[Sequence, Span] = {}
        for sequence in list(unseen):
            if budget == 0:
                break
            tokens = unseen.pop(sequence)
            if rest := tokens[budget:]:
                unseen[sequence] = rest
            spans[sequence] = self._span(sequence, tokens[:budget], wants_draft=not rest)
            budget -= len(spans[sequence].tokens)
        step = list(spans.values())
        logits = self._runner.run(step, {})["logits"]
        if logits.shape[1] > self._target_vocab_size:
            logits[:, self._target_vocab_size :] = -torch.inf
        results = self._sampler(step, logits)
        self._costs.observe(self._capacity.tokens - budget, time.perf_counter() - started)
        return [(each, result.tokens[0]) for each, result in zip(spans, results) if result.tokens]

    def _span(self, sequence: Sequence, tokens: list[int], wants_draft: bool) -> Span:
        progress, size = self._progress[sequence], self._capacity.block_size
        start, sent = progress.end, progress.blocks_sent
        progress.tentative += tokens
        progress.blocks_sent = len(sequence.blocks)
        for block in sequence.blocks[start // size : (progress.end - 1) // size + 1]:
            self._filled.pop(block, None)
        # Ids past its vocabulary are the target's padding or extra special tokens: any id will do.
        known = [token if token < self._runner.model.vocab_size else 0 for token in tokens]
        new_request = None if sent else sequence.new_request(logprobs=None, prompt_logprobs=None)
        blocks = sequence.blocks[sent:]
        return Span(sequence.slot, start, known, int(wants_draft), sent, blocks, new_request)
