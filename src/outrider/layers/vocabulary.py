"""The embedding and the LM head, whose rows tensor ranks divide."""

from torch import Tensor

from outrider.layers.scope import Scope
from outrider.layers.weights import Linear, Split
from outrider.ops.interface import Ops
from outrider.ops.threads import torch_on_one_thread


class VocabularyMatrix:
    def __init__(self, scope: Scope, name: str, vocab_size: int, width: int) -> None:
        self.name, self._vocab_size, self._ranks = name, vocab_size, scope.peers.tensor
        # All ranks have equally many rows, so the last ones may overlap.
        self._rows = rows = -(-vocab_size // self._ranks.size)
        self._firsts = [min(rank * rows, vocab_size - rows) for rank in range(self._ranks.size)]
        self._first = first = self._firsts[self._ranks.rank]
        own = Split(vocab_size, range(first, first + rows))
        self.shard = self.whole = Linear({name: own}, Split.of(width), role="sensitive")
        if self._ranks.size > 1:  # for a drafter, which runs on one rank
            self.whole = Linear({name: Split.of(vocab_size)}, Split.of(width), role="sensitive")

    def embed(self, ops: Ops, tokens: Tensor) -> Tensor:
        if self._ranks.size == 1:
            return ops.embed(tokens, self.shard.matrix)
        # A recorded op reads the batch's own buffer, so the ids are changed in place and put back.
        saved: list[Tensor] = []

        @torch_on_one_thread()
        def localise(ids: Tensor) -> None:
            saved[:] = [ids.clone()]
            ids.sub_(self._first).clamp_(0, self._rows - 1)

        @torch_on_one_thread()
        def complete(ids: Tensor, rows: Tensor) -> None:
            ids.copy_(saved.pop())
            is_foreign = ids // self._rows != self._ranks.rank
            self._ranks.all_reduce(rows.masked_fill_(is_foreign[:, None], 0))

        ops.host(localise, tokens)
        x = ops.embed(tokens, self.shard.matrix)
        ops.host(complete, tokens, x)
        return x

    def gather_logits(self, own: Tensor) -> Tensor:
        """Only rank 0 gets them all."""
        if self._ranks.size == 1:
            return own
        with torch_on_one_thread():
            parts = self._ranks.all_gather(own)
            if self._ranks.rank:
                return own
            logits = own.new_empty(len(own), self._vocab_size)
            for first, part in zip(self._firsts, parts):
                logits[:, first : first + self._rows] = part
            return logits
