"""The blocks of sliding-window layers. A request holds only those that it can still read.

A freed block stays published until its memory is needed, like any other. So a prefix hits wherever
the blocks of its last window are all still there.
"""

from outrider.cache.pool import BlockPool
from outrider.core.batch import Capacity
from outrider.core.request import Request


class WindowBlocks:
    def __init__(self, capacity: Capacity) -> None:
        self.pool, self._capacity = BlockPool(capacity.window_blocks), capacity
        # What a prompt needs to run at full speed: its window, and a step ahead.
        peak = -(-(capacity.window + capacity.tokens) // capacity.block_size) + 1
        self._peak = min(peak, self.pool.size)

    def stops(self, keys: list[bytes]) -> set[int]:
        return self._capacity.window_stops(key in self.pool for key in keys)

    def admit(self, request: Request, start: int, is_local: bool) -> bool:
        """Gives it blocks to resume after `start` of them, if there are enough. Those before are
        published ones if `is_local`, and otherwise empty, for the store to fill."""
        size = self._capacity.block_size
        first = self._capacity.window_start(start * size)
        hits = self.pool.find(request.block_keys[first:start]) if is_local else []
        wanted = min(-(-request.length // size) - first, self._peak)
        if wanted - len(hits) + self.pool.count_unheld(hits) > self.pool.num_free:
            return False
        self.pool.hold(hits)
        request.window_start, request.window_blocks_sent = first, 0
        request.window_blocks = [0] * first + hits  # nothing reads the entries before `first`
        self.reserve(request, (first + wanted) * size)
        return True

    def prompt_rows(self, request: Request) -> int:
        """How far into its prompt it should have blocks."""
        end = (request.window_start + self._peak) * self._capacity.block_size
        return min(request.prefill_end, end)

    def reserve(self, request: Request, rows: int) -> int:
        return self.pool.extend(request.window_blocks, rows, self._capacity.block_size)

    def advance(self, request: Request, published: range) -> None:
        for index in range(max(published.start, request.window_start), published.stop):
            self.pool.publish(request.window_blocks[index], request.block_keys[index])
        if (first := self._capacity.window_start(request.computed)) > request.window_start:
            self.pool.release(request.window_blocks[request.window_start : first])
            request.window_start = first

    def release(self, request: Request) -> None:
        self.pool.release(request.window_blocks[request.window_start :])
        request.window_blocks = []
