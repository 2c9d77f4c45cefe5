"""A draft model's rows in the store. It computes them only when it is asked to draft, so they
have entries of their own, which a hit of the target's does not need."""

from typing import NamedTuple

from outrider.config.kv_transfer import KVTransferConfig
from outrider.core.request import Request
from outrider.kv_transfer.catalog import Catalog, Found
from outrider.kv_transfer.mover import Mover
from outrider.kv_transfer.store import LAGGING


class Prompt(NamedTuple):
    keys: list[bytes]
    found: Found


class DraftStore:
    def __init__(self, catalog: Catalog, mover: Mover, config: KVTransferConfig) -> None:
        self.catalog, self._mover, self._config = catalog, mover, config
        self._prompts: dict[Request, Prompt] = {}

    def expect(self, request: Request, keys: list[bytes], found: Found) -> None:
        """The scheduler looks the drafter's entries up with the target's."""
        self._prompts[request] = Prompt(keys, found)

    def stored(self, request: Request) -> int:
        """How many leading blocks `load` may bring."""
        return len(self._prompts[request].found.runs) if self._config.loads else 0

    def load(self, request: Request, first: int) -> int:
        """Fills the blocks from `first` on. Returns where the sound ones end."""
        (keys, found), stop = self._prompts[request], self.stored(request)
        pieces = [*self.catalog.loads(found, "paged", request.blocks, first, stop)]
        fetched = self._mover.fetch(pieces)
        for layer in self._mover.layers:
            for piece in pieces:
                if not self._mover.load(layer, piece, fetched):
                    stop = min(stop, piece.first_block)
        self._prompts[request] = Prompt(keys, found.cut(stop))
        return stop

    def save(self, request: Request) -> None:
        """The drafter has caught up with it. Only the first call saves anything."""
        if not ((prompt := self._prompts.pop(request, None)) and self._config.saves):
            return
        keys, store = prompt.keys, self._mover.store
        for piece in self.catalog.saves(keys, request.blocks, len(prompt.found.runs), len(keys)):
            if self._mover.size([piece]) > store.room:
                store.report(LAGGING)
                return
            for layer in self._mover.layers:
                self._mover.save(layer, piece)

    def forget(self, request: Request) -> None:
        self._prompts.pop(request, None)
