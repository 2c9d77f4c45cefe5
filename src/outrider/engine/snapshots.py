"""Where a model with state takes its snapshots, so that the next request can resume near its end.

Along a prompt, a chunk stops where one is due. A reply keeps one, at its latest block boundary.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.cache.snapshots import DROPPED_TOKENS, Reason, SnapshotPool
from outrider.core.batch import Capacity
from outrider.core.request import Request
from outrider.core.spans import Span


class Pending(NamedTuple):
    """A reply's snapshot whose span has not come back. A void span may never be run."""

    epoch: int
    place: int


@dataclass
class Reply:
    settled: int  # by the latest span
    pending: list[Pending] = field(default_factory=list)
    key: bytes | None = None  # of its published snapshot


class Snapshots:
    def __init__(self, capacity: Capacity, for_store: bool) -> None:
        places = range(capacity.slots, capacity.slots + capacity.snapshots)
        self.pool = SnapshotPool(places) if places else None
        self._size, self._are_taken = capacity.block_size, bool(places) or for_store
        self._interval = -(-capacity.snapshot_interval // self._size) * self._size
        self._replies: dict[Request, Reply] = {}

    def next_due(self, request: Request, start: int) -> int | None:
        """The first position in its prompt, from `start` on, at which one is."""
        marks = self._marks(request)
        if not self._are_taken or start > max(marks):
            return None
        return min(start + -start % self._interval, *(each for each in marks if each >= start))

    def attach(self, request: Request, span: Span, is_sound: bool) -> None:
        """Tells a span that is leaving what to restore and to take. Others may restore a prompt's
        snapshot at once, so none is taken until what came from a store `is_sound`."""
        if self.pool is None:
            return
        span.restore = request.restore
        if span.end > request.prefill_end:
            self._follow_reply(self.pool, request, span)
        elif is_sound and span.end == self.next_due(request, span.end):
            reason: Reason = "prompt" if span.end in self._marks(request) else "interval"
            span.snapshot = self.pool.claim(self._key(request, span), reason)
        if span.end == request.prefill_end:  # if that is a boundary, the reply starts from it
            self._replies[request] = Reply(span.end - 1)
            self._follow_reply(self.pool, request, span)
        self._unpin(request)

    def confirm(self, request: Request, span: Span) -> None:
        """The span has come back, and the request has keys for its blocks."""
        if self.pool and span.snapshot is not None and span.end >= request.prefill_end:
            reply = self._replies[request]
            if reply.key:
                self.pool.discard(reply.key, "reply")
            reply.key = self._key(request, span)
            self.pool.publish(reply.pending.pop(0).place, reply.key)

    def forget(self, request: Request) -> None:
        self._unpin(request)
        if self.pool and (reply := self._replies.pop(request, None)):
            for each in reply.pending:
                self.pool.release(each.place)

    def _marks(self, request: Request) -> list[int]:
        """Its last boundary, also without what a template may drop, and where it parts from an
        earlier prompt, as later ones are likely to."""
        ends = (request.prefill_end - 1, request.prefill_end - DROPPED_TOKENS)
        return [*(end // self._size * self._size for end in ends), request.shared_until]

    def _follow_reply(self, pool: SnapshotPool, request: Request, span: Span) -> None:
        """A span that would settle past a boundary stops there, and leaves the rest to the next."""
        reply = self._replies[request]
        while reply.pending and reply.pending[0].epoch != request.epoch:
            pool.release(reply.pending.pop(0).place)
        boundary = span.settled // self._size * self._size
        if boundary > reply.settled and (place := pool.reserve("reply")) is not None:
            span.unsettled, span.snapshot = span.end - boundary, place
            reply.pending.append(Pending(request.epoch, place))
        reply.settled = span.settled

    def _key(self, request: Request, span: Span) -> bytes:
        return request.block_keys[span.settled // self._size - 1]

    def _unpin(self, request: Request) -> None:
        if self.pool and request.restore is not None:
            self.pool.unpin(request.restore)
        request.restore = None
