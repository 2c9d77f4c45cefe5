"""Who holds a seat and cache blocks, and who waits for them."""

import time
from collections import deque
from collections.abc import Callable

from outrider.batch import Capacity
from outrider.cache.pool import BlockPool, block_key
from outrider.cache.snapshots import SnapshotPool
from outrider.engine.request import Request
from outrider.outputs import Stats

# Besides its last block boundary, a prompt can be resumed from every multiple of about this.
SNAPSHOT_INTERVAL = 2048


class Residency:
    """First come, first served: the newest resident is the one to lose its place."""

    def __init__(
        self,
        capacity: Capacity,
        share_prefixes: bool,
        lookahead: int,
        stats: Stats,
        on_leave: Callable[[Request], None],
    ) -> None:
        self.pool = BlockPool(capacity.blocks)
        self.running: dict[Request, None] = {}  # oldest first
        self.waiting: deque[Request] = deque()
        self._block_size = capacity.block_size
        self._share_prefixes = share_prefixes
        self._lookahead = lookahead
        self._free_seats = list(reversed(range(capacity.seats)))
        self._stats = stats
        places = range(capacity.seats, capacity.seats + capacity.snapshots)
        self.snapshots = SnapshotPool(places) if places else None
        self._on_leave = on_leave

    def admit_next(self) -> Request | None:
        """Seats the first waiting request if there are blocks for all its tokens."""
        if not (self.waiting and self._free_seats):
            return None
        request = self.waiting[0]
        needed = self._blocks_for(request.length)
        # Only running requests' blocks can be shared for free, which settles most refusals fast.
        if needed > self.pool.num_free + max(map(_num_blocks, self.running), default=0):
            return None
        hits = self._find_prefix(request)
        if hits is None or needed - len(hits) + self.pool.count_unheld(hits) > self.pool.num_free:
            return None
        self.pool.hold(hits)
        if self.snapshots and hits:
            request.restore = self.snapshots.pin(request.block_keys[len(hits) - 1])
        request.blocks = hits + [self.pool.allocate() for _ in range(needed - len(hits))]
        request.seat = self._free_seats.pop()
        request.sent = request.computed = len(hits) * self._block_size
        request.prefill_end, request.blocks_sent = request.length, 0
        if request.num_cached_tokens is None:
            request.num_cached_tokens, request.admitted_at = request.computed, time.monotonic()
            self._stats.prompt_tokens += request.prompt_length
            self._stats.cached_tokens += request.computed
        self.running[self.waiting.popleft()] = None
        return request

    def reserve(self, request: Request, rows: int) -> int:
        """Takes free blocks for up to `rows` rows. Returns how many of them there is room for."""
        while len(request.blocks) < self._blocks_for(rows) and self.pool.num_free:
            request.blocks.append(self.pool.allocate())
        return min(rows, len(request.blocks) * self._block_size)

    def make_room(self, request: Request, rows: int) -> None:
        """Preempts for the sake of `rows` rows; in the end, the request itself."""
        while request in self.running and self.reserve(request, rows) < rows:
            victim = next(reversed(self.running))
            self.remove(victim)
            self.waiting.appendleft(victim)
            self._stats.preemptions += 1

    def next_pause(self, request: Request) -> int:
        """Where its next prompt chunk has to end at the latest. By the time a position is known
        to be accepted the rings have moved on, so a chunk stops where a snapshot is due."""
        return self._next_snapshot(request, request.sent + 1) or request.prefill_end

    def snapshot_moves(self, request: Request, end: int) -> tuple[int | None, int | None]:
        """The snapshot that a span now leaving restores, and the one that it takes."""
        restore, take = request.restore, None
        if self.snapshots and end == self._next_snapshot(request, end):
            take = self.snapshots.claim(request.block_keys[end // self._block_size - 1])
        self._unpin(request)
        return restore, take

    def _next_snapshot(self, request: Request, start: int) -> int | None:
        size = self._block_size
        last = (request.prefill_end - 1) // size * size
        if self.snapshots is None or start > last:
            return None
        interval = self._blocks_for(SNAPSHOT_INTERVAL) * size
        # Where it parts from an earlier prompt, later ones are likely to as well.
        shared = request.shared_until if start <= request.shared_until else last
        return min(start + -start % interval, shared, last)

    def _unpin(self, request: Request) -> None:
        if self.snapshots and request.restore is not None:
            self.snapshots.unpin(request.restore)
        request.restore = None

    def advance(self, request: Request, computed: int) -> None:
        """Publishes the blocks that are now full of accepted tokens' rows."""
        full = range(request.computed // self._block_size, computed // self._block_size)
        request.computed = computed
        if full and self._share_prefixes:
            self._extend_keys(request)
            for index in full:
                self.pool.publish(request.blocks[index], request.block_keys[index])

    def remove(self, request: Request) -> None:
        """Steps pass each stage in order, so those in flight cannot harm the blocks' next user."""
        if request not in self.running:
            self.waiting.remove(request)
            return
        self._on_leave(request)
        self._unpin(request)
        del self.running[request]
        request.void_spans_in_flight()
        self.pool.release(request.blocks)
        self._free_seats.append(request.seat)
        request.blocks = []

    def _find_prefix(self, request: Request) -> list[int] | None:
        """Published blocks to start from, or None if more of them are about to be."""
        if not self._share_prefixes:
            return []
        self._extend_keys(request)
        if request.needs_prompt_scores:
            return []
        keys = request.block_keys[: (request.length - 1) // self._block_size]  # one token must run
        hits = self.pool.find(keys)
        index = len(hits)
        if index < len(keys) and any(
            other.computed < (index + 1) * self._block_size
            and other.block_keys[index : index + 1] == [keys[index]]
            for other in self.running
        ):
            return None
        request.shared_until = len(hits) * self._block_size
        while self.snapshots and hits and keys[len(hits) - 1] not in self.snapshots:
            hits.pop()
        return hits

    def _extend_keys(self, request: Request) -> None:
        keys, size = request.block_keys, self._block_size
        reach = size + self._lookahead
        for start in range(len(keys) * size, request.length - reach + 1, size):
            keys.append(
                block_key(keys[-1] if keys else request.salt, request.tokens[start : start + reach])
            )

    def _blocks_for(self, rows: int) -> int:
        return -(-rows // self._block_size)


def _num_blocks(request: Request) -> int:
    return len(request.blocks)
