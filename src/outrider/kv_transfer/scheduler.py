"""The scheduler's side of the store: what each prompt takes from it, and what it gives.

A request is looked up while it waits. Its first span then carries the loads, and its later chunks
the saves; worker.py carries them out.
"""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from outrider.cache.snapshots import DROPPED_TOKENS
from outrider.config.kv_transfer import KVTransferConfig
from outrider.core.request import Request
from outrider.core.spans import Piece, Span, Transfer
from outrider.kv_transfer.catalog import Catalog, Found
from outrider.kv_transfer.draft_store import DraftStore
from outrider.kv_transfer.store import Store
from outrider.outputs import Stats

logger = logging.getLogger("outrider")

LOOKUPS_AHEAD = 16
IDLE_WAIT_SECONDS = 0.02  # at a time, so that new requests and aborts are noticed
QUIET_SECONDS = 600  # after so long without an error, the next one is logged again


class OpenStore(NamedTuple):
    store: Store
    config: KVTransferConfig
    catalogs: list[Catalog]  # the target's, and its head's if it has one: a hit needs both
    draft: DraftStore | None = None
    # The most that a prompt takes in the store: so much at its end, and so much for each token
    prompt_bytes: float = 0
    token_bytes: float = 1
    snapshot_bytes: float = 0

    def longest_prompt(self, length: int) -> float:
        """Any longer might evict everything, its own start included. One that ends just past a
        block boundary, as one of `length` may, has a second snapshot."""
        has_two = (length - 1) % self.catalogs[0].capacity.block_size < DROPPED_TOKENS - 1
        room = self.store.connector.max_bytes or math.inf
        return max(0, room - self.prompt_bytes - has_two * self.snapshot_bytes) / self.token_bytes


@dataclass
class PromptTransfers:
    """From a request's lookup to the end of its prompt. Lists have an item for each catalog."""

    keys: list[list[bytes]]
    lookup: Future[list[Found] | None] | None  # None once `found` is in
    found: list[Found]
    kept: list[int]  # leading blocks that are in the store, or on their way
    deadline: float | None = None  # set once it is first in line, since lookups queue
    kept_snapshots: set[bytes] = field(default_factory=set)
    loading: bool = False  # from admission until the first span is back


