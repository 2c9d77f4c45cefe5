"""Who holds a slot and cache blocks, and who waits for them."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from outrider.cache.pool import BlockPool
from outrider.core.batch import Capacity
from outrider.core.request import Request
from outrider.engine.snapshots import Snapshots
from outrider.engine.windows import WindowBlocks
from outrider.kv_transfer.scheduler import Transfers
from outrider.outputs import Stats


class CacheManager:
    """First come, first served: the newest running request is the one to lose its place."""

    def __init__(
        self,
        capacity: Capacity,
        share_prefixes: bool,
        lookahead: int,
        stats: Stats,
        on_leave: Callable[[Request], None],
        transfers: Transfers | None = None,
    ) -> None:
        self._capacity = capacity
        self.forget_prefixes()
        self.running: dict[Request, None] = {}  # oldest first
        self.waiting: deque[Request] = deque()
        self._block_size = capacity.block_size
        self._share_prefixes = share_prefixes
        self._lookahead = lookahead
        self._free_slots = list(reversed(range(capacity.slots)))
        self._stats = stats
        self.snapshots = Snapshots(capacity, bool(transfers and transfers.saves_snapshots))
        self._on_leave = on_leave
        self._transfers = transfers

    def forget_prefixes(self) -> None:
        """Empties the pools, so no request may be running."""
        self.pool = BlockPool(self._capacity.blocks)
        self.windows = WindowBlocks(self._capacity) if self._capacity.window else None

    @property
    def usage(self) -> float:
        """The share of blocks that are held, in the fuller pool."""
        pools = [self.pool, self.windows.pool] if self.windows else [self.pool]
        return max(1 - pool.num_free / pool.size for pool in pools)

    def admit_next(self) -> Request | None:
        """Gives the first waiting request a slot, if there are blocks for all its tokens."""
        if not (self.waiting and self._free_slots):
            return None
        request = self.waiting[0]
        if self._transfers and not self._transfers.has_looked_up(self.waiting):
            return None
        needed = self._blocks_for(request.length)
        # A quick refusal: at best, it shares all the blocks of one running request.
        if needed > self.pool.num_free + max((len(x.blocks) for x in self.running), default=0):
            return None
        if (hits := self._find_prefix(request)) is None:
            return None
        start, is_local = self._resume_point(request, len(hits))
        del hits[start:]
        if needed - len(hits) + self.pool.count_unheld(hits) > self.pool.num_free:
            return None
        if self.windows and not self.windows.admit(request, start, is_local):
            return None
        self.pool.hold(hits)
        if self.snapshots.pool and hits and is_local:
            request.restore = self.snapshots.pool.pin(request.block_keys[len(hits) - 1])
        request.blocks = hits + [self.pool.allocate() for _ in range(needed - len(hits))]
        request.slot = self._free_slots.pop()
        request.computed, request.sent = len(hits) * self._block_size, start * self._block_size
        if self._transfers:
            self._transfers.admit(request, loads=not is_local)
        request.prefill_end, request.blocks_sent = request.length, 0
        if request.admitted_at is None:
            request.admitted_at = time.monotonic()
            self._stats.prompt_tokens += request.prompt_length
        if is_local:  # a hit in the store counts once it has come
            self.count_hit(request, request.computed)
        self.running[self.waiting.popleft()] = None
        return request

    def count_hit(self, request: Request, tokens: int) -> None:
        """Only the first time: after a preemption, it would count its own blocks."""
        if request.num_cached_tokens is None:
            request.num_cached_tokens = tokens
            self._stats.cached_tokens += tokens

    def reserve(self, request: Request, rows: int) -> int:
        """Takes free blocks for up to `rows` rows. Returns how many of them there is room for."""
        rows = self.pool.extend(request.blocks, rows, self._block_size)
        return self.windows.reserve(request, rows) if self.windows else rows

    def slide_prompts(self) -> None:
        """A prompt gets its window blocks as it goes, and before newer requests get any."""
        if self.windows is None:
            return
        for request in list(self.running):
            if request in self.running and request.is_prefilling:
                self.reserve(request, self.windows.prompt_rows(request))
                if request.computed == request.sent:  # so no result is coming to free a block
                    self.make_room(request, request.sent + 1)

    def make_room(self, request: Request, rows: int) -> None:
        """Preempts for the sake of `rows` rows; in the end, the request itself."""
        while request in self.running and self.reserve(request, rows) < rows:
            self.restart(next(reversed(self.running)))
            self._stats.preemptions += 1

    def restart(self, request: Request) -> None:
        """It gives up its place, and is the next to get one."""
        self.remove(request)
        self.waiting.appendleft(request)

    def fall_back(self, request: Request, first_bad_block: int) -> None:
        """After a failed load. It keeps what came before, and asks the store for no more."""
        request.first_bad_block = first_bad_block
        self.advance(request, max(request.computed, first_bad_block * self._block_size))
        self.restart(request)

    def advance(self, request: Request, computed: int) -> None:
        """Publishes the blocks that are now full of accepted tokens' rows."""
        full = range(request.computed // self._block_size, computed // self._block_size)
        request.computed = computed
        published = full if self._share_prefixes else range(0)
        if published:
            self._extend_keys(request)
        for index in published:
            self.pool.publish(request.blocks[index], request.block_keys[index])
        if self.windows:
            self.windows.advance(request, published)

    def remove(self, request: Request) -> None:
        """Steps pass each stage in order, so those in flight cannot harm the blocks' next user."""
        if self._transfers:
            self._transfers.forget(request)
        if request not in self.running:
            self.waiting.remove(request)
            return
        self._on_leave(request)
        self.snapshots.forget(request)
        del self.running[request]
        request.void_spans_in_flight()
        self.pool.release(request.blocks)
        if self.windows:
            self.windows.release(request)
        self._free_slots.append(request.slot)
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
        index = max(self._stops(keys[: len(hits)]), default=0)
        if index < len(keys) and any(
            other.computed < (index + 1) * self._block_size
            and other.block_keys[index : index + 1] == [keys[index]]
            for other in self.running
        ):
            return None
        return hits

    def _resume_point(self, request: Request, hits: int) -> tuple[int, bool]:
        """How many blocks it need not compute, and whether that takes nothing from the store."""
        keys, shared, stored = request.block_keys[:hits], hits, 0
        stops, snapshots = self._stops(keys), self.snapshots.pool
        local = max((n for n in stops if not snapshots or keys[n - 1] in snapshots), default=0)
        if self._transfers:
            pages, stored = self._transfers.reach(request)
            shared = max(shared, pages)
        request.shared_until = shared * self._block_size
        return max(local, stored), local >= stored

    def _stops(self, keys: list[bytes]) -> Iterable[int]:
        """After how many of these published blocks every layer has the rows that it reads."""
        return self.windows.stops(keys) if self.windows else range(1, len(keys) + 1)

    def _extend_keys(self, request: Request) -> None:
        request.extend_keys(request.block_keys, self._block_size, self._lookahead)

    def _blocks_for(self, rows: int) -> int:
        return -(-rows // self._block_size)
