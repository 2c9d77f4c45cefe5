"""A stage's side of the store. scheduler.py decides what moves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from outrider.config.kv_transfer import KVTransferConfig
from outrider.core.spans import Piece, Step, Transfer
from outrider.kv_transfer.connector import open_connector
from outrider.kv_transfer.identity import Fingerprints
from outrider.kv_transfer.mover import HEAD_LAYER, Mover
from outrider.kv_transfer.store import LAGGING, Store
from outrider.modeling.decoder import AroundLayer
from outrider.runner.runner import ModelRunner, Runner

TARGET, HEAD = 0, 1  # the numbers of their catalogs

Gather = Callable[[bytes], list[bytes]]


class StoreKeys(msgspec.Struct):
    models: list[bytes]  # the target's id in the store, and its drafter's
    fingerprints: Fingerprints  # that the target's was made from


class Move(NamedTuple):
    slot: int
    transfer: Transfer
    piece: Piece

    @property
    def is_early(self) -> bool:
        """Whether it saves a snapshot, whose place another span may take after the pass."""
        return self.piece.group == "state" and self.piece.places != [self.slot]


class StageTransfers:
    """Rows are copied within the step that names them, while its requests hold their blocks.

    `movers` are the target's and, where there is one, the head's. `gather` reaches the stage's
    other ranks. Of ranks that hold the same caches, only one `writes`.
    """

    def __init__(self, store: Store, movers: list[Mover], gather: Gather, writes: bool) -> None:
        self.store = store
        self._movers, self._gather, self._writes = movers, gather, writes
        self._invalid: set[int] = set()  # slots whose rows rest on a load that failed

    @contextmanager
    def during(self, step: Step) -> Iterator[AroundLayer | None]:
        """Gives what to run around each layer, or None if the step moves nothing."""
        if self._invalid:
            self._invalid -= {span.slot for span in step.spans if span.new_request}
        moving = [(span, span.transfer) for span in step.spans if span.transfer]
        if step.spans and not moving:
            yield None
            if not step.ahead:  # an ahead step may be dropped, and its errors with it
                step.store_errors += self.store.take_errors()
            return
        self._invalid |= {span.slot for span, each in moving if each.first_bad is not None}
        loads = [Move(span.slot, each, piece) for span, each in moving for piece in each.loads]
        saves = [Move(span.slot, each, piece) for span, each in moving for piece in each.saves]
        yield self._around_layer(loads, self._affordable(saves)) if loads or saves else None
        if not step.spans or any(span.flushes for span in step.spans):
            self.store.flush()
        for errors in self._gather(msgspec.msgpack.encode(self.store.take_errors())):
            step.store_errors += msgspec.msgpack.decode(errors)

    def _around_layer(self, loads: list[Move], saves: list[Move]) -> AroundLayer:
        fetched = [
            mover.fetch([move.piece for move in loads if move.piece.model == number])
            for number, mover in enumerate(self._movers)
        ]

        @contextmanager
        def around(layer: int) -> Iterator[None]:
            number = HEAD if layer == HEAD_LAYER else TARGET
            if own := [move for move in loads if move.piece.model == number]:
                self._load(number, layer, own, fetched[number])
            own = [move for move in saves if move.piece.model == number]
            self._save(number, layer, [move for move in own if move.is_early])
            yield
            self._save(number, layer, [move for move in own if not move.is_early])

        return around

    def _load(
        self, number: int, layer: int, loads: list[Move], fetched: Iterator[memoryview | None]
    ) -> None:
        mover = self._movers[number]
        came = bytes(mover.load(layer, move.piece, fetched) for move in loads)
        # What one rank lacks invalidates the next layer on all of them. A head has one rank.
        for move, *on_ranks in zip(loads, *(self._gather(came) if number == TARGET else [came])):
            if not all(on_ranks):
                move.transfer.fail(move.piece.first_block)
                self._invalid.add(move.slot)

    def _save(self, number: int, layer: int, saves: list[Move]) -> None:
        for move in saves:
            if move.slot not in self._invalid:
                self._movers[number].save(layer, move.piece)

    def _affordable(self, saves: list[Move]) -> list[Move]:
        """Unless told to wait for a store that lags, it drops whole pieces: some layers of one
        would be of no use."""
        kept, room = [], self.store.room
        for move in saves:
            if self._writes and move.piece.model < len(self._movers):
                room -= self._movers[move.piece.model].size([move.piece])
                if room >= 0 or move.transfer.waits:
                    kept.append(move)
                else:
                    self.store.report(LAGGING)
        return kept


def open_transfers(
    config: KVTransferConfig, keys: StoreKeys, runner: ModelRunner, head: Runner | None
) -> StageTransfers:
    store, peers = Store(open_connector(config), config.timeout), runner.model.peers
    is_first = 0 in runner.layers and peers.stage.rank == 0
    layers, shard = runner.caches_by_layer, peers.cache_shard
    movers = [Mover(store, keys.models[TARGET], layers, runner.format, shard, is_first)]
    if head:
        movers.append(Mover(store, keys.models[HEAD], head.caches_by_layer, head.format, "", True))
    return StageTransfers(store, movers, peers.stage.gather_bytes, writes=peers.prefill.rank == 0)
