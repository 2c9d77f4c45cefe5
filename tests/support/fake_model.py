"""A pipeline with no tensors. A cache row is a hash of the tokens up to it, and the next token is a
hash of every row read, so one stale, missing or misplaced row changes the text."""

from collections import defaultdict, deque

from outrider.core.spans import PENDING, SpanResult, StepResult
from outrider.speculation.drafter import Drafter, Kind, Offer

VOCAB = 12
EOS = 0
WINDOW = 3
RING = WINDOW + 4 * 7  # the slack for four stages with six drafts each


def next_token(rows, noise_key):
    return hash((*rows, noise_key)) % VOCAB


def rows_of(tokens):
    rows = []
    for token in tokens:
        rows.append(hash((rows[-1] if rows else 0, token)))
    return rows


def continuation(tokens, noise_key, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(rows_of(tokens), noise_key))
    return tokens[len(tokens) - count :]


class FakePipeline:
    def __init__(self, capacity, stages, step_seconds=lambda rows: 1.0):
        self.capacity, self.stages, self.step_seconds = capacity, stages, step_seconds
        self.kv_slots, self.tables, self.requests, self.latest = {}, {}, {}, {}
        self.results = deque()
        self.rings, self.has_rings = defaultdict(dict), bool(capacity.snapshots)

    def submit(self, step):
        spans, capacity = step.spans, self.capacity
        assert 0 < step.num_tokens <= capacity.tokens
        assert sum(span.num_outputs for span in spans) <= capacity.outputs
        assert len({span.slot for span in spans}) == len(spans)
        busy = [self.step_seconds(step.num_tokens) / self.stages] * self.stages
        for span in spans:
            if span.restore is not None:
                self.rings[span.slot] = dict(self.rings[span.restore])
        self.results.append(StepResult(step.number, [self.run(span) for span in spans], busy))
        for span in spans:
            if span.snapshot is not None:
                self.rings[span.snapshot] = dict(self.rings[span.slot])

    def run(self, span):
        assert 0 <= span.slot < self.capacity.slots and span.end < self.capacity.context
        request = self.requests[span.slot] = span.new_request or self.requests[span.slot]
        table, size = self.tables.setdefault(span.slot, []), self.capacity.block_size
        table[span.first_new_block :] = span.new_blocks
        assert max(table) < self.capacity.blocks
        kv_slots = [(table[position // size], position % size) for position in range(span.end)]
        result, contradicted = SpanResult([]), False
        if span.tokens == [PENDING]:
            span.tokens = self.latest[span.slot].tokens or [0]
        self.latest[span.slot] = result
        for position, token in enumerate(span.tokens, span.start):
            self.kv_slots[kv_slots[position]] = hash(
                (self.kv_slots[kv_slots[position - 1]] if position else 0, token)
            )
            if self.has_rings:
                self.check_ring(self.rings[span.slot], position, kv_slots)
            contradicted |= result.tokens[-1:] not in ([], [token])
            if position < span.end - span.num_outputs or contradicted:
                continue
            if position + 1 < request.prompt_length:
                result.prompt_logprobs.append(position + 1)
            else:
                rows = [self.kv_slots[kv_slot] for kv_slot in kv_slots[: position + 1]]
                result.tokens.append(next_token(rows, request.noise_key))
        return result

    def check_ring(self, ring, position, kv_slots):
        """A ring of the last few rows has to agree with the pages."""
        ring[position % RING] = self.kv_slots[kv_slots[position]]
        for earlier in range(max(0, position - WINDOW), position):
            assert ring[earlier % RING] == self.kv_slots[kv_slots[earlier]]


class FakeDrafter(Drafter):
    """Each draft is right with probability `accuracy`, and a round of them costs `seconds`."""

    def __init__(self, random, accuracy, seconds=0.0):
        self.random, self.accuracy, self.seconds = random, accuracy, seconds
        self.spent = 0.0
        self.known = set()

    def offer(self, request, limit):
        self.known.add(request)
        return Offer([Kind("fake", 0.6)] * limit)

    def round_seconds(self, requests):
        return self.seconds if requests else 0.0

    def propose(self, orders):
        self.spent += self.seconds * max(orders.values(), default=0)
        return {
            request: [
                (token + (self.random.random() >= self.accuracy)) % VOCAB
                for token in continuation(request.tokens, request.noise_key, count)
            ]
            for request, count in orders.items()
        }

    def forget(self, request):
        self.known.discard(request)