class Transfers:
    def __init__(self, opened: OpenStore, stats: Stats) -> None:
        self._store, self._config, self._catalogs, self._draft, *_ = opened
        self._longest_prompt = opened.longest_prompt
        self._stats = stats
        self._block_size = self._catalogs[0].capacity.block_size
        self._stateful = [each for each in self._catalogs if "state" in each.parts]
        self.saves_snapshots = self._config.saves and bool(self._stateful)
        self._prompts: dict[Request, PromptTransfers] = {}
        self._last_error_at = -math.inf
        self._has_met_long_prompt = False

    def has_looked_up(self, waiting: Iterable[Request]) -> bool:
        """Whether the first can be admitted. It never waits, and starts on the next few."""
        first, *_ = requests = list(islice(waiting, LOOKUPS_AHEAD))
        for request in requests:
            if request not in self._prompts:
                self._prompts[request] = self._look_up(request)
        prompt, now = self._prompts[first], time.monotonic()
        prompt.deadline = prompt.deadline or now + self._store.timeout
        is_late = now >= prompt.deadline or self._store.is_resting()
        if prompt.lookup and (prompt.lookup.done() or is_late):
            self._take_in(first, self._store.wait(prompt.lookup, 0) or prompt.found)
        return prompt.lookup is None

    def await_lookup(self, waiting: Sequence[Request]) -> None:
        if waiting and (prompt := self._prompts.get(waiting[0])) and prompt.lookup:
            wait([prompt.lookup], IDLE_WAIT_SECONDS)

    def reach(self, request: Request) -> tuple[int, int]:
        """How many of its blocks are stored, and after how many it could resume from the store."""
        found = self._prompts[request].found
        last = (request.length - 1) // self._block_size  # one token must run
        pages = min(last, *(len(found[each.number].runs) for each in self._catalogs))
        if request.needs_prompt_scores or not self._config.loads:
            return pages, 0
        stops = set.intersection(*(found[each.number].stops for each in self._catalogs))
        return pages, max((stop for stop in stops if stop <= pages), default=0)

    def admit(self, request: Request, loads: bool) -> None:
        prompt = self._prompts[request]
        prompt.loading, fits = loads, request.length <= self._longest_prompt(request.length)
        if self._config.saves and not fits:
            self._note_too_long(request)
        if self._draft:
            self._draft.expect(request, prompt.keys[-1] if fits else [], prompt.found[-1])

    def is_loading(self, request: Request) -> bool:
        return request in self._prompts and self._prompts[request].loading

    def attach(self, request: Request, span: Span, snapshot_is_due: bool) -> None:
        """Gives a prompt chunk what it is to move, if anything."""
        prompt, is_last = self._prompts[request], span.end == request.prefill_end
        loads = self._loads(request, prompt, span) if prompt.loading and span.new_request else []
        saves: list[Piece] = []
        if self._config.saves and request.prefill_end <= self._longest_prompt(request.prefill_end):
            shortest = self._catalogs[0].shortest_run // self._block_size
            least = 1 if is_last or snapshot_is_due else shortest
            saves += self._block_saves(request, prompt, span.end // self._block_size, least)
            if span.restore is not None:
                saves += self._snapshot_saves(prompt, span.start, span.restore)
            if snapshot_is_due:
                saves += self._snapshot_saves(prompt, span.end, span.slot)
        waits = self._config.kv_role == "kv_producer"
        # With nothing to save, it may still have to wait for what another request is saving.
        if loads or saves or (waits and is_last):
            span.transfer = Transfer(loads, saves, waits)

    def confirm(self, request: Request, span: Span) -> None:
        """A prompt chunk has come back, and none of its loads failed."""
        prompt = self._prompts[request]
        if prompt.loading:
            prompt.loading = False
            self._stats.store_loaded_tokens += span.start - request.computed
        if span.end == request.prefill_end:
            del self._prompts[request]

    def forget(self, request: Request) -> None:
        if (prompt := self._prompts.pop(request, None)) and prompt.lookup:
            prompt.lookup.cancel()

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
                self._longest_prompt(request.length),
                request.length,
            )
        self._has_met_long_prompt = True

    def _look_up(self, request: Request) -> PromptTransfers:
        catalogs = [*self._catalogs, *([self._draft.catalog] if self._draft else [])]
        keys = [request.extend_keys([], self._block_size, each.lookahead) for each in catalogs]

        def find() -> list[Found]:
            return [each.find(self._store, own) for each, own in zip(catalogs, keys)]

        lookup = self._store.start(find) if keys[0] else None
        return PromptTransfers(keys, lookup, [Found() for _ in keys], [0] * len(keys))

    def _take_in(self, request: Request, found: list[Found]) -> None:
        prompt = self._prompts[request]
        if request.first_bad_block is not None:
            found = [each.cut(request.first_bad_block) for each in found]
        prompt.lookup, prompt.found = None, found
        for each, own in zip(self._catalogs, found):
            # Where window blocks are missing, the runs have to be saved again.
            stored = max(own.stops, default=0) if "window" in each.parts else len(own.runs)
            prompt.kept[each.number] = max(prompt.kept[each.number], stored)
            if "state" in each.parts:
                prompt.kept_snapshots |= {prompt.keys[each.number][stop - 1] for stop in own.stops}

    def _loads(self, request: Request, prompt: PromptTransfers, span: Span) -> list[Piece]:
        first, stop = request.computed // self._block_size, span.start // self._block_size
        loads: list[Piece] = []
        for each in self._catalogs:
            found = prompt.found[each.number]
            loads += each.loads(found, "paged", request.blocks, first, stop)
            if "window" in each.parts:
                table, start = request.window_blocks, request.window_start
                loads += each.loads(found, "window", table, start, stop)
            if "state" in each.parts:
                loads.append(each.snapshot(prompt.keys[each.number], stop, span.slot))
        return loads

    def _block_saves(
        self, request: Request, prompt: PromptTransfers, blocks: int, least: int
    ) -> list[Piece]:
        saves: list[Piece] = []
        for each in self._catalogs:
            keys, first = prompt.keys[each.number], prompt.kept[each.number]
            if (stop := min(blocks, len(keys))) - first < max(1, least):
                continue
            # After a prefix hit, it has no window blocks before its `window_start` to save.
            held = min(max(first, request.window_start), stop) if "window" in each.parts else stop
            saves += each.saves(keys, request.blocks, first, held)
            for piece in each.saves(keys, request.blocks, held, stop):
                blocks_held = request.window_blocks[piece.run.first : piece.run.stop]
                saves += [piece, replace(piece, group="window", places=blocks_held, keys=[])]
            if each is self._catalogs[0]:
                self._stats.store_saved_tokens += (stop - first) * self._block_size
            for other in self._prompts.values():  # their lookups came before this save
                theirs, kept = other.keys[each.number], other.kept[each.number]
                while kept < min(stop, len(theirs)) and theirs[kept] == keys[kept]:
                    kept += 1
                other.kept[each.number] = kept
        return saves

    def _snapshot_saves(self, prompt: PromptTransfers, position: int, slot: int) -> list[Piece]:
        saves: list[Piece] = []
        stop = position // self._block_size
        for each in self._stateful:
            if (key := prompt.keys[each.number][stop - 1]) not in prompt.kept_snapshots:
                saves.append(each.snapshot(prompt.keys[each.number], stop, slot))
                for other in self._prompts.values():
                    other.kept_snapshots.add(key)
        return saves
