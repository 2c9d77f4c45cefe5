"""A pipeline with no tensors. A cache row is a hash of the tokens up to it, and the next token is a
hash of every row read, so one stale, missing or misplaced row changes the text."""

from collections import defaultdict, deque
from functools import partial

from outrider.cache.kinds import CacheFormat
from outrider.config.options import EngineOptions
from outrider.core.spans import PENDING, SpanResult, StepResult
from outrider.speculation.drafter import Drafter, Kind, Offer

VOCAB = 12
EOS = 0
LIVE = 3  # earlier rows that a ring has to hold
STATE = "state"  # its key in a ring
SPOILT = -2  # what a head drafts from a wrong row


def ring_size(stages, max_drafts):
    """With the slack that the engine would give it."""
    drafter = {"method": "ngram", "num_speculative_tokens": max_drafts} if max_drafts else None
    options = EngineOptions(model="fake", pipeline_parallel_size=stages, speculative_config=drafter)
    return LIVE + CacheFormat.of(options, None).ring_slack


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
    def __init__(self, capacity, stages, step_seconds=lambda rows: 1.0, max_drafts=6, head=None):
        self.capacity, self.stages, self.step_seconds = capacity, stages, step_seconds
        self.rows, self.window_rows, self.requests, self.latest = {}, {}, {}, {}
        self.tables, self.window_tables = defaultdict(list), defaultdict(list)
        self.results, self.head = deque(), head
        self.rings, self.has_rings = defaultdict(dict), bool(capacity.snapshots)
        self.ring_size = ring_size(stages, max_drafts)
        self.bases = {}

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
        table, window_table = self.tables[span.slot], self.window_tables[span.slot]
        table[span.first_new_block :] = span.new_blocks
        window_table[span.first_new_window_block :] = span.new_window_blocks
        assert max(table) < self.capacity.blocks
        assert max(window_table, default=-1) < self.capacity.window_blocks
        places = [self.place(table, position) for position in range(span.end)]
        result, contradicted = SpanResult([]), False
        is_sound = not self.has_rings or self.replays(span, places)
        if span.tokens == [PENDING]:
            span.tokens = self.latest[span.slot].tokens or [0]
        self.latest[span.slot] = result
        for position, token in enumerate(span.tokens, span.start):
            before = self.rows[places[position - 1]] if position else 0
            self.rows[places[position]] = hash((before, token))
            if not is_sound:
                self.meet_wrong_row(places[position])
            if self.has_rings:
                ring, size = self.rings[span.slot], self.ring_size
                self.copy_row(ring, lambda at, size=size: at % size, LIVE, position, places)
            if window := self.capacity.window:
                find = partial(self.place, window_table)
                self.copy_row(self.window_rows, find, window - 1, position, places)
            contradicted |= result.tokens[-1:] not in ([], [token])
            if position < span.end - span.num_outputs or contradicted:
                continue
            if position + 1 < request.prompt_length:
                result.prompt_logprobs.append(position + 1)
            else:
                rows = [self.rows[place] for place in places[: position + 1]]
                result.tokens.append(next_token(rows, request.noise_key))
        if self.has_rings:
            self.rings[span.slot][STATE] = self.rows[places[span.settled - 1]]
        if self.head:
            rows = [self.rows[place] for place in places]
            self.head.follow(span, request, result, rows, partial(self.place, table))
        return result

    def replays(self, span, places):
        """A recurrent state is the row before its base. The ring has to hold all that follow."""
        ring, base = (
            self.rings[span.slot],
            span.start if span.new_request else self.bases[span.slot],
        )
        assert base <= min(span.start, span.settled)
        found = [(ring.get(each % self.ring_size), each) for each in range(base - LIVE, span.start)]
        self.bases[span.slot] = span.settled
        found.append((ring.get(STATE), base - 1))
        return all(row == self.rows[places[at]] for row, at in found if at >= 0)

    def place(self, table, position):
        block, row = divmod(position, self.capacity.block_size)
        return table[block], row

    def copy_row(self, cache, find, earlier, position, places):
        """A cache of the last few rows has to agree with the pages."""
        seen = range(max(0, position - earlier), position)
        if any(cache.get(find(each)) != self.rows[places[each]] for each in seen):
            self.meet_wrong_row(places[position])
        cache[find(position)] = self.rows[places[position]]

    def meet_wrong_row(self, place):
        raise AssertionError("a ring or a window lacks a row")


class FakeHead:
    """A drafter on the last stage. As in a real one, its row for a position depends on the token
    after it, and its own drafts take rows in the target's blocks."""

    def __init__(self, random, accuracy):
        self.random, self.accuracy, self.rows = random, accuracy, {}

    def follow(self, span, request, result, rows, find):
        known = request.tokens[span.start + 1 : span.end + 1]
        following = known + result.tokens
        for position in range(span.start, span.end):  # after a miss, the rows are junk
            token = following[position - span.start : position - span.start + 1]
            self.rows[find(position)] = hash((rows[position], *token))
        if not (span.drafts_wanted and result.tokens):
            return
        last = span.start + len(following) - 1
        rows = [*rows[: last + 1], hash((rows[last], following[-1]))]
        is_sound = all(self.rows.get(find(each)) == rows[each + 1] for each in range(last + 1))
        for depth in range(span.drafts_wanted):
            if depth:
                self.rows[find(last + depth)] = None
            token = next_token(rows, request.noise_key) + (self.random.random() >= self.accuracy)
            result.drafts.append(token % VOCAB if is_sound else SPOILT)
            rows.append(hash((rows[-1], result.drafts[-1])))


class FakeDrafter(Drafter):
    """Each draft is right with probability `accuracy`, and a round of them costs `seconds`."""

    def __init__(self, random, accuracy, seconds=0.0):
        self.random, self.accuracy, self.seconds = random, accuracy, seconds
        self.spent = 0.0
        self.known = set()

    def offer(self, request, limit):
        self.known.add(request)
        return Offer([Kind("fake", 0.6)] * limit)

    def round_seconds(self, requests, depth=0):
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
