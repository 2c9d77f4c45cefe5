"""Tensor parallelism: the ranks share each layer's weights, and add up what they compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import functional

from outrider.cache.kinds import AnyCache, PagedCache
from outrider.distributed.group import Group
from outrider.layers.share import Share, Term
from outrider.ops.base import Matrix
from outrider.ops.threads import torch_on_one_thread

# From these on, splitting by token saves more than its further collectives cost.
RANKS_WORTH_SPLITTING, TOKENS_WORTH_SPLITTING = 4, 64


class TensorShare(Share):
    def __init__(self, group: Group, vocab_size: int, caches: list[AnyCache]) -> None:
        self.rank, self.size, self._group = group.rank, group.size, group
        # All ranks have as many rows of the vocabulary, so the last ones may overlap.
        self._vocab_size, self._words = vocab_size, -(-vocab_size // group.size)
        self._first_words = [
            min(rank * self._words, vocab_size - self._words) for rank in range(group.size)
        ]
        # Every rank computes what leads into a cache that all heads share. With a cache for each
        # head, the ranks repeat only norms, which are part of the products.
        self._repeats_products = not any(isinstance(cache, PagedCache) for cache in caches)
        self._tokens: int | None = None  # of the step, while it is split by token

    @property
    def vocabulary(self) -> range:
        return range(self._first_words[self.rank], self._first_words[self.rank] + self._words)

    def embed(self, ops: Any, tokens: Tensor, table: Matrix) -> Tensor:
        """An op looks up the batch's own buffer, so for a moment that holds rows of the shard."""
        held: list[Tensor] = []

        @torch_on_one_thread()
        def localise(ids: Tensor) -> None:
            held[:] = [ids.clone()]
            ids.sub_(self.vocabulary.start).clamp_(0, self._words - 1)

        @torch_on_one_thread()
        def complete(ids: Tensor, rows: Tensor) -> None:
            ids.copy_(held.pop())
            self._group.all_reduce(rows.masked_fill_((ids // self._words != self.rank)[:, None], 0))

        ops.host(localise, tokens)
        x = ops.embed(tokens, table)
        ops.host(complete, tokens, x)
        return x

    @torch_on_one_thread()
    def join_logits(self, own: Tensor) -> Tensor:
        """Only rank 0 needs the result."""
        parts = self._group.all_gather(own)
        if self.rank:
            return own
        logits = own.new_empty(len(own), self._vocab_size)
        for first, part in zip(self._first_words, parts):
            logits[:, first : first + self._words] = part
        return logits

    def total(self, ops: Any, term: Term, residual: Tensor | None = None) -> Tensor:
        if self._tokens is not None:
            return self._own_total(term(None), residual)
        if residual is not None and self.splits_by_token(TOKENS_WORTH_SPLITTING):
            ops.host(self._sum_onto, x := term(None), residual)
        else:
            ops.host(self._group.all_reduce, x := term(residual if self.rank == 0 else None))
        return x

    def average(self, x: Tensor) -> None:
        self._group.all_reduce(x.div_(self.size))

    def splits_by_token(self, tokens: int) -> bool:
        """It has been measured on CPUs alone."""
        large = self.size >= RANKS_WORTH_SPLITTING and tokens >= TOKENS_WORTH_SPLITTING
        return large and self._repeats_products and self._group.device.type == "cpu"

    @contextmanager
    def uncaptured(self, tokens: int) -> Iterator[None]:
        """In a large pass, each rank does for its own tokens alone what all would repeat."""
        self._tokens = tokens if self.splits_by_token(tokens) else None
        try:
            yield
        finally:
            self._tokens = None

    def own_rows(self, ops: Any, x: Tensor) -> Tensor:
        return x if self._tokens is None else self._in_equal_parts(x)[self.rank]

    def all_rows(self, ops: Any, x: Tensor) -> Tensor:
        if self._tokens is None:
            return x
        return self._group.all_gather(x).flatten(0, 1)[: self._tokens]

    @torch_on_one_thread()
    def _sum_onto(self, term: Tensor, residual: Tensor) -> None:
        """In the order of `_own_total`, or a row's bits would depend on the size of its step."""
        self._group.all_reduce(term)
        term.add_(residual)

    @torch_on_one_thread()
    def _own_total(self, term: Tensor, residual: Tensor | None) -> Tensor:
        total = self._group.reduce_scatter(self._in_equal_parts(term))
        return total if residual is None else total.add_(residual)

    @torch_on_one_thread()
    def _in_equal_parts(self, x: Tensor) -> Tensor:
        if missing := -len(x) % self.size:
            x = functional.pad(x, (0, 0, 0, missing))
        return x.unflatten(0, (self.size, -1))
