"""Copies pieces between a store and the caches that one rank holds of one model."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from outrider.cache.kinds import AnyCache, Paged, Ring, Storage
from outrider.core.spans import Pages, Piece
from outrider.kv_transfer.entries import Payload, piece_key, pointer_key
from outrider.kv_transfer.store import Store

HEAD_LAYER = -1  # the number of an EAGLE-3 or MTP head's one layer


def part_name(layer: int, shard: str) -> str:
    return f"{layer}/{shard}"


@dataclass
class Mover:
    """An entry's payload is each of the layer's caches of that kind, one after another."""

    store: Store
    model: bytes
    layers: dict[int, list[AnyCache]]
    storage: Storage
    shard: str = ""
    announces: bool = False  # one rank of one stage writes the model's pointers
    populated: int = 0  # blocks are first used in order, and so many are known to have memory

    def size(self, pieces: list[Piece]) -> int:
        return sum(self._size(layer, piece) for layer in self.layers for piece in pieces)

    def fetch(self, pieces: list[Piece]) -> Iterator[memoryview | None]:
        """What `load` needs, if it is called for each layer and piece in turn."""
        blocks = (block for piece in pieces if isinstance(piece, Pages) for block in piece.blocks)
        if fresh := [block for block in blocks if block >= self.populated]:
            self.populated = max(fresh) + 1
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
        shares = np.split(np.frombuffer(payload, np.uint8), np.cumsum(sizes[:-1], dtype=int))
        if isinstance(piece, Pages):
            run, skipped = piece.run, piece.first_block - piece.run.first
            for paged, share in zip(self._paged(layer), shares):
                rows = share.reshape(run.stop - run.first, -1)
                paged.write_blocks(piece.blocks, rows[skipped : skipped + len(piece.blocks)])
        else:
            for ring, share in zip(self._rings(layer), shares):
                ring.write_live(piece.slot, piece.stop * self.storage.block_size, share)
        return True

    def save(self, layer: int, piece: Piece) -> None:
        """Copies the piece now, so that its blocks are free to change. The rest happens later."""
        if isinstance(piece, Pages):
            shares = [paged.read_blocks(piece.blocks) for paged in self._paged(layer)]
        else:
            position = piece.stop * self.storage.block_size
            shares = [ring.read_live(piece.slot, position) for ring in self._rings(layer)]
        if shares:
            self.store.write({self._key(layer, piece): [each.ravel().data for each in shares]})
        if self.announces and isinstance(piece, Pages) and layer == max(self.layers):
            # Any run that holds a block serves, so writers may overwrite each other's pointers.
            pointer: Payload = [msgspec.msgpack.encode(piece.run)]
            self.store.write({pointer_key(self.model, key): pointer for key in piece.keys})

    def _populate(self, blocks: list[int]) -> None:
        """Ahead of the loads. In a virtual machine, new memory takes longer than the copy."""
        for layer in self.layers:
            for paged in self._paged(layer):
                paged.populate_blocks(blocks)

    def _key(self, layer: int, piece: Piece) -> str:
        return piece_key(self.model, part_name(layer, self.shard), piece)

    def _size(self, layer: int, piece: Piece) -> int:
        return sum(self._sizes(layer, piece))

    def _sizes(self, layer: int, piece: Piece) -> list[int]:
        if isinstance(piece, Pages):
            count = piece.run.stop - piece.run.first
            return [count * paged.bytes_per_block(self.storage) for paged in self._paged(layer)]
        return [ring.live_bytes(self.storage) for ring in self._rings(layer)]

    def _paged(self, layer: int) -> list[Paged]:
        return [cache for cache in self.layers[layer] if isinstance(cache, Paged)]

    def _rings(self, layer: int) -> list[Ring]:
        return [cache for cache in self.layers[layer] if isinstance(cache, Ring)]
