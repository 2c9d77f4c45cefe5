"""Who holds a slot and cache blocks, and who waits for them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain

from outrider.cache.pool import BlockPool
from outrider.core.batch import Capacity
from outrider.core.request import Request
from outrider.engine.queue import Queue
from outrider.engine.snapshots import Snapshots
from outrider.engine.windows import WindowBlocks
from outrider.kv_transfer.scheduler import Transfers
from outrider.outputs import Stats

MOST_OVERTAKINGS = 64  # of a request that waits for blocks, by short ones that fit


class CacheManager:
    """Room is taken from the worst priority, then from the largest group, and then the newest."""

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
        self.waiting = Queue()
        self._overtaken: Counter[Request] = Counter()
        self._shut_out: Request | None = None  # it was next, and found no room
        self._block_size, self._idle_blocks = capacity.block_size, 0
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

    def keep_idle_at_least(self, tokens: int) -> None:
        """From the first call on, it keeps no more of old prefixes than the most that was asked."""
        self._idle_blocks = max(self._idle_blocks, self._blocks_for(tokens))
        for pool in [self.pool, self.windows.pool] if self.windows else [self.pool]:
            pool.most_idle = self._idle_blocks

    def admit_next(self, is_busy: bool = False) -> Request | None:
        """Gives a slot to the request whose turn it is, if there are blocks for all its tokens.
        A short one may go ahead of it, and while prompts keep the stages busy, only such may."""
        if not (candidates := self.waiting.candidates(self.running)):
            return None
        first, short = candidates[0], self._capacity.tokens
        if not self._free_slots:
            self._shut_out = first
            return None
        # Its other choices are looked up with it, and so learn of what it saves.
        if self._transfers and not self._transfers.has_looked_up(chain([first], self.waiting)):
            return None
        if self._admit(first, short if is_busy else None):
            return first
        may_pass = not self._transfers and (is_busy or self._overtaken[first] < MOST_OVERTAKINGS)
        for request in candidates[1:] if may_pass else ():
            if request.priority == first.priority and self._admit(request, short):
                self._overtaken[first] += not is_busy
                return request
        return None

    def make_way(self) -> None:
        """Preempts one request for the one that was shut out, if that has the better claim."""
        claimant, self._shut_out = self._shut_out, None
        if not (claimant and self.running) or claimant.finish_reason or claimant in self.running:
            return
        shares, victim = Counter(each.group for each in self.running), self._victim()
        claim = claimant.priority, shares[claimant.group] + 1
        if claim < (victim.priority, shares[victim.group]):
            self._preempt(victim)

    def _admit(self, request: Request, most_new: int | None) -> bool:
        """`most_new` is how many of its tokens may be left to compute."""
        needed = self._blocks_for(request.length)
        # A quick refusal: at best, it shares all the blocks of one running request.
        if needed > self.pool.num_free + max((len(x.blocks) for x in self.running), default=0):
            return self._shut(request, most_new)
        if most_new is not None and not self._may_be_short(request, most_new):
            return False
        if (hits := self._find_prefix(request)) is None:
            return False
        start, is_local = self._resume_point(request, len(hits))
        del hits[start:]
        if most_new is not None and request.length - start * self._block_size > most_new:
            return False
        if needed - len(hits) + self.pool.count_unheld(hits) > self.pool.num_free:
            return self._shut(request, most_new)
        if self.windows and not self.windows.admit(request, start, is_local):
            return self._shut(request, most_new)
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
        self._leave_queue(request)
        self.running[request] = None
        return True

    def _shut(self, request: Request, most_new: int | None) -> bool:
        self._shut_out = request if most_new is None else self._shut_out
        return False

    def _may_be_short(self, request: Request, most_new: int) -> bool:
        """Quickly, by the one block that it would have to find."""
        if (last := (request.length - most_new) // self._block_size - 1) < 0:
            return True
        self._extend_keys(request)
        return last < len(request.block_keys) and request.block_keys[last] in self.pool

    def _leave_queue(self, request: Request) -> None:
        self.waiting.remove(request)
        self._overtaken.pop(request, None)

    def _victim(self) -> Request:
        shares = Counter(each.group for each in self.running)
        return max(reversed(self.running), key=lambda each: (each.priority, shares[each.group]))

    def _preempt(self, request: Request) -> None:
        self.restart(request)
        self._stats.preemptions += 1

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
            self._preempt(self._victim())

    def restart(self, request: Request) -> None:
        """It gives up its place, and is the next to get one."""
        self.remove(request)
        self.waiting.add(request, at_front=True)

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
            self._leave_queue(request)
            return
        self._on_leave(request)
        self.snapshots.forget(request)
        del self.running[request]
        request.void_spans_in_flight()
        self.pool.release(request.blocks)
        if self.windows:
            self.windows.release(request)
        self._free_slots.append(request.slot)
        self._shut_out = None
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
