"""The scheduler's side of the store: what each prompt takes from it, and what it gives.

A request is looked up while it waits. Its first span then carries the loads, and its later chunks
the saves; pipeline/transfers.py carries them out.
"""

import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from outrider.cache.stores.catalog import RUN_TOKENS, Catalog, Found
from outrider.cache.stores.store import Store
from outrider.engine.request import Request
from outrider.kv_transfer_config import KVTransferConfig
from outrider.outputs import Stats
from outrider.spans import Piece, Rings, Span, Transfer
from outrider.speculation.draft_store import DraftStore

logger = logging.getLogger("outrider")

LOOKUPS_AHEAD = 16
IDLE_WAIT_SECONDS = 0.02  # at a time, so that new requests and aborts are noticed
QUIET_SECONDS = 600  # without an error, after which the next one is news again


class Storing(NamedTuple):
    store: Store
    config: KVTransferConfig
    catalogs: list[Catalog]  # the target's, and its head's if it has one: a hit needs both
    draft: DraftStore | None = None
    # The most that a prompt takes in the store: so much at its end, and so much for each token
    prompt_bytes: float = 0
    token_bytes: float = 1

    @property
    def longest_prompt(self) -> float:
        """Any longer might evict everything, its own start included."""
        room = self.store.connector.max_bytes or math.inf
        return max(0, room - self.prompt_bytes) / self.token_bytes


@dataclass
class Visit:
    """A request's dealings with the store, from its lookup to the end of its prompt. Lists have an
    item for each catalog."""

    keys: list[list[bytes]]
    lookup: Future[list[Found] | None] | None  # None once `found` is in
    found: list[Found]
    kept: list[int]  # leading blocks that are in the store, or on their way
    deadline: float | None = None  # from when it is first in line, as lookups take turns
    kept_rings: set[bytes] = field(default_factory=set)
    loading: bool = False  # from admission until the first span is back


