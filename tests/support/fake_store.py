"""The real transfers over the fake model's rows, and a store that fails and dawdles by seed."""

from collections import defaultdict
from concurrent.futures import Future
from contextlib import nullcontext

import numpy as np

from outrider.cache.kinds import Paged, Ring, Storage
from outrider.config.kv_transfer import KVTransferConfig
from outrider.kv_transfer.catalog import Catalog
from outrider.kv_transfer.mover import Mover, part_name
from outrider.kv_transfer.scheduler import Storing
from outrider.kv_transfer.store import Store
from outrider.kv_transfer.worker import StageTransfers
from support.fake_model import RING, WINDOW, FakePipeline, rows_of
from support.store_helpers import InMemory


class FakeStore(Store):
    """With no threads. Jobs run at once, or with `later` when `catch_up` is called."""

    def __init__(self, random, entries, later=False):
        self._random, self._later = random, [] if later else None
        super().__init__(InMemory({"entries": entries}), timeout=3600)

    def catch_up(self):
        jobs, self._later = self._later, []
        for future, job in jobs:
            if future.set_running_or_notify_cancel():
                future.set_result(job())
        return len(jobs)

    def _work(self, number):
        pass

    def _submit(self, jobs, job):
        future, entries = Future(), self.connector.entries
        if entries and self._random.random() < 0.3:
            key = self._random.choice(list(entries))
            entries[key] = entries[key][:-1]
        if self._later is None:
            future.set_result(job() if self._random.random() < 0.95 else None)
        else:
            self._later.append((future, job))
        return future


def as_bytes(rows):
    return np.array(rows, np.int64).view(np.uint8)


class FakePages(Paged):
    def __init__(self, kv_slots, size):
        self.kv_slots, self.size, self.true_rows = kv_slots, size, set()

    def bytes_per_block(self, storage):
        return 8 * self.size

    def _locate(self, blocks):
        return []

    def read_blocks(self, blocks):
        rows = [[self.kv_slots[block, row] for row in range(self.size)] for block in blocks]
        assert all(map(self.true_rows.issuperset, rows)), "spoilt rows are being saved"
        return as_bytes(rows)

    def write_blocks(self, blocks, contents):
        for block, rows in zip(blocks, contents.view(np.int64).tolist(), strict=True):
            self.kv_slots.update({(block, row): value for row, value in enumerate(rows)})


class FakeRing(Ring):
    def __init__(self, rings):
        self.rings = rings

    def live_bytes(self, storage):
        return 8 * WINDOW

    def read_live(self, slot, position):
        live = range(position - WINDOW, position)
        return as_bytes([self.rings[slot].get(each % RING, 0) for each in live])

    def write_live(self, slot, position, contents):
        for each, row in enumerate(contents.view(np.int64).tolist(), position - WINDOW):
            self.rings[slot][each % RING] = row


class StoringPipeline(FakePipeline):
    """After a failed load it computes from whatever is in the cache, as a real one does."""

    def __init__(self, capacity, stages, random, has_rings):
        super().__init__(capacity, stages)
        self.kv_slots, self.has_rings = defaultdict(int), has_rings
        entries, size, parts = {}, capacity.block_size, [part_name(0, "")]
        self._pages = FakePages(self.kv_slots, size)
        caches = [self._pages, *[FakeRing(self.rings)] * has_rings]
        store = FakeStore(random, entries)
        mover = Mover(store, b"fake", {0: caches}, Storage(None, size, 0), announces=True)
        self._transfers = StageTransfers(store, [mover], lambda own: [own], writes=True)
        self.storing = Storing(
            FakeStore(random, entries, later=True),
            KVTransferConfig(kv_connector="fake"),
            [Catalog(0, b"fake", size, parts, parts * has_rings)],
        )

    def submit(self, step):
        for span in step.spans:
            self._pages.true_rows.update(
                rows_of(span.new_request.tokens if span.new_request else [])
            )
        with self._transfers.during(step) as around, (around or nullcontext)(0):
            super().submit(step)
        for span, result in zip(step.spans, self.results[-1].spans):
            result.first_bad = span.transfer and span.transfer.first_bad

    def check_ring(self, ring, position, kv_slots):
        """A wrong row in the ring goes into the pages, and so into the text."""
        live = range(max(0, position - WINDOW), position)
        if any(ring.get(each % RING) != self.kv_slots[kv_slots[each]] for each in live):
            self.kv_slots[kv_slots[position]] = 0
        ring[position % RING] = self.kv_slots[kv_slots[position]]
