"""The real transfers over the fake model's rows, and a store that fails and dawdles by seed."""

from collections import defaultdict
from concurrent.futures import Future
from contextlib import ExitStack

import numpy as np

from outrider.cache.kinds import CacheFormat
from outrider.config.kv_transfer import KVTransferConfig
from outrider.kv_transfer.catalog import Catalog
from outrider.kv_transfer.mover import Mover, part_name
from outrider.kv_transfer.scheduler import OpenStore
from outrider.kv_transfer.store import Store
from outrider.kv_transfer.worker import StageTransfers
from support.fake_model import LIVE, STATE, FakePipeline, rows_of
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


class FakeBlocks:
    """As much of a cache as a store needs."""

    def __init__(self, group, rows, size, true_rows):
        self.group, self.rows, self.size, self.true_rows = group, rows, size, true_rows

    def place_bytes(self, form):
        return 8 * self.size

    def populate(self, places):
        pass

    def read(self, places, position):
        rows = [[self.rows[block, row] for row in range(self.size)] for block in places]
        assert all(map(self.true_rows.issuperset, rows)), "spoilt rows are being saved"
        return as_bytes(rows)

    def write(self, places, position, contents):
        for block, rows in zip(places, contents.view(np.int64).tolist(), strict=True):
            self.rows.update({(block, row): value for row, value in enumerate(rows)})


class FakeRing(FakeBlocks):
    def place_bytes(self, form):
        return 8 * LIVE

    def read(self, places, position):
        ring = self.rows[places[0]]
        return as_bytes(
            [ring.get(each % self.size, 0) for each in range(position - LIVE, position)]
        )

    def write(self, places, position, contents):
        for each, row in enumerate(contents.view(np.int64)[0].tolist(), position - LIVE):
            self.rows[places[0]][each % self.size] = row


class FakeState(FakeBlocks):
    def read(self, places, position):
        return as_bytes([self.rows[places[0]][STATE]])

    def write(self, places, position, contents):
        self.rows[places[0]][STATE] = contents.view(np.int64).item()


class StoringPipeline(FakePipeline):
    """After a failed load it computes from whatever is in the cache, as a real one does."""

    def __init__(self, capacity, stages, random, has_rings, max_drafts):
        super().__init__(capacity, stages, max_drafts=max_drafts)
        self.rows, self.has_rings, self._true_rows = defaultdict(int), has_rings, set()
        entries, size = {}, capacity.block_size
        layers = {0: [FakeBlocks("paged", self.rows, size, self._true_rows)]}
        if has_rings:
            layers[0].append(FakeRing("state", self.rings, self.ring_size, None))
            layers[0].append(FakeState("state", self.rings, 1, None))
        if capacity.window:
            layers[1] = [FakeBlocks("window", self.window_rows, size, self._true_rows)]
        store = FakeStore(random, entries)
        mover = Mover(store, b"fake", layers, CacheFormat(None, size, 0), writes_pointers=True)
        self._transfers = StageTransfers(store, [mover], lambda own: [own], writes=True)
        self._layers = list(layers)
        parts = {each.group: [part_name(layer, "")] for layer in layers for each in layers[layer]}
        self.store = OpenStore(
            FakeStore(random, entries, later=True),
            KVTransferConfig(kv_connector="fake"),
            [Catalog(0, b"fake", capacity, parts)],
        )

    def submit(self, step):
        for span in step.spans:
            self._true_rows.update(rows_of(span.new_request.tokens if span.new_request else []))
        with self._transfers.during(step) as around, ExitStack() as layers:
            for layer in self._layers if around else ():
                layers.enter_context(around(layer))
            super().submit(step)
        for span, result in zip(step.spans, self.results[-1].spans):
            result.first_bad = span.transfer and span.transfer.first_bad

    def meet_wrong_row(self, place):
        """It goes into the pages, and so into the text."""
        self.rows[place] = 0