class Transfers:
    def __init__(self, storing: Storing, stats: Stats) -> None:
        self._store, self._config, self._catalogs, self._draft, *_ = storing
        self._longest_prompt = storing.longest_prompt
        self._stats = stats
        self._block_size = self._catalogs[0].block_size
        self._ringed = [each for each in self._catalogs if each.ring_parts]
        self.saves_rings = self._config.saves and bool(self._ringed)
        self._visits: dict[Request, Visit] = {}
        self._last_error_at = -math.inf
        self._has_met_long_prompt = False

    def has_looked_up(self, waiting: Sequence[Request]) -> bool:
        """Whether the first can be admitted. It never waits, and starts on the next few."""
        first, *_ = requests = list(islice(waiting, LOOKUPS_AHEAD))
        for request in requests:
            if request not in self._visits:
                self._visits[request] = self._look_up(request)
        visit, now = self._visits[first], time.monotonic()
        visit.deadline = visit.deadline or now + self._store.timeout
        is_late = now >= visit.deadline or self._store.is_resting()
        if visit.lookup and (visit.lookup.done() or is_late):
            self._take_in(first, self._store.wait(visit.lookup, 0) or visit.found)
        return visit.lookup is None

    def await_lookup(self, waiting: Sequence[Request]) -> None:
        if waiting and (visit := self._visits.get(waiting[0])) and visit.lookup:
            wait([visit.lookup], IDLE_WAIT_SECONDS)

    def reach(self, request: Request) -> tuple[int, int]:
        """How many of its blocks are stored, and after how many it could resume from the store."""
        found = self._visits[request].found
        last = (request.length - 1) // self._block_size  # one token must run
        pages = min(last, *(len(found[each.number].runs) for each in self._catalogs))
        if request.needs_prompt_scores or not self._config.loads:
            return pages, 0
        if not self._ringed:
            return pages, pages
        snapshots = set.intersection(*(found[each.number].snapshots for each in self._ringed))
        return pages, max((stop for stop in snapshots if stop <= pages), default=0)

    def admit(self, request: Request, loads: bool) -> None:
        visit = self._visits[request]
        visit.loading, fits = loads, request.length <= self._longest_prompt
        if self._config.saves and not fits:
            self._note_too_long(request)
        if self._draft:
            self._draft.expect(request, visit.keys[-1] if fits else [], visit.found[-1])

    def is_loading(self, request: Request) -> bool:
        return request in self._visits and self._visits[request].loading

    def attach(self, request: Request, span: Span, snapshot_is_due: bool) -> None:
        """Gives a prompt chunk what it is to move, if anything."""
        visit, is_last = self._visits[request], span.end == request.prefill_end
        loads = self._loads(request, visit, span) if visit.loading and span.admission else []
        saves: list[Piece] = []
        if self._config.saves and request.prefill_end <= self._longest_prompt:
            # Few, long runs are the quickest to load.
            least = 1 if is_last or snapshot_is_due else RUN_TOKENS // 2 // self._block_size
            saves += self._page_saves(request, visit, span.end // self._block_size, least)
            if span.restore is not None:
                saves += self._ring_saves(visit, span.start, span.restore)
            if snapshot_is_due:
                saves += self._ring_saves(visit, span.end, span.seat)
        waits = self._config.kv_role == "kv_producer"
        # With nothing to save, it may still have to wait for what another request is saving.
        if loads or saves or (waits and is_last):
            span.transfer = Transfer(loads, saves, waits)

    def confirm(self, request: Request, span: Span) -> None:
        """A prompt chunk has come back sound."""
        visit = self._visits[request]
        if visit.loading:
            visit.loading = False
            self._stats.store_loaded_tokens += span.start - request.computed
        if span.end == request.prefill_end:
            del self._visits[request]

    def forget(self, request: Request) -> None:
        if (visit := self._visits.pop(request, None)) and visit.lookup:
            visit.lookup.cancel()

    def note(self, errors: list[str]) -> None:
        """Takes the stages' errors, with its own."""
        if not (errors := self._store.take_errors() + errors):
            return
        self._stats.store_errors += len(errors)
        if time.monotonic() - self._last_error_at > QUIET_SECONDS:
            logger.warning(
                "the KV store (%s) has failed: %s. What it lacks is computed instead, and "
                "further errors are only counted",
                self._config.kv_connector,
                errors[0],
            )
        self._last_error_at = time.monotonic()

    def close(self, errors: list[str]) -> None:
        self._store.close()
        self.note(errors)

    def _note_too_long(self, request: Request) -> None:
        self._stats.store_errors += 1
        if not self._has_met_long_prompt:
            logger.warning(
                "the KV store's max_bytes holds %d tokens, so a prompt of %d is not saved; further "
                "ones are only counted",
                self._longest_prompt,
                request.length,
            )
        self._has_met_long_prompt = True

    def _look_up(self, request: Request) -> Visit:
        catalogs = [*self._catalogs, *([self._draft.catalog] if self._draft else [])]
        keys = [request.extend_keys([], self._block_size, each.lookahead) for each in catalogs]

        def find() -> list[Found]:
            return [each.find(self._store, own) for each, own in zip(catalogs, keys)]

        lookup = self._store.start(find) if keys[0] else None
        return Visit(keys, lookup, [Found() for _ in keys], [0] * len(keys))

    def _take_in(self, request: Request, found: list[Found]) -> None:
        visit = self._visits[request]
        if request.first_bad_block is not None:
            found = [each.cut(request.first_bad_block) for each in found]
        visit.lookup, visit.found = None, found
        visit.kept = [max(kept, len(each.runs)) for kept, each in zip(visit.kept, found)]
        for each in self._ringed:
            keys = visit.keys[each.number]
            visit.kept_rings |= {keys[stop - 1] for stop in found[each.number].snapshots}

    def _loads(self, request: Request, visit: Visit, span: Span) -> list[Piece]:
        first, stop = request.computed // self._block_size, span.start // self._block_size
        loads: list[Piece] = []
        for each in self._catalogs:
            loads += each.loads(visit.found[each.number], request.blocks, first, stop)
        for each in self._ringed:
            loads.append(Rings(each.number, stop, visit.keys[each.number][stop - 1], span.seat))
        return loads

    def _page_saves(self, request: Request, visit: Visit, blocks: int, least: int) -> list[Piece]:
        saves: list[Piece] = []
        for each in self._catalogs:
            keys, first = visit.keys[each.number], visit.kept[each.number]
            if (stop := min(blocks, len(keys))) - first < max(1, least):
                continue
            saves += each.saves(keys, request.blocks, first, stop)
            if each is self._catalogs[0]:
                self._stats.store_saved_tokens += (stop - first) * self._block_size
            for other in self._visits.values():  # their lookups came too early to see this
                theirs, kept = other.keys[each.number], other.kept[each.number]
                while kept < min(stop, len(theirs)) and theirs[kept] == keys[kept]:
                    kept += 1
                other.kept[each.number] = kept
        return saves

    def _ring_saves(self, visit: Visit, position: int, seat: int) -> list[Piece]:
        saves: list[Piece] = []
        stop = position // self._block_size
        for each in self._ringed:
            if (key := visit.keys[each.number][stop - 1]) not in visit.kept_rings:
                saves.append(Rings(each.number, stop, key, seat))
                for other in self._visits.values():
                    other.kept_rings.add(key)
        return saves
