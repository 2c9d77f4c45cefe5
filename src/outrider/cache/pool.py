"""Which blocks are in use, and which hold a prefix that others may reuse."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.most_idle = size  # beyond which old prefixes give way before new memory is touched
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []  # released, with nothing worth keeping
        self._untouched = 0  # blocks from here on have never been used, and cost no memory
        self._idle: OrderedDict[int, None] = OrderedDict()  # published but unheld, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size and len(self._idle) <= self.most_idle:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def extend(self, table: list[int], rows: int, block_size: int) -> int:
        """Adds free blocks for up to `rows` rows. Returns how many of those there is room for."""
        while len(table) * block_size < rows and self.num_free:
            table.append(self.allocate())
        return min(rows, len(table) * block_size)

    def release(self, blocks: list[int]) -> None:
        # A prefix is no use without its start, so its end is the first to be evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The published blocks for as many leading keys as have one."""
        found = []
        for key in keys:
            if key not in self._block_of:
                break
            found.append(self._block_of[key])
        return found

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def count_unheld(self, blocks: list[int]) -> int:
        return sum(block not in self._holders for block in blocks)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
