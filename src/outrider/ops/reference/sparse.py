"""The definitions of the sparse ops, a token at a time where that reads best."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from outrider.core.batch import Batch
from outrider.ops.base import SCALE_DTYPE, Norm, Partial
from outrider.ops.reference.backend import Matrix, ReferenceBackend, normalize
from outrider.ops.reference.rounding import round_into, widened
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.sparse import (
    SCALE_GROUP,
    HeadPart,
    HyperMix,
    Rotation,
    Routing,
    Rows,
    SparseBackend,
)


@dataclass
class Token:
    batch: Batch
    row: int
    position: int
    slot: int
    span: range  # of rows

    def find(self, cache: Rows, start: int, stop: int) -> Tensor:
        """Where the request's rows are in a whole cache: positions in a ring, or paged entries."""
        indices, size = (
            torch.arange(max(0, start), stop).to(cache.data.device),
            self.batch.block_size,
        )
        if cache.ring:
            rows = self.row - (self.position - indices)
            in_ring = self.slot * cache.ring + indices % cache.ring
            return torch.where(rows >= self.span.start, cache.fresh + rows, in_ring)
        completed_by = (indices + 1) * cache.ratio - 1
        blocks = self.batch.block_tables[self.slot, completed_by // size]
        return blocks * -(-size // cache.ratio) + completed_by % size // cache.ratio

    def last(self, cache: Rows, count: int | None = None) -> Tensor:
        """The newest `count` rows that it can see, or all of them."""
        visible = (self.position + 1) // cache.ratio
        return self.find(cache, visible - (count or visible), visible)


def _read(cache: Rows, rows: Tensor) -> Tensor:
    """Those of the rows that the cache's shard holds."""
    return widened(cache.tensors, cache.shard.places(rows), SCALE_GROUP)


def _write(cache: Rows, rows: Tensor, x: Tensor) -> None:
    round_into(cache.tensors, cache.shard.places(rows), x[cache.shard.holds(rows)], SCALE_GROUP)


def _tokens(batch: Batch) -> Iterator[Token]:
    positions = batch.positions.tolist()
    for slot, ends in zip(batch.slots.tolist(), pairwise(batch.span_starts.tolist())):
        yield from (Token(batch, row, positions[row], slot, range(*ends)) for row in range(*ends))


class SparseReferenceBackend(ReferenceBackend, SparseBackend):
    def stack(self, matrices: list[Matrix]) -> list[Matrix]:
        return matrices

    def allocate_rows(
        self,
        count: int,
        dtype: torch.dtype,
        width: int,
        ratio: int,
        ring: int,
        fresh: int,
        shard: Shard = WHOLE,
    ) -> Rows:
        rows = Rows(self._zeros(count, width, dtype=dtype), width, ratio, ring, fresh, shard=shard)
        if dtype == torch.int8:
            rows.scales = self._zeros(count, -(-width // SCALE_GROUP), dtype=SCALE_DTYPE)
        return rows

    def join_heads(self, batch: Batch, heads: int, *parts: HeadPart) -> Tensor:
        return torch.cat([_shape(part, heads, batch.positions) for part in parts], dim=-1).flatten(
            1
        )

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        batch: Batch,
        bias: Tensor | None = None,
        table: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        match routing.scoring:
            case "softmax":
                scores = logits.softmax(-1)
            case "sigmoid":
                scores = logits.sigmoid()
            case "sqrtsoftplus":
                scores = functional.softplus(logits).sqrt()
        if table is None:
            choices = _choose(scores if bias is None else scores + bias, routing)
        else:
            choices = table[batch.tokens].long()
        weights = scores.gather(1, choices)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return choices.float(), weights * routing.scale

    def routed_linear(
        self, x: Tensor, stack: list[Matrix], choices: Tensor | None = None, limit: float = math.inf
    ) -> Tensor:
        if choices is None:
            choices = torch.arange(len(stack), device=self.device).expand(len(x), -1)
        outputs, width = stack[0].shape
        inputs = x.unflatten(1, (-1, width)).expand(*choices.shape, width)
        y = x.new_empty(*choices.shape, outputs)
        for index in choices.unique().long().tolist():
            y[choices == index] = inputs[choices == index] @ stack[index].rows(slice(None)).T
        if stack[0].gated:
            gate, up = y.chunk(2, dim=-1)
            y = functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        return y.flatten(1)

    def combine(
        self, x: Tensor, count: int, weights: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        parts = x.unflatten(1, (count, -1))
        y = parts.mean(1) if weights is None else (parts * weights[..., None]).sum(1)
        return y if residual is None else y + residual

    def store_rows(self, x: Tensor, cache: Rows, batch: Batch) -> None:
        _write(cache, torch.cat([token.last(cache, 1) for token in _tokens(batch)]), x)

    def keep_rows(self, cache: Rows, batch: Batch) -> None:
        for token in _tokens(batch):
            place = token.slot * cache.ring + token.position % cache.ring
            for tensor in cache.tensors:
                tensor[place] = tensor[cache.fresh + token.row]

    def compress(
        self,
        states: Rows,
        position_bias: Tensor,
        norm: Norm | None,
        rotation: Rotation,
        entries: Rows,
        batch: Batch,
    ) -> None:
        ratio, width = entries.ratio, entries.width
        for token in _tokens(batch):
            if (token.position + 1) % ratio:
                continue
            groups = states.data[token.last(states, ratio * states.width // (2 * width))]
            values, logits = groups.unflatten(0, (-1, ratio)).chunk(2, dim=-1)
            values, logits = (
                torch.cat([x[:-1, :, :width], x[-1:, :, -width:]]).flatten(0, 1)
                for x in (values, logits + position_bias)
            )
            entry = normalize((logits.softmax(0) * values).sum(0), norm)
            entry = _rotate(entry, rotation, rotation.table[token.position + 1 - ratio])
            _write(entries, token.last(entries, 1), entry[None])

    def select_top(
        self, queries: Tensor, weights: Tensor, keys: Rows, count: int, batch: Batch
    ) -> Tensor:
        selected = queries.new_full((len(queries), count), -1)
        for token in _tokens(batch):
            dots = queries[token.row].view(-1, keys.width) @ _read(keys, token.last(keys)).T
            best = _top(weights[token.row] @ dots.relu(), count).sort().values
            selected[token.row, : len(best)] = best
        return selected

    def attend_rows(
        self,
        queries: Tensor,
        batch: Batch,
        scale: float,
        value_width: int,
        *,
        recent: Rows | None = None,
        window: int = 0,
        entries: Rows | None = None,
        selected: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        seen = (recent, window, entries, selected, sinks)
        return self.attend_rows_shard(queries, batch, scale, value_width, *seen).mixed

    def attend_rows_shard(
        self,
        queries: Tensor,
        batch: Batch,
        scale: float,
        value_width: int,
        recent: Rows | None,
        window: int,
        entries: Rows | None,
        selected: Tensor | None,
        sinks: Tensor | None,
    ) -> Partial:
        outputs, log_masses = [], []
        for token in _tokens(batch):
            found = [_read(recent, token.last(recent, window))] if recent else []
            if entries:
                places = token.last(entries)
                if selected is not None:
                    places = places[selected[token.row][selected[token.row] >= 0].long()]
                found.append(_read(entries, places))
            rows = torch.cat(found)
            scores = queries[token.row].view(-1, rows.shape[1]) @ rows.T * scale
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None]], dim=1)
            outputs.append(scores.softmax(-1)[:, : len(rows)] @ rows[:, :value_width])
            log_masses.append(scores.logsumexp(-1))
        return Partial(torch.stack(outputs).flatten(1), torch.stack(log_masses))

    def hyper_gates(self, mix: HyperMix, streams: int) -> Tensor:
        return _mix_logits(mix, 0, slice(streams)).sigmoid() + mix.epsilon

    def hyper_merge(
        self, streams: Tensor, update: Tensor, mix: HyperMix, iterations: int
    ) -> Tensor:
        n, epsilon = streams.shape[1] // update.shape[1], mix.epsilon
        gates = 2 * _mix_logits(mix, 1, slice(n, 2 * n)).sigmoid()
        matrix = _mix_logits(mix, 2, slice(2 * n, None)).unflatten(1, (n, n)).softmax(-1) + epsilon
        for iteration in range(iterations):
            if iteration:
                matrix = matrix / (matrix.sum(-1, keepdim=True) + epsilon)
            matrix = matrix / (matrix.sum(-2, keepdim=True) + epsilon)
        mixed = matrix.mT @ streams.unflatten(1, (n, -1))
        return (mixed + gates[..., None] * update[:, None]).flatten(1)


def _mix_logits(mix: HyperMix, part: int, columns: slice) -> Tensor:
    return mix.mix[:, columns] * mix.scale[part] + mix.base[columns]


def _top(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _choose(scores: Tensor, routing: Routing) -> Tensor:
    if routing.groups > 1:
        groups = scores.unflatten(1, (routing.groups, -1))
        ranked = _top(groups.topk(routing.ranked_by).values.sum(-1), routing.groups)
        dropped = ranked.argsort(-1) >= routing.groups_kept
        scores = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    return _top(scores, routing.chosen)


def _shape(part: HeadPart, heads: int, positions: Tensor) -> Tensor:
    x = part.x.unflatten(1, (heads, -1))[..., part.columns]
    if part.bias is None:
        x = normalize(x, part.norm)
    else:
        x = normalize(x - x.mean(-1, keepdim=True), part.norm) + part.bias
    if part.rotation:
        x = _rotate(x, part.rotation, part.rotation.table[positions, None])
    return x if part.gains is None else x * part.gains[positions, None, None]


def _rotate(x: Tensor, rotation: Rotation, turns: Tensor) -> Tensor:
    cos, sin = turns.chunk(2, dim=-1)
    sin, x = -sin if rotation.inverse else sin, x.clone()
    turned = x[..., rotation.offset : rotation.offset + turns.shape[-1]]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if rotation.interleaved else turned.chunk(2, -1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return x
