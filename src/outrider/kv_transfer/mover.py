"""Copies pieces between a store and the caches that one rank holds of one model."""

import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from outrider.cache.kinds import Cache, CacheFormat
from outrider.core.spans import CacheGroup, Piece
from outrider.kv_transfer.entries import Payload, entry_key, pointer_key
from outrider.kv_transfer.store import Store

HEAD_LAYER = -1  # the number of an EAGLE-3 or MTP head's one layer


def part_name(layer: int, shard: str) -> str:
    return f"{layer}/{shard}"


@dataclass
class Mover:
    """An entry's payload is each of the layer's caches of one group, one after another."""

    store: Store
    model: bytes
    layers: dict[int, list[Cache]]
    format: CacheFormat
    shard: str = ""
    writes_pointers: bool = False  # one rank of one stage does
    # How many of each group's places have memory already. New ones are handed out in order.
    populated: Counter[CacheGroup] = field(default_factory=Counter)

    def size(self, pieces: list[Piece]) -> int:
        return sum(self._size(layer, piece) for layer in self.layers for piece in pieces)

    def fetch(self, pieces: list[Piece]) -> Iterator[memoryview | None]:
        """What `load` needs, if it is called for each layer and piece in turn."""
        if fresh := [each for each in pieces if max(each.places) >= self.populated[each.group]]:
            for each in fresh:
                self.populated |= Counter({each.group: max(each.places) + 1})
            threading.Thread(target=self._populate, args=[fresh]).start()
        return self.store.stream(
            [
                (self._key(layer, piece), size)
                for layer in self.layers
                for piece in pieces
                if (size := self._size(layer, piece))
            ]
        )

    def load(self, layer: int, piece: Piece, fetched: Iterator[memoryview | None]) -> bool:
        """Waits for the piece and puts it in place. False if it did not come."""
        if not (sizes := self._sizes(layer, piece)):
            return True
        if (payload := next(fetched)) is None:
            return False
        parts = np.split(np.frombuffer(payload, np.uint8), np.cumsum(sizes[:-1], dtype=int))
        run, skipped = piece.run, piece.first_block - piece.run.first
        for cache, part in zip(self._caches(layer, piece), parts):
            rows = part.reshape(run.stop - run.first, -1)[skipped : skipped + len(piece.places)]
            cache.write(piece.places, run.stop * self.format.block_size, rows)
        return True

    def save(self, layer: int, piece: Piece) -> None:
        """Copies the piece now, so that its blocks are free to change. The rest happens later."""
        position = piece.run.stop * self.format.block_size
        if parts := [cache.read(piece.places, position) for cache in self._caches(layer, piece)]:
            self.store.write({self._key(layer, piece): [each.ravel().data for each in parts]})
        if self.writes_pointers and piece.keys and layer == max(self.layers):
            # Writers may overwrite each other's pointers. At worst, that costs a window's hit.
            pointer: Payload = [msgspec.msgpack.encode(piece.run)]
            self.store.write({pointer_key(self.model, key): pointer for key in piece.keys})

    def _populate(self, pieces: list[Piece]) -> None:
        """Ahead of the loads. In a virtual machine, new memory takes longer than the copy."""
        for layer in self.layers:
            for piece in pieces:
                for cache in self._caches(layer, piece):
                    cache.populate(piece.places)

    def _key(self, layer: int, piece: Piece) -> str:
        return entry_key(self.model, part_name(layer, self.shard), piece.group, piece.run)

    def _size(self, layer: int, piece: Piece) -> int:
        return sum(self._sizes(layer, piece))

    def _sizes(self, layer: int, piece: Piece) -> list[int]:
        count = piece.run.stop - piece.run.first
        return [count * cache.place_bytes(self.format) for cache in self._caches(layer, piece)]

    def _caches(self, layer: int, piece: Piece) -> list[Cache]:
        return [cache for cache in self.layers[layer] if cache.group == piece.group]
